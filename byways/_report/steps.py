"""Finds a run's steps in its events, and which of them show the steady state.

A script marks a step on its own clock, around a dispatch that takes microseconds, and perhaps long
before the devices get to it. So a mark says only which programs are the step's. The step ends when
they have, and starts where the one before it ended, as in ml-goodput-measurement.
"""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from byways._report import steady_state
from byways._report.activity import (
    BACKGROUND_SAVE,
    RECOVERIES,
    SAVES,
    Activity,
    Flags,
    Indices,
    RunKind,
    Runs,
    Times,
    overlap_ns,
    rows_of,
    without,
)
from byways._report.steady_state import Unsteady
from byways._report.step_marks import FoundBy, Marked, choose_marks, is_work
from byways._report.step_pattern import REGULAR_SHARE
from byways.programs.timeline.events import Event

_NOTABLE_SHARE = 0.01  # of the time of a step's own programs


@dataclass(frozen=True, slots=True)
class Step:
    """One step, as the devices ran it."""

    tenant: int
    number: int  # the script's, or else counted from 0
    start_ns: int
    end_ns: int
    kept: bool  # it ended well, and no rollback undid it
    unsteady: Unsteady | None  # why it is not of the steady state

    @property
    def failed(self) -> bool:
        return self.unsteady == "failed"

    def as_event(self) -> Event:
        labels = json.dumps({"step": self.number, "kept": self.kept, "unsteady": self.unsteady})
        return Event(
            "step",
            f"step {self.number}",
            self.start_ns,
            self.end_ns,
            labels=labels,
            failed=self.failed,
            tenant=self.tenant,
        )


@dataclass(frozen=True)
class ProgramShare:
    """A program's part in the mean step."""

    kind: RunKind
    runs: float
    seconds: float


@dataclass(frozen=True)
class TenantSteps:
    """One script's steps, and its mean step."""

    tenant: int
    found_by: FoundBy
    steps: tuple[Step, ...]
    seconds: Times  # each step's length, less saves, restores and suspensions
    resumed: Flags  # the steps that follow a start or a disruption, and not another step
    measured: Flags  # the steady steps, or with none of those the nearest to it
    slices: list[frozenset[int]]  # in use by each stretch of steps that starts at a resumed one
    working: Times  # when programs ran, other than those of saves and recoveries
    programs: tuple[ProgramShare, ...]
    delay_seconds: dict[str, float]  # in the mean step: each kind of transfer, and idle sleep
    device_seconds: float
    script_cpu_seconds: float | None  # for each step, on this machine

    def may_be_start_up(self, next_program: str) -> bool:
        """With no marks, the layers that a script builds before its first step look like steps."""
        names = {share.kind.name for share in self.programs}
        return self.found_by == "pattern" and next_program not in names

    @property
    def step_seconds(self) -> float | None:
        return float(self.seconds[self.measured].mean()) if self.measured.any() else None


@dataclass(frozen=True)
class Steps:
    """A run's steps. The first tenant is the one that used the devices most."""

    tenants: tuple[TenantSteps, ...]

    @property
    def main(self) -> TenantSteps:
        return self.tenants[0]

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(step for tenant in self.tenants for step in tenant.steps)


def find_steps(events: Iterable[Event]) -> Steps | None:
    """None if no step was marked and no program ran."""
    activity = Activity()
    for event in events:
        activity.add(event)
    return steps_of(activity)


def steps_of(activity: Activity) -> Steps | None:
    found = []
    for tenant, own in activity.tenants.items():
        runs = own.runs()
        if (marked := choose_marks(own, runs)) is not None:
            found.append(_StepFinder(activity, tenant, runs, marked).result())
    found.sort(key=lambda tenant: (-tenant.device_seconds, tenant.tenant))
    return Steps(tuple(found)) if found else None


