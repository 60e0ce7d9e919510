"""The script's threads, and what each is waiting for."""

import _thread
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from byways.programs.graph import SleepName


def _closed_gate() -> _thread.LockType:
    gate = _thread.allocate_lock()
    gate.acquire()
    return gate


@dataclass(eq=False)
class ScriptThread:
    """A thread that takes turns. `waited_seconds` is the clock by which its timeouts count down."""

    thread: threading.Thread
    has_ended: bool = False
    waited_seconds: float = 0


@dataclass(eq=False)
class Wait:
    """One thread's wait, which ends at the first of its conditions.

    With a `sleep_name` its duration is a sleep, and otherwise a timeout. The scheduler fills in the
    fields from `start_ns` on, and then opens the gate.
    """

    waiter: ScriptThread
    is_over: Callable[[], bool] = lambda: False
    duration_ns: int | None = None
    sleep_name: SleepName | None = None
    groups: Sequence[list[Any]] = ()  # of arrays: one group must be ready
    is_ended_from_outside: bool = False
    gate: _thread.LockType = field(default_factory=_closed_gate)
    start_ns: int | None = None
    end_ns: int = 0
    ready_group: int | None = None
    error: Exception | None = None

    @property
    def deadline_ns(self) -> int | None:
        if self.start_ns is None or self.duration_ns is None:
            return None
        return self.start_ns + self.duration_ns

    @property
    def moves_clock(self) -> bool:
        """A timeout alone does not, since the thread may be polling something real."""
        return self.sleep_name is not None or bool(self.groups)

    def can_end(self, clock_ns: int) -> bool:
        is_due = self.deadline_ns is not None and self.deadline_ns <= clock_ns
        return is_due or self.ready_group is not None or self.error is not None or self.is_over()
