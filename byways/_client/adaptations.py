"""Every change that Byways makes to the script's process. `docs/architecture.md` lists them."""

import contextlib
import ctypes
import datetime
import gc
import importlib.abc
import importlib.util
import os
import site
import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from functools import cache, wraps
from types import FrameType, ModuleType
from typing import Any

from byways._client import connection
from byways.programs.compiler import client as xla

_PLATFORMS = "proxy,tpu,cpu"  # the first two are the same client, so jax.devices("tpu") works

# Reading a clock takes simulated time, so that no interval is zero and a loop that polls it ends.
_TICK_NS = 1000
_POLLING_TICK_NS = 1_000_000
_READS_BEFORE_POLLING = 1000


def adapt_jax(link: connection.Connection, import_now: bool = False) -> None:
    """Makes the fleet JAX's default backend, now or when the script imports JAX."""
    connection.set_current(link)
    os.environ.update(
        JAX_PLATFORMS=_PLATFORMS,
        JAX_BACKEND_TARGET=link.target,
        IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS="true",  # the proxy is on loopback
        TPU_SKIP_MDS_QUERY="true",  # or an installed libtpu would ask a cloud metadata server
    )
    xla.hide_warnings()
    if import_now or "jax" in sys.modules:
        import jax.extend.backend

        jax.config.update("jax_platforms", _PLATFORMS)
        jax.extend.backend.clear_backends()
        _patch_jax(link)
    else:
        sys.meta_path.insert(0, _AfterImport("jax", lambda: _patch_jax(link)))


def adapt_libraries() -> None:
    """Adapts pathwaysutils and Orbax, now or when they are imported. Call it once."""
    for name, patch in (
        ("pathwaysutils.elastic.manager", _patch_manager),
        ("orbax.checkpoint", _patch_orbax),
    ):
        if name in sys.modules:
            patch()
        else:
            sys.meta_path.insert(0, _AfterImport(name, patch))


def _patch_manager() -> None:
    """Its monitor thread waits in wall time. Poll when the script looks, if a poll is due."""
    manager = sys.modules["pathwaysutils.elastic.manager"].Manager

    def start_monitoring(self: Any, poll_interval: float = 10) -> None:
        self._poll_ns, self._next_poll_ns = round(poll_interval * 1e9), 0

    def available(self: Any) -> Any:
        link = connection.current()
        polling = link and hasattr(self, "_poll_ns") and self.inactive_slice_indices
        looking = sys._getframe(1).f_globals is not vars(sys.modules[manager.__module__])
        if link and polling and looking and (now_ns := link.sleep(0)) >= self._next_poll_ns:
            self._next_poll_ns = now_ns + self._poll_ns
            self._check_inactive_slices()
        return self._available

    manager.start_monitoring = start_monitoring
    manager.available_inactive_slices = property(
        available, lambda self, slices: setattr(self, "_available", slices)
    )


def _patch_orbax() -> None:
    """Marks saves and restores, so that they go at the storage's rate and faults find them."""
    orbax = sys.modules["orbax.checkpoint"]

    def marked(method: Callable[..., Any], name: str) -> Callable[..., Any]:
        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            link = connection.current()
            with link.span(name, None, "begin storage") if link else contextlib.nullcontext():
                return method(*args, **kwargs)

        return call

    orbax.Checkpointer.restore = marked(orbax.Checkpointer.restore, "restore")
    for checkpointer in (orbax.Checkpointer, orbax.AsyncCheckpointer):
        checkpointer.save = marked(checkpointer.save, "checkpoint")


def _patch_jax(link: connection.Connection) -> None:
    import jax

    xla.register_backend("proxy", link.client)  # and pathwaysutils.initialize() leaves it so
    xla.register_backend("tpu", link.client)
    jax.config.update("jax_enable_compilation_cache", False)  # the client cannot serialize
    jax.distributed.initialize = lambda *args, **kwargs: None  # one client drives every host
    xla.array_class().is_ready = _wait_until_ready


