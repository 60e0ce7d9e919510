"""The private parts of JAX that the script's process needs.

Importing this module does not import `jax`, which reads its settings on import.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from byways.programs import start_gate

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_PR_SET_TIMERSLACK = 29
_TIMER_SLACK_NS = 5_000_000


def hide_warnings() -> None:
    """Unless a level was asked for. The client logs a stack trace as a warning at a clean exit."""
    if (jax := sys.modules.get("jax")) is None:
        os.environ.setdefault(_LOG_LEVEL, "2")
    elif os.environ.get(_LOG_LEVEL) == "1" and jax.config.jax_logging_level in (None, "NOTSET"):
        from jaxlib import utils  # importing JAX has set that level, and read it

        utils.absl_set_min_log_level(2)


def hide_errors() -> None:
    """Once its server has gone, the client logs an error for each program that it lets go of."""
    from jaxlib import utils

    if os.environ.get(_LOG_LEVEL) != "0":
        utils.absl_set_min_log_level(3)


def connect(target: str, timeout_wall_seconds: int, initialization_data: dict[str, Any]) -> Any:
    """Call it on a thread of its own, whose timers it leaves imprecise."""
    from jaxlib import _ifrt_proxy, xla_client  # noqa: F401  (xla_client registers the types)

    os.environ["IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS"] = "true"  # Byways has no others
    options = _ifrt_proxy.ClientConnectionOptions()
    options.connection_timeout_in_seconds = timeout_wall_seconds
    options.initialization_data = initialization_data
    start_gate.wait_until_open()
    _relax_timers()
    return _ifrt_proxy.get_client(target, options)


def _relax_timers() -> None:
    """Of this thread, and of those that it starts.

    One of the client's wakes every 50 us to send pending deletions, which takes a tenth of a core.
    They go before the next request in any case, so nothing changes if it sleeps longer.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(_TIMER_SLACK_NS), 0, 0, 0)


def array_class() -> Any:
    from jaxlib import xla_client

    return xla_client.ArrayImpl


def register_backend(name: str, factory: Any) -> None:
    """Registers a backend that nothing can register over."""
    from jax._src import xla_bridge
    from jax.extend import backend

    xla_bridge.register_backend_factory(name, factory)
    register = backend.register_backend_factory

    def register_others(other: str, *args: Any, **kwargs: Any) -> None:
        if other != name:
            register(other, *args, **kwargs)

    backend.register_backend_factory = register_others  # type: ignore[assignment]


def compile_plugin(client: Any, text: str) -> Any:
    from jax.extend.ifrt_programs import ifrt_programs

    programs: Any = ifrt_programs
    plugin = programs.make_plugin_program(text)
    return client.compile_ifrt_program(plugin, programs.make_plugin_compile_options())


def run_plugin(plugin: Any, arrays: Sequence[Any]) -> None:
    """Each array needs as many shards as the plugin has devices."""
    plugin.execute_sharded([getattr(array, "_base_array", array) for array in arrays])  # or keys


def live_objects(client: Any) -> list[Any]:
    """All whose destruction needs a backend's threads, or sends `client` a request."""
    from jax._src import xla_bridge

    backends = [client, *xla_bridge._backends.values()]
    return [*backends, *client.live_arrays(), *client.live_executables()]


# Of an array: all that reaches its shards.
_ARRAY_METHODS = (
    "_copy_single_device_array_to_host_async",
    "_fully_replicated_shard",
    "_single_device_array_to_np_array_did_copy",
    "block_until_ready",
    "copy_to_host_async",
    "delete",
    "is_ready",
)


def refuse_all_work(refuse: Callable[..., Any]) -> None:
    """Makes JAX call `refuse` in place of computing, compiling, or moving an array."""
    import jax
    from jax._src import compiler, core, dispatch, stages
    from jax._src.interpreters import pxla
    from jaxlib import xla_client

    array = array_class()
    replaced = [
        (core.EvalTrace, "process_primitive"),
        (compiler, "compile_or_get_cached"),
        (pxla.ExecuteReplicated, "__call__"),
        (stages.Compiled, "__call__"),
        (pxla, "batched_device_put"),
        (pxla, "shard_args"),
        (xla_client, "batched_block_until_ready"),
        *((array, name) for name in _ARRAY_METHODS),
    ]
    for owner, name in replaced:
        setattr(owner, name, refuse)
    array._arrays = property(refuse)
    dispatch.runtime_tokens.clear()  # or JAX would wait for them at exit
    jax.config.update("jax_disable_jit", val=True)  # which gets past what C++ has cached


def device_class() -> Any:
    from jaxlib import xla_client

    return xla_client.Device


def inline_custom_partitioning(on_use: Callable[[], None]) -> None:
    """Its rules are Python that the compiler would call, which the protocol cannot carry.

    The function itself gives the same values, so Shardy partitions that.
    """
    from jax._src import core, custom_partitioning
    from jax._src.interpreters import mlir

    def lower(context: Any, *values: Any, call: Any, **_: Any) -> Any:
        on_use()
        return mlir.lower_fun(core.jaxpr_as_fun(call), multiple_results=True)(context, *values)

    mlir.register_lowering(custom_partitioning.custom_partitioning_p, lower, platform="tpu")


def analyse_lowered_costs_on_cpu() -> None:
    """`lowered.cost_analysis()` counts a module's operations, and needs a local client for that."""
    import jax
    from jaxlib import _jax

    analyse = _jax.hlo_module_cost_analysis
    patched: Any = _jax
    patched.hlo_module_cost_analysis = lambda _, module: analyse(
        jax.devices("cpu")[0].client, module
    )


def wrap_array_waits(wait: Callable[[Sequence[Any], Callable[[], Any]], Any]) -> None:
    """Each wait for arrays calls `wait` with them, and with a function that really waits."""
    from jaxlib import xla_client

    def of_one(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda array: wait([array], lambda: method(array))

    def value(array: Any) -> Any:
        return read(array) if array._npy_value is None else array._npy_value

    array = array_class()
    read = of_one(array._value.fget)
    block_on_all = xla_client.batched_block_until_ready
    array._value = property(value)
    array.block_until_ready = of_one(array.block_until_ready)
    array.copy_to_host_async = of_one(array.copy_to_host_async)
    patched: Any = xla_client
    patched.batched_block_until_ready = lambda arrays: wait(arrays, lambda: block_on_all(arrays))


def watch_compiles(on_start: Callable[[], None], on_end: Callable[[], None]) -> None:
    """Calls these around each tracing, lowering and compiling, which may nest."""
    from jax._src import dispatch

    timer: Any = dispatch.LogElapsedTimeContextManager
    enter = timer.__enter__
    leave = timer.__exit__

    def start(self: Any) -> None:
        enter(self)
        on_start()

    def end(self: Any, *error: Any) -> None:
        on_end()
        leave(self, *error)

    timer.__enter__ = start
    timer.__exit__ = end


def wrap_dispatches(dispatch: Callable[[Callable[[], Any]], Any]) -> None:
    """Each call of a program goes through `dispatch`, and so never by JAX's C++ shortcut."""
    from jax._src import pjit
    from jax._src.interpreters import pxla

    def through_dispatch(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: dispatch(lambda: function(*args, **kwargs))

    patched: Any = pjit
    patched._get_fastpath_data = lambda *args, **kwargs: None
    patched._run_python_pjit = through_dispatch(pjit._run_python_pjit)
    executable: Any = pxla.MeshExecutable
    executable.create_cpp_call = lambda *args, **kwargs: None
    executable.call = through_dispatch(executable.call)
