"""Splits a run's simulated time into goodput and ml-goodput-measurement's kinds of badput.

It goes by the script's spans. A step counts if it ended well and its tenant never ran it again.
Where tenants share a fleet, a moment is goodput if it is goodput for any of them.
"""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from byways.programs.timeline.events import Event

_GOODPUT = "GOODPUT"
_RECOVERY = "INFRASTRUCTURE_RECOVERY_FROM_DISRUPTION"
_WASTED = "WASTED_PROGRESS_FROM_DISRUPTION"
_BADPUT_OF_SPAN = {
    "checkpoint": "UNPRODUCTIVE_CHECKPOINT_SAVE_TIME",
    "snapshot": "UNPRODUCTIVE_CHECKPOINT_SAVE_TIME",
    "restore": "UNPRODUCTIVE_CHECKPOINT_RESTORE_TIME",
    "data": "DATA_LOADING_SYNC",
    "scale_up": "ELASTIC_SCALE_UP",
    "reinitialize": "ELASTIC_REINITIALIZATION",
}
_TENANT_BADPUT = (*dict.fromkeys(_BADPUT_OF_SPAN.values()), _WASTED)
_BETWEEN_SPANS = ("ELASTIC_SLICE_DOWN", "TRAINING_PREP", "OTHER")
_REPORTED_ORDER = (_RECOVERY, *_TENANT_BADPUT, _GOODPUT, *_BETWEEN_SPANS)


class _Interval(NamedTuple):
    start_ns: float
    end_ns: float


@dataclass(frozen=True, slots=True)
class _Step:
    number: int
    interval: _Interval


class _Progress:
    """One tenant's steps that still count, and its badput."""

    def __init__(self) -> None:
        self.kept_steps: list[_Step] = []
        self.badput: dict[str, list[_Interval]] = {kind: [] for kind in _TENANT_BADPUT}

    def add_step(self, event: Event) -> None:
        number = json.loads(event.labels or "{}").get("step")
        if not isinstance(number, int):
            number = self.kept_steps[-1].number + 1 if self.kept_steps else 0
        while self.kept_steps and self.kept_steps[-1].number >= number:
            self.badput[_WASTED].append(self.kept_steps.pop().interval)
        interval = _Interval(event.start_ns, event.end_ns)
        if event.failed:
            self.badput[_WASTED].append(interval)
        else:
            self.kept_steps.append(_Step(number, interval))

    def productive(self, clock_ns: int) -> list[_Interval]:
        """The kept steps, less the badput within them, such as a checkpoint."""
        steps = [step.interval for step in self.kept_steps]
        badput = list(itertools.chain(*self.badput.values()))
        grid = _Grid([*steps, *badput], clock_ns)
        return grid.intervals(grid.covered(steps) & ~grid.covered(badput))


class Goodput:
    """Counts a run's steps, for both its step time and its goodput."""

    def __init__(self, slices: int) -> None:
        self._tenants: dict[int, _Progress] = defaultdict(_Progress)
        self._recoveries: list[_Interval] = []
        self._outages: list[list[_Interval]] = [[] for _ in range(slices)]
        self._first_step_ns = math.inf
        self._completed_steps = 0
        self._completed_steps_ns = 0

    def add(self, event: Event) -> None:
        match event.kind, event.name:
            case ("restart", _) | ("fault", "suspended"):
                self._recoveries.append(_Interval(event.start_ns, event.end_ns))
            case "fault", "slice lost":
                end_ns = event.end_ns if json.loads(event.labels or "{}")["ends"] else math.inf
                self._outages[event.slices[0]].append(_Interval(event.start_ns, end_ns))
            case "span", "step":
                self._add_step(event)
            case "span", name if name in _BADPUT_OF_SPAN:
                badput = self._tenants[event.tenant].badput[_BADPUT_OF_SPAN[name]]
                badput.append(_Interval(event.start_ns, event.end_ns))

    def _add_step(self, event: Event) -> None:
        self._tenants[event.tenant].add_step(event)
        self._first_step_ns = min(self._first_step_ns, event.start_ns)
        if not event.failed:
            self._completed_steps += 1
            self._completed_steps_ns += event.end_ns - event.start_ns

    @property
    def mean_step_seconds(self) -> float | None:
        """Of the steps that ended well, whether or not they were run again."""
        if not self._completed_steps:
            return None
        return self._completed_steps_ns / self._completed_steps / 1e9

    def summary(self, clock_ns: int) -> dict[str, Any] | None:
        """None if the script marks no steps."""
        if self._first_step_ns == math.inf or not clock_ns:
            return None
        intervals = self._intervals_by_precedence(clock_ns)
        grid = _Grid(itertools.chain(*intervals.values()), clock_ns)
        share_up = 1 - np.mean([grid.covered(outages) for outages in self._outages], axis=0)
        cells = {}
        unclaimed = np.ones_like(grid.seconds, dtype=bool)
        for kind, own in intervals.items():
            cells[kind] = unclaimed & grid.covered(own)
            unclaimed &= ~cells[kind]
        seconds = {kind: float(grid.seconds[cells[kind]].sum()) for kind in _REPORTED_ORDER}
        up_seconds = grid.seconds * share_up
        stepping_up_seconds = float(up_seconds[cells[_GOODPUT]].sum())
        return {
            "fraction": seconds[_GOODPUT] / (clock_ns / 1e9),
            "steps": sum(len(tenant.kept_steps) for tenant in self._tenants.values()),
            "seconds": seconds,
            "stepping_slice_efficiency": stepping_up_seconds / max(seconds[_GOODPUT], 1e-12),
            "available_slice_efficiency": float(up_seconds.sum()) / (clock_ns / 1e9),
        }

    def _intervals_by_precedence(self, clock_ns: int) -> dict[str, list[_Interval]]:
        """Where intervals overlap, the time goes to the kind that comes first here."""
        tenants = self._tenants.values()
        return {
            _RECOVERY: self._recoveries,
            _GOODPUT: [part for tenant in tenants for part in tenant.productive(clock_ns)],
            **{
                kind: [part for tenant in tenants for part in tenant.badput[kind]]
                for kind in _TENANT_BADPUT
            },
            "ELASTIC_SLICE_DOWN": list(itertools.chain(*self._outages)),
            "TRAINING_PREP": [_Interval(0, self._first_step_ns)],
            "OTHER": [_Interval(0, clock_ns)],
        }


class _Grid:
    """Cuts time into cells at each start and end, so that an interval is a set of whole cells."""

    def __init__(self, intervals: Iterable[_Interval], clock_ns: int) -> None:
        times_ns = np.fromiter(itertools.chain.from_iterable(intervals), float)
        self._edges_ns = np.unique(np.minimum(times_ns, float(clock_ns)))
        self.seconds = np.diff(self._edges_ns) / 1e9

    def covered(self, intervals: Sequence[_Interval]) -> NDArray[np.bool_]:
        """Whether each cell lies within one of `intervals`."""
        times_ns = np.fromiter(itertools.chain.from_iterable(intervals), float)
        started = np.searchsorted(np.sort(times_ns[0::2]), self._edges_ns[:-1], "right")
        ended = np.searchsorted(np.sort(times_ns[1::2]), self._edges_ns[:-1], "right")
        return np.asarray(started > ended)

    def intervals(self, cells: NDArray[np.bool_]) -> list[_Interval]:
        starts_ns = self._edges_ns[:-1][cells].tolist()
        ends_ns = self._edges_ns[1:][cells].tolist()
        return list(map(_Interval, starts_ns, ends_ns))
