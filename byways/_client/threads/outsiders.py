"""Watches, in wall time, the threads whose waits the scheduler cannot see."""

import sys
import threading
import time
from collections.abc import Collection
from types import FrameType

from byways._client.callers import module_of, stack_of

CHECK_WALL_SECONDS = 0.1
_BLOCKED_WALL_SECONDS = 2
_CHECKS_FOR_A_CALLBACK = 3
_PROGRESS_CPU_SECONDS = 0.01
_SPINNING_CPU_SECONDS = 10
_LONGEST_TURN_WALL_SECONDS = 120
_HOLD_WALL_SECONDS = 10

_PREPARING = frozenset({"cache_miss", "lower", "compile", "eval_shape", "_find_and_load"})
_ALWAYS_ANSWERS = ("jax.", "jaxlib.", "orbax.", "pathwaysutils.", "byways._client.")
_OWN = ("byways._client.threads.", "byways._client.script", "byways._client.clocks")
_IDLE_IN = frozenset({"threading", "queue", "concurrent.futures.thread"})
_NEVER_WAKES_SCRIPT = ("byways._client.script", "byways._client.threads.", "grpc.")


class TurnWatch:
    """Tells when the thread that has the turn is blocked, or spins, where Byways cannot see."""

    def __init__(self, thread: threading.Thread) -> None:
        self._thread = thread
        self._cpu_seconds: float | None = None
        self._callback_checks = 0
        self._spun_cpu_seconds = 0.0
        self._unseen_wall_seconds = 0.0
        self._idle_wall_seconds = 0.0
        self._recent_cpu_seconds = 0.0

    def is_stalled(self, *, is_callback_waiting: bool) -> bool:
        """Call it every `CHECK_WALL_SECONDS`. JAX's waits end, unless they need a callback's to."""
        cpu_seconds = _cpu_seconds(self._thread)
        used_seconds = cpu_seconds - (self._cpu_seconds or cpu_seconds)
        self._cpu_seconds = cpu_seconds
        stack = [f for f in stack_of(_frame_of(self._thread)) if not module_of(f).startswith(_OWN)]
        self._callback_checks = self._callback_checks + 1 if is_callback_waiting else 0
        if self._callback_checks > _CHECKS_FOR_A_CALLBACK:
            return True
        if any(map(_is_preparing, stack)):
            return False
        self._spun_cpu_seconds += used_seconds
        if not any(module_of(frame).startswith(_ALWAYS_ANSWERS) for frame in stack):
            self._note_unseen(used_seconds)
        elif not module_of(stack[0]).startswith(("jax", "byways.")):
            self._unseen_wall_seconds += CHECK_WALL_SECONDS
        return (
            self._idle_wall_seconds > _BLOCKED_WALL_SECONDS
            or self._spun_cpu_seconds > _SPINNING_CPU_SECONDS
            or self._unseen_wall_seconds > _LONGEST_TURN_WALL_SECONDS
        )

    def _note_unseen(self, used_seconds: float) -> None:
        self._unseen_wall_seconds += CHECK_WALL_SECONDS
        self._idle_wall_seconds += CHECK_WALL_SECONDS
        self._recent_cpu_seconds += used_seconds
        if self._recent_cpu_seconds > _PROGRESS_CPU_SECONDS:
            self._recent_cpu_seconds = 0
            self._idle_wall_seconds = 0


class Outsiders:
    """The threads that take no turns, and whose real work the script may be waiting for.

    One that is at work holds the clock to the wall's pace, or a watchdog would fire meanwhile. It
    may be a server that never ends, so that lasts for a limited time.
    """

    def __init__(self) -> None:
        self._busy_since_wall_seconds: dict[int, float] = {}  # by the thread's identifier

    def hold_wall_seconds(self, waiting: Collection[int | None]) -> float:
        """How much longer they hold the clock. `waiting` identifies the threads that are not."""
        now_wall_seconds = time.monotonic()
        self._busy_since_wall_seconds = {
            identifier: self._busy_since_wall_seconds.get(identifier, now_wall_seconds)
            for identifier, frame in sys._current_frames().items()
            if identifier not in waiting and _is_at_work(frame)
        }
        if threading.main_thread().ident in self._busy_since_wall_seconds:
            return _HOLD_WALL_SECONDS
        latest = max(self._busy_since_wall_seconds.values(), default=-_HOLD_WALL_SECONDS)
        return max(latest + _HOLD_WALL_SECONDS - now_wall_seconds, 0)


def _is_at_work(frame: FrameType) -> bool:
    modules = [module_of(each) for each in stack_of(frame)]
    if modules[0] in _IDLE_IN or modules[0].startswith(_NEVER_WAKES_SCRIPT):
        return False
    return not any(module.startswith("grpc.") for module in modules)


def _is_preparing(frame: FrameType) -> bool:
    """Importing, tracing and compiling may take minutes, and do end."""
    return frame.f_code.co_name in _PREPARING and module_of(frame).startswith(("jax.", "importlib"))


def _frame_of(thread: threading.Thread) -> FrameType | None:
    return sys._current_frames().get(thread.ident or 0)


def _cpu_seconds(thread: threading.Thread) -> float:
    """Only Linux times another thread. Reading its clock by number is safe after it has ended."""
    if sys.platform != "linux":
        return time.process_time()
    try:
        return time.clock_gettime((~(thread.native_id or 0) << 3) | 6)
    except OSError:
        return 0
