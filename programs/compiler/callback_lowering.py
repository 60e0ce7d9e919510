"""Has JAX lower host callbacks in a form that Byways can serve. This runs in the script's process.

For a TPU, JAX would emit sends and receives, which the proxy client cannot answer. So they are
lowered as for a CPU: as custom calls that index a list of the script's functions.
"""

import contextlib
import contextvars
import copy
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import wrapt

from byways.programs.callback_messages import TABLE_OPTION, CallbackSite, CallbackTable

_is_charged = contextvars.ContextVar("is_charged", default=True)


class CallbackHost(Protocol):
    """The script's side of its fleet's callbacks."""

    def is_fleet(self, backend: Any) -> bool: ...

    def register(
        self, functions: Sequence[Any], sites: Sequence[CallbackSite]
    ) -> CallbackTable: ...

    def hold_caller(self, wait_for_run: Callable[[], object]) -> None: ...


@dataclass(frozen=True)
class _Callback:
    """A function in JAX's list for one module, with what its price depends on."""

    function: Callable[..., Any]
    site: CallbackSite


@contextlib.contextmanager
def uncharged() -> Iterator[None]:
    """Callbacks that are lowered within this stand for work on the chip, and take no time."""
    token = _is_charged.set(False)
    try:
        yield
    finally:
        _is_charged.reset(token)


def install(host: CallbackHost) -> None:
    from jax._src import dispatch

    def compile_and_load(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        callbacks = call.arguments["host_callbacks"]
        if not callbacks or not host.is_fleet(call.arguments["backend"]):
            return original(*args, **kwargs)
        functions = [callback.function for callback in callbacks]
        table = host.register(functions, [callback.site for callback in callbacks])
        options = copy.deepcopy(call.arguments["options"])
        options.env_option_overrides += [(TABLE_OPTION, table.to_json())]
        call.arguments.update(options=options, host_callbacks=[])
        return original(*call.args, **call.kwargs)

    def make_executor(original: Any, executor: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        if executor.has_host_callbacks and host.is_fleet(executor.backend):
            executor.has_unordered_effects = True  # or later calls would go round `execute`

    def execute(original: Any, executor: Any, args: Any, kwargs: Any) -> Any:
        results = original(*args, **kwargs)
        if executor.has_host_callbacks and host.is_fleet(executor.backend):
            status = dispatch.runtime_tokens.output_runtime_tokens[executor._local_devices[0]]
            host.hold_caller(status.block_until_ready)
        return results

    pxla = "jax._src.interpreters.pxla"
    wrapt.wrap_function_wrapper("jax._src.callback", "emit_python_callback", _emit)
    wrapt.wrap_function_wrapper("jax.interpreters.mlir", "emit_python_callback", _emit)
    wrapt.wrap_function_wrapper("jax._src.compiler", "backend_compile_and_load", compile_and_load)
    wrapt.wrap_function_wrapper(pxla, "ExecuteReplicated.__init__", make_executor)
    wrapt.wrap_function_wrapper(pxla, "ExecuteReplicated.__call__", execute)


def _emit(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    rule_context = call.arguments["ctx"]
    module_context = rule_context.module_context
    if tuple(module_context.platforms) != ("tpu",):
        return original(*args, **kwargs)
    for_cpu = copy.copy(module_context)  # which shares the list of callbacks
    for_cpu.platforms = ("cpu",)
    for_cpu.backend = None
    call.arguments["ctx"] = rule_context.replace(module_context=for_cpu)
    emitted = original(*call.args, **call.kwargs)
    axes = module_context.axis_context
    devices = math.prod(axes.mesh.shape[name] for name in getattr(axes, "manual_axes", ()))
    site = CallbackSite(devices=devices, is_charged=_is_charged.get())
    module_context.host_callbacks[-1] = _Callback(module_context.host_callbacks[-1], site)
    return emitted