def _wait_until_ready(array: Any) -> bool:
    """On the wire a poll is a wait, and its answer would depend on wall time."""
    array.block_until_ready()
    return True


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action, self._searching = name, action, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            sys.meta_path.remove(self)
            self._action()

        spec.loader.exec_module = execute_and_act
        return spec


def adapt_clocks(main_package: str | None) -> None:
    """Gives the user's code, on the main thread, simulated clocks and a simulated `sleep`.

    With no `main_package`, as under `byways.start`, only pathwaysutils gets them.
    """
    own = ("__main__", main_package, "byways.examples", "timeit") if main_package else ()
    clock = _Clock(("pathwaysutils", *own), serves_user=bool(own))
    epoch_ns = int(time.time()) * 10**9  # whole seconds, so that intervals round alike on every run
    replacements: dict[str, Callable[..., Any]] = {
        "time": lambda: (epoch_ns + clock.read_ns()) / 10**9,
        "time_ns": lambda: epoch_ns + clock.read_ns(),
        "perf_counter": lambda: clock.read_ns() / 10**9,
        "perf_counter_ns": clock.read_ns,
        "sleep": clock.sleep,
    }
    for name, simulated in replacements.items():
        setattr(time, name, _TimeFunction(getattr(time, name), simulated, clock.serves))
    if own:
        _patch_datetime(clock, replacements["time"])
    if own and "timeit" in sys.modules:
        del sys.modules["timeit"]  # it binds its clock on import


def _patch_datetime(clock: "_Clock", simulated_time: Callable[[], float]) -> None:
    """MaxText times its steps with `datetime.now`. A subclass would upset pickle and pydantic."""
    members = gc.get_referents(datetime.datetime.__dict__)[0]  # the class itself is read-only
    real_now = members["now"]

    def now(cls: type[datetime.datetime], tz: datetime.tzinfo | None = None) -> Any:
        caller = sys._getframe().f_back
        simulated = caller and clock.serves(caller)
        return cls.fromtimestamp(simulated_time(), tz) if simulated else real_now(cls, tz)

    members["now"] = classmethod(now)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime.datetime))


class _Clock:
    def __init__(self, packages: tuple[str, ...], serves_user: bool) -> None:
        self._serves_user = serves_user
        self._prefixes = tuple(f"{package}." for package in packages)
        self._last_ns = self._idle_reads = 0

    def serves(self, caller: FrameType) -> bool:
        """Libraries keep the real clock: their threads and timeouts run in wall time."""
        if threading.current_thread() is not threading.main_thread() or not connection.current():
            return False
        named = f"{caller.f_globals.get('__name__')}.".startswith(self._prefixes)
        return named or (
            self._serves_user and not caller.f_code.co_filename.startswith(_library_folders())
        )

    def read_ns(self) -> int:
        tick_ns = _POLLING_TICK_NS if self._idle_reads > _READS_BEFORE_POLLING else _TICK_NS
        now_ns = self._pass(tick_ns)
        self._idle_reads = self._idle_reads + 1 if now_ns == self._last_ns + tick_ns else 0
        self._last_ns = now_ns
        return now_ns

    def sleep(self, seconds: float) -> None:
        if not seconds >= 0:
            raise ValueError("sleep length must be non-negative")
        self._pass(round(float(seconds) * 1e9))

    def _pass(self, duration_ns: int) -> int:
        link = connection.current()
        assert link is not None
        return link.sleep(duration_ns)


class _TimeFunction:
    """Like the built-in that it replaces, it pickles by name and does not bind as a method."""

    def __init__(
        self, real: Callable[..., Any], simulated: Callable[..., Any], serves: Callable[..., bool]
    ) -> None:
        self._real, self._simulated, self._serves = real, simulated, serves
        self.__name__, self.__module__ = real.__name__, "time"

    def __call__(self, *args: Any) -> Any:
        caller = sys._getframe().f_back
        return (self._simulated if caller and self._serves(caller) else self._real)(*args)

    def __reduce__(self) -> str:
        return self.__name__


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return ("<", *(os.path.join(folder, "") for folder in folders))
