"""Keeps what step finding needs from a run's events, in about 30 bytes for each program run."""

import json
import math
from array import array
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from byways.programs.timeline.events import Event

Times = NDArray[np.float64]  # nanoseconds, exact for a run's first 104 days
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]

SAVES = ("checkpoint", "checkpoint wait", "snapshot")
RECOVERIES = ("restore", "reinitialize", "scale_up")
BACKGROUND_SAVE = "checkpoint write"
_KEPT_SPANS = (*SAVES, *RECOVERIES, BACKGROUND_SAVE, "data", "compile")
_LARGE_READ_BYTES = 2**20  # more than metrics, so probably a save of the script's own making
_UNNUMBERED = -1


class Intervals:
    """Stretches of time, which may overlap."""

    def __init__(self) -> None:
        self._edges_ns = array("d")

    def __len__(self) -> int:
        return len(self._edges_ns) // 2

    def add(self, start_ns: float, end_ns: float) -> None:
        self._edges_ns.extend((start_ns, end_ns))

    def merge(self, start_ns: float, end_ns: float) -> None:
        """As `add`, but lengthens the last interval instead if this one starts within it."""
        if self._edges_ns and self._edges_ns[-2] <= start_ns <= self._edges_ns[-1]:
            self._edges_ns[-1] = max(self._edges_ns[-1], end_ns)
        else:
            self.add(start_ns, end_ns)

    def rows(self) -> Times:
        """A row of start and end for each."""
        return np.array(self._edges_ns).reshape(-1, 2)


def rows_of(*parts: Times) -> Times:
    return np.concatenate([np.empty((0, 2)), *parts])


def covers(intervals: Times, times_ns: Times) -> Flags:
    """Whether each time lies in `intervals`, counting their starts and not their ends."""
    started = np.searchsorted(np.sort(intervals[:, 0]), times_ns, "right")
    ended = np.searchsorted(np.sort(intervals[:, 1]), times_ns, "right")
    return np.asarray(started > ended)


def without(intervals: Times, holes: Times) -> Times:
    """The time in `intervals` and not in `holes`, as intervals that are in order and disjoint."""
    if not len(intervals):
        return intervals
    edges_ns = np.unique(rows_of(intervals, holes))
    is_left = covers(intervals, edges_ns[:-1]) & ~covers(holes, edges_ns[:-1])
    return np.column_stack([edges_ns[:-1][is_left], edges_ns[1:][is_left]])


def overlap_ns(intervals: Times, disjoint: Times) -> Times:
    """How much of each of `intervals` lies in `disjoint`, which is a result of `without`."""
    if not len(disjoint):
        return np.zeros(len(intervals))
    lengths_ns = disjoint[:, 1] - disjoint[:, 0]
    totals_ns = np.cumsum(lengths_ns)
    covered_ns = np.column_stack([totals_ns - lengths_ns, totals_ns])
    so_far_ns = np.interp(intervals, disjoint.ravel(), covered_ns.ravel())
    return np.asarray(so_far_ns[:, 1] - so_far_ns[:, 0])


class RunKind(NamedTuple):
    """What many runs of a program have in common."""

    name: str
    program: str
    slices: tuple[int, ...]
    devices: tuple[int, ...]  # on each of `slices`
    flops: float
    model_flops: float
    aborted: bool


@dataclass(frozen=True)
class Runs:
    """A tenant's program runs, in the order of their dispatch, with an array entry for each."""

    kinds: list[RunKind]
    names: list[str]
    kind: Indices  # into `kinds`
    name: Indices  # into `names`
    dispatch_ns: Times
    intervals: Times  # on the devices

    def __len__(self) -> int:
        return len(self.kind)

    def column(self, field: str) -> NDArray[np.float64]:
        """A numeric field of `RunKind`, for each run."""
        return np.array([getattr(kind, field) for kind in self.kinds], float)[self.kind]

    def device_ns(self) -> Times:
        devices = np.array([sum(kind.devices) for kind in self.kinds])[self.kind]
        return np.asarray(np.diff(self.intervals)[:, 0] * devices)


@dataclass(frozen=True)
class Marks:
    """Where each step begins and ends on the script's clock, which the devices may lag."""

    intervals: Times
    numbers: list[int | None]
    failed: Flags


class _MarkLog:
    """The `step` spans that one annotation, or `byways.span`, has made."""

    def __init__(self) -> None:
        self._intervals = Intervals()
        self._numbers = array("q")
        self._failed = array("b")

    def add(self, event: Event, number: object) -> None:
        self._intervals.add(event.start_ns, event.end_ns)
        self._numbers.append(
            number if isinstance(number, int) and 0 <= number < 2**63 else _UNNUMBERED
        )
        self._failed.append(event.failed)

    def marks(self) -> Marks:
        intervals = self._intervals.rows()
        order = np.argsort(intervals[:, 1], kind="stable")
        numbers = np.array(self._numbers)[order].tolist()
        return Marks(
            intervals=intervals[order],
            numbers=[None if number == _UNNUMBERED else number for number in numbers],
            failed=np.array(self._failed, bool)[order],
        )


