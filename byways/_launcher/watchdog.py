"""Decides that a run will never end, in ways that a busy machine does not sway."""

import contextlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import psutil

from byways.programs.timeline.events import Event

CHECK_EVERY_WALL_SECONDS = 0.25

_SLEEP_WEIGHT = 0.05  # a script may well wait in many short sleeps
_FEWEST_LATE_EVENTS = 20  # so that one long sleep is not taken for a loop

# "busy outage": it did too much to follow while a fault was still in force, which proves nothing.
Stop = Literal["hang", "no progress", "busy outage"]


@dataclass(frozen=True)
class Limits:
    """When to give a run up. The first two count from when the last fault ended."""

    events: float = math.inf
    simulated_seconds: float = math.inf
    # The others count while the fleet has nothing to tell.
    blocked_wall_seconds: float = math.inf
    script_cpu_seconds: float = math.inf
    fleet_cpu_seconds: float = math.inf


class ProgressWatch:
    """Keeps a run's events, up to the one at which it has gone on for too long."""

    def __init__(self, limits: Limits) -> None:
        self.events: list[Event] = []
        self._limits = limits
        self._whole_ns: float = 0  # when the fleet is next free of faults
        self._count: float = 0
        self._count_in_outage: float = 0
        self._late_events = 0

    def add(self, events: Iterable[Event]) -> Stop | None:
        for event in events:
            self.events.append(event)
            if stop := self._judge(event):
                return stop
        return None

    def name_silence(self, clock_ns: int, *, is_clock_moving: bool) -> Stop:
        """Requests that fail at once leave no events, and only the clock shows a loop of them."""
        if not is_clock_moving:
            return "hang"
        return "busy outage" if clock_ns < self._whole_ns else "no progress"

    def _judge(self, event: Event) -> Stop | None:
        if event.kind == "fault":
            ends = json.loads(event.labels or "{}").get("ends", True)
            is_for_good = not ends and event.name == "slice lost"
            self._whole_ns = max(self._whole_ns, math.inf if is_for_good else event.end_ns)
            self._count = 0
            self._late_events = 0
            return None
        weight = _SLEEP_WEIGHT if event.kind == "sleep" else 1
        if event.end_ns < self._whole_ns:
            self._count_in_outage += weight
            return "busy outage" if self._count_in_outage > 2 * self._limits.events else None
        self._count += weight
        if event.end_ns - self._whole_ns > self._limits.simulated_seconds * 1e9:
            self._late_events += 1
        is_over = self._count > self._limits.events or self._late_events > _FEWEST_LATE_EVENTS
        return "no progress" if is_over else None


class HangWatch:
    """Follows a silence. Time in which any thread could run, or waits for a CPU, is not blocked."""

    def __init__(self, limits: Limits) -> None:
        self.longest_blocked_wall_seconds = 0.0
        self._limits = limits
        self.note_news()

    def note_news(self) -> None:
        self._blocked_wall_seconds = 0.0
        self._first_cpu_seconds: tuple[float, float] | None = None

    def has_hung(self, fleet: psutil.Process, scripts: Sequence[psutil.Process]) -> bool:
        """Call it after each `CHECK_EVERY_WALL_SECONDS` of silence."""
        if not any(map(_is_runnable, (fleet, *scripts))):
            self._blocked_wall_seconds += CHECK_EVERY_WALL_SECONDS
        blocked = self._blocked_wall_seconds
        self.longest_blocked_wall_seconds = max(self.longest_blocked_wall_seconds, blocked)
        script_cpu_seconds = _cpu_seconds(scripts)
        fleet_cpu_seconds = _cpu_seconds([fleet])
        if self._first_cpu_seconds is None:
            self._first_cpu_seconds = (script_cpu_seconds, fleet_cpu_seconds)
        script_before, fleet_before = self._first_cpu_seconds
        return (
            blocked > self._limits.blocked_wall_seconds
            or script_cpu_seconds - script_before > self._limits.script_cpu_seconds
            or fleet_cpu_seconds - fleet_before > self._limits.fleet_cpu_seconds
        )


def _is_runnable(process: psutil.Process) -> bool:
    """Linux gives each thread a state of its own."""
    with contextlib.suppress(psutil.Error):
        ids = [thread.id for thread in process.threads()] if psutil.LINUX else [process.pid]
        states = (psutil.Process(each).status() for each in ids)
        return any(state in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP) for state in states)
    return True  # a thread has just ended


def _cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            total += times.user + times.system
    return total
