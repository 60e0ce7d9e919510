"""Lays a schedule out in time for drawing: loops unrolled, and stretched to a run's own length."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from byways.programs.cost.schedule import Operation, Schedule, Split, weighted_sum
from byways.programs.cost.scheduling import condensed

_MOST_UNROLLED_TRIPS = 1024


@dataclass(frozen=True, slots=True)
class Bar:
    """A stretch of one lane, timed from the program's start.

    A transfer has a bar on its own lane, and one on the core's for what the core loses to it.
    """

    operation: Operation
    start_ns: float
    end_ns: float
    runs: float = 1  # of the operation, that this one bar stands for
    is_wait: bool = False
    depth: int = 0  # the loops and branches around it

    @property
    def name(self) -> str:
        """As in `all_gather.7`, `all_gather.7 wait`, or `dot_general.8 x30` for 30 runs."""
        name = f"{self.operation.name} wait" if self.is_wait else self.operation.name
        return name if self.runs == 1 else f"{name} x{self.runs:g}"

    @property
    def is_on_core(self) -> bool:
        return self.is_wait or self.operation.lane == "core"


@dataclass(frozen=True)
class _Pace:
    """The nanoseconds that a run took for each second of its price, part by part."""

    compute: float = 1e9
    ici: float = 1e9
    dcn: float = 1e9

    def nanoseconds(self, split: Split) -> float:
        own_seconds = split.mxu_seconds + split.memory_seconds + split.host_seconds
        waits_ns = split.ici_seconds * self.ici + split.dcn_seconds * self.dcn
        return own_seconds * self.compute + waits_ns


def unroll(
    schedule: Schedule,
    limit: int,
    duration_ns: int | None = None,
    ici_ns: int = 0,
    dcn_ns: int = 0,
) -> list[Bar]:
    """At most `limit` bars, or a few for each category if that is more.

    The trips of a loop that there is no room for become one long trip, so the core's bars always
    fill the run. Give a run's `duration_ns` and its waits, since faults and other traffic make
    them differ from the price.
    """
    if bar_count(schedule.operations, unrolled=0) > limit:
        schedule = condensed(schedule, limit // 2)
    unrolled = _MOST_UNROLLED_TRIPS
    while unrolled and bar_count(schedule.operations, unrolled) > limit:
        unrolled //= 2
    price = weighted_sum((op.split, op.count) for op in schedule.operations)
    pace = _Pace() if duration_ns is None else _pace(price, duration_ns, ici_ns, dcn_ns)
    layout = _Layout(pace, unrolled, end_ns=pace.nanoseconds(price))
    layout.add(schedule.operations, start_seconds=0, runs=1, depth=0)
    return layout.bars


def bar_count(operations: Sequence[Operation], unrolled: int = _MOST_UNROLLED_TRIPS) -> int:
    """The most bars that `operations` make, with so many trips of each loop drawn one by one."""
    count = 0
    for op in operations:
        count += 2 if op.lane == "transfer" else 1
        if op.body:
            count += bar_count(op.body, unrolled) * min(math.ceil(op.trips), unrolled + 1)
    return count


def _pace(price: Split, duration_ns: int, ici_ns: int, dcn_ns: int) -> _Pace:
    """A wait that the price did not foresee has no bar of its own, and stretches all the rest."""
    ici = ici_ns / price.ici_seconds if price.ici_seconds else 0
    dcn = dcn_ns / price.dcn_seconds if price.dcn_seconds else 0
    waits_ns = _Pace(compute=0, ici=ici, dcn=dcn).nanoseconds(price)
    own_seconds = price.mxu_seconds + price.memory_seconds + price.host_seconds
    compute = max(duration_ns - waits_ns, 0) / own_seconds if own_seconds else 0
    return _Pace(compute=compute, ici=ici, dcn=dcn)


class _Layout:
    """Collects bars as it follows the core through a schedule."""

    def __init__(self, pace: _Pace, unrolled: int, end_ns: float) -> None:
        self._pace = pace
        self._unrolled = unrolled
        self._end_ns = end_ns
        self._now_ns = 0.0
        self.bars: list[Bar] = []

    def add(
        self, operations: Sequence[Operation], start_seconds: float, runs: float, depth: int
    ) -> None:
        """Draws `runs` runs of a block as one. Its first run starts at `start_seconds`."""
        for op in operations:
            merged = op.count if depth == 0 else 1  # more than 1 only in a condensed schedule
            start_ns = self._now_ns
            end_ns = start_ns + self._pace.nanoseconds(op.split) * runs * merged
            if op.lane == "transfer":
                lead_seconds = (start_seconds - op.start_seconds) * runs
                self._add_transfer(op, end_ns, lead_seconds, runs * merged, depth)
            else:
                self.bars.append(Bar(op, start_ns, end_ns, runs=runs * merged, depth=depth))
            if op.body:
                self._add_trips(op, runs, depth + 1)
            self._now_ns = end_ns
            start_seconds += op.exposed_seconds * merged

    def _add_trips(self, loop: Operation, runs: float, depth: int) -> None:
        single_trips = min(math.floor(loop.trips), self._unrolled) if runs == 1 else 0
        for _ in range(single_trips):
            self.add(loop.body, loop.start_seconds, 1, depth)
        if loop.trips > single_trips:
            self.add(loop.body, loop.start_seconds, (loop.trips - single_trips) * runs, depth)

    def _add_transfer(
        self, op: Operation, wait_end_ns: float, lead_seconds: float, runs: float, depth: int
    ) -> None:
        start_ns = max(self._now_ns - lead_seconds * self._pace.compute, 0)
        end_ns = max(start_ns + op.seconds * runs * self._pace.compute, wait_end_ns)
        self.bars.append(Bar(op, start_ns, min(end_ns, self._end_ns), runs=runs, depth=depth))
        if wait_end_ns > self._now_ns:
            wait = Bar(op, self._now_ns, wait_end_ns, runs=runs, is_wait=True, depth=depth)
            self.bars.append(wait)