class TenantActivity:
    """One script's program runs, step marks, and the spans that goodput knows."""

    def __init__(self) -> None:
        self.producers: dict[str, set[str]] = defaultdict(set)  # by the program that they feed
        self.copies_out = Intervals()  # of HBM, as in a save or a snapshot that has no span
        self.delays: dict[str, Intervals] = defaultdict(Intervals)  # sleeps, and transfers by name
        self._cpu_reports = array("d")
        self._spans: dict[tuple[str, bool], Intervals] = defaultdict(Intervals)  # by name, failure
        self._marks: dict[str | None, _MarkLog] = defaultdict(_MarkLog)
        self._kinds: dict[RunKind, int] = {}
        self._run_kinds = array("i")
        self._dispatches_ns = array("d")
        self._run_intervals = Intervals()

    def add(self, event: Event) -> None:
        if event.kind in ("compute", "aborted"):
            self._add_run(event)
        elif event.kind == "span" and event.name == "step":
            labels = json.loads(event.labels or "{}")
            annotation = str(labels["annotation"]) if "annotation" in labels else None
            self._marks[annotation].add(event, labels.get("step"))
        elif event.kind == "span" and event.name in _KEPT_SPANS:
            self._spans[event.name, event.failed].add(event.start_ns, event.end_ns)
        elif event.kind in ("sleep", "transfer", "upload"):
            self.delays[event.name].merge(event.start_ns, event.end_ns)
            if event.name.startswith("PCIe") and event.dispatch_ns is not None:
                self.copies_out.merge(event.dispatch_ns, event.dispatch_ns)
        elif event.kind in ("read", "store") and event.size_bytes >= _LARGE_READ_BYTES:
            self.copies_out.merge(event.start_ns, event.end_ns)

    def add_cpu_time(self, clock_ns: int, cpu_ns: int) -> None:
        """What the script has computed for since the last such report."""
        self._cpu_reports.extend((clock_ns, cpu_ns))

    def cpu_seconds_per_step(self, marked_ns: Times) -> float | None:
        """From the reports that lie among these ends of steps, and so hold none of the start-up."""
        clocks_ns, cpu_ns = np.array(self._cpu_reports).reshape(-1, 2).T
        inside = np.flatnonzero((clocks_ns >= marked_ns[0]) & (clocks_ns <= marked_ns[-1]))
        if len(inside) < 2:
            return None
        first, last = np.searchsorted(marked_ns, clocks_ns[inside[[0, -1]]], "right")
        return float(cpu_ns[inside[1:]].sum() / (last - first) / 1e9) if last > first else None

    def spans(self, *names: str) -> Times:
        return rows_of(self.completed_spans(*names), *(self._spans[n, True].rows() for n in names))

    def completed_spans(self, *names: str) -> Times:
        return rows_of(*(self._spans[name, False].rows() for name in names))

    def marks(self) -> dict[str | None, Marks]:
        """By the name of their `StepTraceAnnotation`. Those of `byways.span` are under None."""
        return {annotation: log.marks() for annotation, log in self._marks.items()}

    def runs(self) -> Runs:
        kinds = list(self._kinds)
        names = list(dict.fromkeys(kind.name for kind in kinds))
        index_of = {name: index for index, name in enumerate(names)}
        order = np.argsort(self._dispatches_ns, kind="stable")
        kind = np.array(self._run_kinds, np.intp)[order]
        return Runs(
            kinds=kinds,
            names=names,
            kind=kind,
            name=np.array([index_of[kind.name] for kind in kinds], np.intp)[kind],
            dispatch_ns=np.array(self._dispatches_ns)[order],
            intervals=self._run_intervals.rows()[order],
        )

    def _add_run(self, event: Event) -> None:
        kind = RunKind(
            name=event.name,
            program=event.program,
            slices=tuple(event.slices),
            devices=tuple(event.devices),
            flops=event.flops,
            model_flops=event.model_flops,
            aborted=event.kind == "aborted",
        )
        self._run_kinds.append(self._kinds.setdefault(kind, len(self._kinds)))
        dispatch_ns = event.start_ns if event.dispatch_ns is None else event.dispatch_ns
        self._dispatches_ns.append(dispatch_ns)
        self._run_intervals.add(event.start_ns, event.end_ns)
        self.producers[event.name].update(event.producers)


class Activity:
    """What each tenant did, and what befell the fleet. It takes events in any order."""

    def __init__(self) -> None:
        self.tenants: dict[int, TenantActivity] = defaultdict(TenantActivity)
        self.outages: dict[int, Intervals] = defaultdict(Intervals)  # by slice
        self.restarts = Intervals()
        self.suspensions = Intervals()

    def add(self, event: Event) -> None:
        match event.kind, event.name:
            case "restart", _:
                self.restarts.add(event.start_ns, event.end_ns)
            case "fault", "suspended":
                self.suspensions.add(event.start_ns, event.end_ns)
            case "fault", "slice lost":
                end_ns = event.end_ns if json.loads(event.labels or "{}").get("ends") else math.inf
                self.outages[event.slices[0]].add(event.start_ns, end_ns)
            case _:
                self.tenants[event.tenant].add(event)

    def all_outages(self) -> Times:
        return rows_of(*(outages.rows() for outages in self.outages.values()))