class _StepFinder:
    """Moves one tenant's marks to the devices' time, and judges each step."""

    def __init__(self, activity: Activity, tenant: int, runs: Runs, marked: Marked) -> None:
        self._fleet = activity
        self._script = activity.tenants[tenant]
        self._tenant = tenant
        self._runs = runs
        self._found_by = marked.found_by
        self._marks = marked.marks
        self._is_own = marked.is_own
        self._count = len(marked.marks.numbers)
        # What is dispatched between two marks delays the second.
        side: Literal["left", "right"] = "left" if marked.found_by == "pattern" else "right"
        self._step_of_run = np.searchsorted(self._marks.intervals[:, 1], runs.dispatch_ns, side)
        self._own_runs = runs.intervals[self._is_own]
        self._working = runs.intervals[is_work(self._script, runs)]
        self._ends_ns = self._find_ends()
        self._failed = self._find_failures()
        self._disrupted = self._find_disruptions()

    def result(self) -> TenantSteps:
        numbers, kept = self._replay()
        resumed = self._disrupted.copy()
        resumed[0] = True
        resumed[1:] |= ~kept[:-1] & (np.diff(numbers) <= 0)
        intervals = np.column_stack([self._find_starts(resumed), self._ends_ns])
        seconds, reasons = self._judge(intervals, resumed)
        measured = steady_state.nearest_to_steady(reasons)
        settled_marks_ns = self._marks.intervals[np.argmax(measured) :, 1]
        columns = (
            numbers,
            *intervals.T.tolist(),
            kept.tolist(),
            steady_state.first_reasons(reasons),
        )
        return TenantSteps(
            tenant=self._tenant,
            found_by=self._found_by,
            steps=tuple(
                Step(self._tenant, number, int(start_ns), int(end_ns), is_kept, unsteady)
                for number, start_ns, end_ns, is_kept, unsteady in zip(*columns, strict=True)
            ),
            seconds=seconds,
            resumed=resumed,
            measured=measured,
            slices=self._slices_in_use(resumed),
            working=self._working,
            programs=self._shares(measured, resumed),
            delay_seconds=self._delay_seconds(intervals[measured]),
            script_cpu_seconds=self._script.cpu_seconds_per_step(settled_marks_ns),
            device_seconds=float(self._runs.device_ns().sum() / 1e9),
        )

    def _judge(self, intervals: Times, resumed: Flags) -> tuple[Times, dict[Unsteady, Flags]]:
        """Each step's seconds, and the steps to which each reason for being unsteady applies."""
        saving = self._script.spans(*SAVES, *RECOVERIES)
        saving_ns = overlap_ns(intervals, without(saving, self._working))
        suspended_ns = overlap_ns(intervals, without(self._fleet.suspensions.rows(), rows_of()))
        seconds = np.maximum(np.diff(intervals)[:, 0] - saving_ns - suspended_ns, 0) / 1e9
        outage_ns = overlap_ns(intervals, self._outages())
        reasons: dict[Unsteady, Flags] = {
            "failed": self._failed,
            "start-up": resumed.copy(),
            "outage": outage_ns + suspended_ns > 0,
            "save": (saving_ns > 0) | self._after_occasional_copies(),
            "other programs": self._after_occasional_programs(),
        }
        is_plain = ~np.any(list(reasons.values()), axis=0)
        reasons["start-up"] |= steady_state.settling(seconds, is_plain, resumed)
        is_settled = is_plain & ~reasons["start-up"]
        reasons["wind-down"] = steady_state.winding_down(self._steps_with_programs(), is_settled)
        reasons["one-off"] = steady_state.one_off(seconds, is_settled)
        return seconds, reasons

    def _steps_with_programs(self) -> Flags:
        """A row for each program that takes a notable share of the steps' time on devices."""
        names = self._runs.name[self._is_own]
        program_ns = np.bincount(names, np.diff(self._own_runs)[:, 0])
        notable = np.flatnonzero(program_ns > _NOTABLE_SHARE * program_ns.sum())
        rows = [self._own_runs_by_step(self._runs.name == name) > 0 for name in notable]
        return np.array(rows, bool).reshape(-1, self._count)

    def _own_runs_by_step(self, chosen: Flags) -> Indices:
        return np.bincount(self._step_of_run[self._is_own & chosen], minlength=self._count)

    def _find_ends(self) -> Times:
        ends_ns = self._marks.intervals[:, 1].copy()
        np.maximum.at(ends_ns, self._step_of_run[self._is_own], self._own_runs[:, 1])
        return np.maximum.accumulate(ends_ns)

    def _find_failures(self) -> Flags:
        """A program that a loss keeps from starting leaves no event, so its step comes up short."""
        aborted = self._runs.column("aborted") > 0
        failed = self._marks.failed | (self._own_runs_by_step(aborted) > 0)
        completed = self._own_runs_by_step(~aborted)
        if not completed.any():
            return np.asarray(failed)
        is_short = completed < np.median(completed[completed > 0])
        whole_ends_ns = np.concatenate([[-1], self._ends_ns[~is_short & ~failed], [np.inf]])
        wholes_before = np.cumsum(~is_short & ~failed)
        losses = np.searchsorted(np.sort(self._fleet.all_outages()[:, 0]), whole_ends_ns)
        is_amid_loss = losses[wholes_before + 1] > losses[wholes_before]
        lost_its_inputs = (completed == 0) & (losses[wholes_before + 1] > 0)
        return np.asarray(failed | (is_short & is_amid_loss) | lost_its_inputs)

    def _find_disruptions(self) -> Flags:
        """Whether the script failed, restarted or recovered between each step and the last."""
        disrupted = np.zeros(self._count + 1, bool)
        disrupted[1:] = self._failed
        starts_ns = rows_of(self._script.spans(*RECOVERIES), self._fleet.restarts.rows())[:, 0]
        disrupted[np.searchsorted(self._marks.intervals[:, 1], starts_ns, "right")] = True
        lost_in = np.searchsorted(self._ends_ns, self._fleet.all_outages()[:, 0])
        disrupted[lost_in[~np.append(self._failed, False)[lost_in]]] = True
        disrupted[self._scale_ups()] = True
        return disrupted[:-1]

    def _scale_ups(self) -> list[int]:
        """The first step to use each slice that has come back."""
        steps = []
        for index, outages in self._fleet.outages.items():
            uses_it = np.array([index in kind.slices for kind in self._runs.kinds], bool)
            chosen = np.flatnonzero(self._is_own & uses_it[self._runs.kind])
            for first in np.searchsorted(self._runs.dispatch_ns[chosen], outages.rows()[:, 1]):
                if first < len(chosen):
                    steps.append(int(self._step_of_run[chosen[first]]))
        return steps

    def _replay(self) -> tuple[list[int], Flags]:
        """Numbers the steps, and finds those that no rollback undid."""
        numbers: list[int] = []
        standing: list[int] = []  # the indices of the steps kept so far
        may_roll_back = False
        for index, number in enumerate(self._marks.numbers):
            # An annotation's numbers may start again with each epoch.
            may_roll_back |= self._found_by == "span" or bool(self._disrupted[index])
            if number is None:
                if self._disrupted[index]:
                    del standing[self._restored_steps(standing, index) :]
                number = numbers[standing[-1]] + 1 if standing else 0
            elif may_roll_back:
                undone = np.inf
                while standing and number <= numbers[standing[-1]] < undone:
                    undone = numbers[standing.pop()]
            numbers.append(number)
            if not self._failed[index]:
                standing.append(index)
                may_roll_back = False
        kept = np.zeros(self._count, bool)
        kept[standing] = True
        return numbers, kept

    def _restored_steps(self, standing: list[int], index: int) -> int:
        """How many of the `standing` steps a restore just before step `index` brought back."""
        if not standing:
            return 0
        marked_ns = self._marks.intervals[:, 1]
        since_ns = marked_ns[standing[-1]]
        restores_ns = self._script.completed_spans("restore")[:, 0]
        restores_ns = restores_ns[(restores_ns >= since_ns) & (restores_ns < marked_ns[index])]
        has_background = len(self._script.spans(BACKGROUND_SAVE)) > 0
        saves = self._script.completed_spans(BACKGROUND_SAVE if has_background else "checkpoint")
        saves_ns = saves[saves[:, 1] <= restores_ns.max(initial=-1), 0]
        if not len(saves_ns):
            return len(standing)
        return int(np.searchsorted(marked_ns[standing], saves_ns.max(), "right"))

    def _find_starts(self, resumed: Flags) -> Times:
        """A resumed step starts at its mark, unless earlier programs still held the devices."""
        first_run_ns = np.full(self._count, np.inf)
        np.minimum.at(first_run_ns, self._step_of_run[self._is_own], self._own_runs[:, 0])
        marked_ns = self._marks.intervals[:, 0]
        busy_until_ns = np.maximum.accumulate(np.append(0, self._runs.intervals[:, 1]))
        earlier_end_ns = busy_until_ns[np.searchsorted(self._runs.dispatch_ns, marked_ns)]
        own_start_ns = np.maximum(marked_ns, np.minimum(earlier_end_ns, first_run_ns))
        if self._found_by == "pattern":
            own_start_ns = first_run_ns
        previous_end_ns = np.append(0, self._ends_ns[:-1])
        starts_ns = np.clip(own_start_ns, previous_end_ns, self._ends_ns)
        return np.where(resumed, starts_ns, previous_end_ns)

    def _outages(self) -> Times:
        """Of the slices that the steps ever used."""
        used = {index for kind in self._runs.kinds for index in kind.slices}
        outages = self._fleet.outages
        rows = rows_of(*(outages[index].rows() for index in outages if index in used or not used))
        return without(np.minimum(rows, self._ends_ns[-1]), rows_of())

    def _if_occasional(self, steps: Indices) -> Flags:
        """Flags `steps`, unless they are most of those after the first."""
        flags = np.zeros(self._count + 1, bool)
        flags[steps] = True
        is_regular = flags[1:-1].sum() >= REGULAR_SHARE * (self._count - 1)
        return np.zeros(self._count, bool) if is_regular else flags[:-1]

    def _after_occasional_copies(self) -> Flags:
        starts_ns = self._script.copies_out.rows()[:, 0]
        return self._if_occasional(np.searchsorted(self._marks.intervals[:, 1], starts_ns, "right"))

    def _after_occasional_programs(self) -> Flags:
        """Such as an evaluation's. The few small programs of logging are let through."""
        runs = self._runs
        run_ns = np.diff(runs.intervals)[:, 0]
        occasional_ns = np.zeros(self._count + 1)
        for name in np.unique(runs.name[~self._is_own]):
            chosen = ~self._is_own & (runs.name == name)
            if self._if_occasional(self._step_of_run[chosen]).any():
                np.add.at(occasional_ns, self._step_of_run[chosen], run_ns[chosen])
        own_ns = run_ns[self._is_own].sum() / self._count
        return np.asarray(occasional_ns[:-1] > _NOTABLE_SHARE * own_ns)

    def _slices_in_use(self, resumed: Flags) -> list[frozenset[int]]:
        stretch = (np.cumsum(resumed) - 1)[self._step_of_run[self._is_own]]
        kinds = self._runs.kinds
        used: list[frozenset[int]] = [frozenset()] * int(resumed.sum())
        for pair in np.unique(stretch * len(kinds) + self._runs.kind[self._is_own]).tolist():
            index, kind = divmod(pair, len(kinds))
            used[index] = used[index].union(kinds[kind].slices)
        return used

    def _delay_seconds(self, steps: Times) -> dict[str, float]:
        delays = {}
        for name, intervals in self._script.delays.items():
            hidden = self._working if name == "sleep" else rows_of()
            total_ns = overlap_ns(steps, without(intervals.rows(), hidden)).sum()
            if total_ns:
                delays[name] = float(total_ns) / len(steps) / 1e9
        return delays

    def _shares(self, measured: Flags, resumed: Flags) -> tuple[ProgramShare, ...]:
        """What comes before a resumed step's mark lies outside the step."""
        is_in_step = self._is_own | ~np.append(resumed, True)[self._step_of_run]
        chosen = is_in_step & np.append(measured, False)[self._step_of_run]
        kind = self._runs.kind[chosen]
        total_ns = np.bincount(kind, np.diff(self._runs.intervals[chosen])[:, 0])
        steps = int(measured.sum())
        return tuple(
            ProgramShare(
                self._runs.kinds[index], runs / steps, float(total_ns[index]) / steps / 1e9
            )
            for index, runs in Counter(kind.tolist()).items()
        )
