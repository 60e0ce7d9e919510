"""Gives the script simulated clocks, so that its own logs show the TPUs' times."""

import contextlib
import ctypes
import datetime
import gc
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any

from byways._client import connection, host_cpu
from byways._client.callers import Callers, runs_a_target
from byways._client.threads import turns

# Reading a clock takes simulated time, so that no interval is zero and a loop that polls it ends.
_TICK_NS = 1000
_POLLING_TICK_NS = 1_000_000
_READS_BEFORE_POLLING = 1000


def simulate_clocks(callers: Callers | None) -> None:
    """Gives the script's code, on the script's threads, simulated clocks and `sleep`.

    With no `callers`, as under `byways.start`, only pathwaysutils gets them.
    """
    callers = callers or Callers(None)
    clock = _Clock(callers)
    epoch_ns = int(time.time()) * 10**9  # whole seconds, so that intervals round alike on every run
    replacements: dict[str, Callable[..., Any]] = {
        "time": lambda: (epoch_ns + clock.read_ns()) / 10**9,
        "time_ns": lambda: epoch_ns + clock.read_ns(),
        "perf_counter": lambda: clock.read_ns() / 10**9,
        "perf_counter_ns": clock.read_ns,
        "sleep": clock.sleep,
    }
    if callers.includes_user:
        time.sleep = _noting_the_scripts_calls(time.sleep, callers)
    for name, simulated in replacements.items():
        setattr(time, name, _TimeFunction(getattr(time, name), simulated, clock.serves))
    if callers.includes_user:
        _patch_datetime(clock, replacements["time"])
        sys.modules.pop("timeit", None)  # it binds its clock on import


def _noting_the_scripts_calls(
    real_sleep: Callable[[float], None], callers: Callers
) -> Callable[[Any], None]:
    """The script's code sleeps in wall time on a library's thread, and the results must say so."""

    @cache
    def note(link: connection.Connection, line: str) -> None:
        with contextlib.suppress(RuntimeError):  # the fleet has ended
            link.call(kind="unpriced", note=f"the sleep at {line}, on a library's thread")

    def sleep(seconds: float) -> None:
        caller = sys._getframe(1).f_back  # past `_TimeFunction`
        link = connection.current()
        if caller and link and link.open_client and callers.is_script(caller):
            note(link, f"{caller.f_code.co_filename}:{caller.f_lineno}")
        real_sleep(seconds)

    return sleep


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
    """Reads the fleet's clock, and decides which callers get it."""

    def __init__(self, callers: Callers) -> None:
        self._callers = callers
        self._last_ns = 0
        self._idle_reads = 0

    def serves(self, caller: FrameType) -> bool:
        """Libraries keep the real clock: their threads and timeouts run in wall time."""
        if connection.current() is None:
            return False
        if turns.current() is not None:
            return self._callers.is_script(caller) or runs_a_target(caller)
        is_main_thread = threading.get_ident() == threading.main_thread().ident
        return is_main_thread and self._callers.is_script(caller)

    def read_ns(self) -> int:
        """Only a thread that polls gives up its turn."""
        link = connection.current()
        assert link is not None
        is_polling = self._idle_reads > _READS_BEFORE_POLLING
        tick_ns = _POLLING_TICK_NS if is_polling else _TICK_NS
        with host_cpu.waiting():
            now_ns = turns.sleep(tick_ns) if is_polling else link.sleep(tick_ns)
        self._idle_reads = self._idle_reads + 1 if now_ns == self._last_ns + tick_ns else 0
        self._last_ns = now_ns
        return now_ns

    def sleep(self, seconds: float) -> None:
        if not seconds >= 0:
            raise ValueError("sleep length must be non-negative")
        if seconds == 0 and turns.is_shared():  # a loop that waits for another thread
            self.read_ns()
        with host_cpu.waiting():
            turns.sleep(round(float(seconds) * 1e9))


class _TimeFunction:
    """Replaces a function of `time`. Like a built-in, it pickles by name and binds to nothing."""

    def __init__(
        self, real: Callable[..., Any], simulated: Callable[..., Any], serves: Callable[..., bool]
    ) -> None:
        self._real = real
        self._simulated = simulated
        self._serves = serves
        self.__name__ = real.__name__
        self.__module__ = "time"

    def __call__(self, *args: Any) -> Any:
        caller = sys._getframe().f_back
        return (self._simulated if caller and self._serves(caller) else self._real)(*args)

    def __reduce__(self) -> str:
        return self.__name__
