"""What a block saves by doing things at once: transfers beside compute, and reads ahead of use."""

import heapq
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from byways.programs.cost.fusion import Plan
from byways.programs.cost.ir import Tensor

CORE = "core"
# What a transfer crosses. Over DCN, the latency is told from the time that depends on bytes.
Medium = Literal["ici", "dcn", "dcn_latency", "host"]
Waits = dict[Medium, float]  # seconds for which the core is idle, by what it waits for

_PLAYED_TRIPS = 3  # each later trip of a loop costs what the last of these adds


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One kernel's turn on one resource. Only a collective has more than one."""

    resource: Hashable | None  # CORE, some links, or None for a stage that holds nothing
    seconds: float = 0
    medium: Medium | None = None  # set for a transfer
    prefetch_seconds: float = 0  # what it saves if its small reads are made ahead of time
    hbm_idle_seconds: float = 0


FREE_STAGE = Stage(resource=None)


def prefetch(stages: list[list[Stage]], trips: float, limit_seconds: float) -> float:
    """Shortens, in place, the kernels whose reads fit in earlier kernels' idle HBM time.

    `stages` has a list for each kernel. Returns the seconds saved in one trip.
    """

    def idle_after(stage: Stage, idle_seconds: float) -> float:
        # A read that moves earlier uses up idle time, and shortens this kernel's own as well.
        saved = min(idle_seconds, stage.prefetch_seconds)
        return min(max(idle_seconds + stage.hbm_idle_seconds - 2 * saved, 0), limit_seconds)

    idle_seconds = 0.0
    if trips > 1:  # in a loop, the previous trip leaves idle time too
        for own in stages:
            idle_seconds = idle_after(own[0], idle_seconds)
    total_seconds = 0.0
    for own in stages:
        stage = own[0]
        saved = min(idle_seconds, stage.prefetch_seconds)
        idle_seconds = idle_after(stage, idle_seconds)
        if saved:
            total_seconds += saved
            own[0] = replace(
                stage,
                seconds=stage.seconds - saved,
                prefetch_seconds=stage.prefetch_seconds - saved,
            )
    return total_seconds


@dataclass(frozen=True)
class Playing:
    """How all the trips of a block went. Kernels go by their positions in its plan."""

    waits: Waits
    blame: dict[Medium, dict[int, float]]  # in proportion to each kernel's part in `waits`
    first_trip_ends: dict[int, float]  # in seconds, in the order in which the kernels ended


def play(plan: Plan, stages: list[list[Stage]], trips: float, limit_seconds: float) -> Playing:
    """A loop's transfers overlap the neighbouring trips."""
    played = min(math.ceil(trips), _PLAYED_TRIPS)
    weights = {played: 1.0}
    if further_trips := trips - played:  # negative for a mean between two whole numbers
        weights = {played: 1 + further_trips, played - 1: -further_trips}
    waits: Waits = defaultdict(float)
    blame: dict[Medium, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    first_trip_ends: dict[int, float] = {}
    for played_trips, weight in weights.items():
        scheduler = _ListScheduler(_unroll(plan, stages, played_trips), limit_seconds)
        for medium, seconds in scheduler.run().items():
            waits[medium] += seconds * weight
        for (medium, kernel), seconds in scheduler.kernel_waits.items():
            blame[medium][kernel] += seconds * weight
        first_trip_ends = first_trip_ends or scheduler.first_trip_ends
    return Playing(waits=_net_waits(waits), blame=blame, first_trip_ends=first_trip_ends)


def exposures(
    stages: list[list[Stage]], playing: Playing, interference: Waits, trips: float
) -> list[Waits]:
    """Shares out what the core loses in a block among its kernels, for the mean trip."""
    exposed: list[Waits] = [defaultdict(float) for _ in stages]

    def share_out(medium: Medium, seconds: float, weights: dict[int, float]) -> None:
        positive = {kernel: weight for kernel, weight in weights.items() if weight > 0}
        total_weight = sum(positive.values())
        for kernel, weight in positive.items():
            exposed[kernel][medium] += seconds / trips * weight / total_weight

    for medium, seconds in playing.waits.items():
        share_out(medium, seconds, playing.blame[medium])
    for medium, seconds in interference.items():
        hidden_seconds = {
            kernel: stage.seconds - exposed[kernel][medium]
            for kernel, own in enumerate(stages)
            for stage in own
            if stage.medium == medium and stage.resource is not None
        }
        share_out(medium, seconds, hidden_seconds)
    return exposed


def _net_waits(waits: Waits) -> Waits:
    """What one medium seems to win is only a wait that the extra trip blamed on another."""
    net_seconds = max(sum(waits.values()), 0)
    lost_seconds = sum(max(seconds, 0) for seconds in waits.values())
    if not lost_seconds:
        return {}
    return {
        medium: max(seconds, 0) * net_seconds / lost_seconds for medium, seconds in waits.items()
    }


@dataclass(frozen=True, slots=True)
class _Node:
    """One stage in one trip, with the nodes that must end before it starts."""

    stage: Stage
    after: tuple[int, ...]  # positions in the list of nodes
    urgent: bool  # a transfer waits for it, so it goes before other compute
    kernel: int
    ends_first_run: bool  # of its kernel


def _unroll(plan: Plan, stages: list[list[Stage]], trips: int) -> list[_Node]:
    sent = _sent_tensors(plan, stages)
    nodes: list[_Node] = []
    producers: dict[Tensor, int] = {}
    for trip in range(trips):
        for position, (kernel, own) in enumerate(zip(plan.kernels, stages, strict=True)):
            after = tuple({producers[tensor] for tensor in kernel.inputs if tensor in producers})
            feeds_transfer = not sent.isdisjoint(kernel.root.outputs)
            for stage in own:
                urgent = feeds_transfer and stage.resource == CORE
                ends_first_run = trip == 0 and stage is own[-1]
                nodes.append(_Node(stage, after, urgent, position, ends_first_run))
                after = (len(nodes) - 1,)
            producers.update(dict.fromkeys(kernel.root.outputs, len(nodes) - 1))
        carried = zip(plan.block.arguments, plan.block.results, strict=False)
        producers = {
            argument: producers[result] for argument, result in carried if result in producers
        }
    return nodes


def _sent_tensors(plan: Plan, stages: list[list[Stage]]) -> set[Tensor]:
    """The values that a transfer reads, directly or through kernels that take no time."""
    sent: set[Tensor] = set()
    for kernel, own in zip(reversed(plan.kernels), reversed(stages), strict=True):
        if own[0].resource == CORE:
            continue
        if own[0].medium is not None or not sent.isdisjoint(kernel.root.outputs):
            sent.update(kernel.inputs)
    return sent


class _ListScheduler:
    """Plays nodes against each other, to find when the core is idle.

    Each resource runs one node at a time: of those that are ready, the urgent ones first, and
    otherwise in program order.
    """

    def __init__(self, nodes: Sequence[_Node], prefetch_limit_seconds: float) -> None:
        self._nodes = nodes
        self._prefetch_limit_seconds = prefetch_limit_seconds
        self._ready: dict[Hashable, list[tuple[bool, int]]] = defaultdict(list)  # a heap for each
        self._running: list[tuple[float, int]] = []  # a heap, by when they end
        self._busy: set[Hashable] = set()
        self._now_seconds = 0.0
        self._idle_seconds = 0.0  # of the core, that no prefetch has used yet
        self._last_waited_for: tuple[Medium, int] | None = None  # and whose transfer it was
        self._waits: Waits = defaultdict(float)
        self.kernel_waits: dict[tuple[Medium, int], float] = defaultdict(float)
        self.first_trip_ends: dict[int, float] = {}

    def run(self) -> Waits:
        """Returns the core's waits, less what prefetching during them wins back."""
        users: list[list[int]] = [[] for _ in self._nodes]
        for index, node in enumerate(self._nodes):
            for earlier in node.after:
                users[earlier].append(index)
            if not node.after:
                self._release(index)
        unfinished_inputs = [len(node.after) for node in self._nodes]
        while True:
            # All that ends at this instant ends first, so that what it releases can compete.
            if not self._running or self._running[0][0] > self._now_seconds:
                self._start_ready()
            if not self._running:
                return self._waits
            for user in users[self._finish_next()]:
                unfinished_inputs[user] -= 1
                if unfinished_inputs[user] == 0:
                    self._release(user)

    def _release(self, index: int) -> None:
        node = self._nodes[index]
        if node.stage.resource is None:
            heapq.heappush(self._running, (self._now_seconds + node.stage.seconds, index))
        else:
            heapq.heappush(self._ready[node.stage.resource], (not node.urgent, index))

    def _start_ready(self) -> None:
        for resource, ready in self._ready.items():
            if not ready or resource in self._busy:
                continue
            self._busy.add(resource)
            _, index = heapq.heappop(ready)
            stage = self._nodes[index].stage
            saved = min(self._idle_seconds, stage.prefetch_seconds)
            if self._last_waited_for is not None:
                self._idle_seconds -= saved
                self._add_wait(self._last_waited_for, -saved)
            heapq.heappush(self._running, (self._now_seconds + stage.seconds - saved, index))

    def _finish_next(self) -> int:
        end_seconds, index = heapq.heappop(self._running)
        node = self._nodes[index]
        stage = node.stage
        if node.ends_first_run:
            self.first_trip_ends[node.kernel] = end_seconds
        if stage.medium is not None and CORE not in self._busy and end_seconds > self._now_seconds:
            is_behind_bytes = stage.medium == "dcn_latency" and "dcn" in self._busy
            self._last_waited_for = ("dcn" if is_behind_bytes else stage.medium, node.kernel)
            self._add_wait(self._last_waited_for, end_seconds - self._now_seconds)
            idle_seconds = self._idle_seconds + end_seconds - self._now_seconds
            self._idle_seconds = min(idle_seconds, self._prefetch_limit_seconds)
        self._now_seconds = end_seconds
        self._busy.discard(stage.resource)
        return index

    def _add_wait(self, waited_for: tuple[Medium, int], seconds: float) -> None:
        medium, _ = waited_for
        self._waits[medium] += seconds
        self.kernel_waits[waited_for] += seconds
