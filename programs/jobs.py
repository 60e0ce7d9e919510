"""Computations, transfers and uploads as they run on the simulated fleet."""

import math
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import simpy

from byways.cluster.config import Config
from byways.cluster.network.links import Links, Traffic, merge_traffic
from byways.cluster.topology import Devices, Fleet
from byways.programs import graph
from byways.programs.events import Event, nanoseconds
from byways.programs.flows import Advance, Flows
from byways.programs.graph import Failure
from byways.programs.health import Health
from byways.programs.placement import move_pieces

_Steps = Generator[simpy.Event, Any, None]
_NO_PATH = Failure(
    "UNAVAILABLE",
    "a transfer between slices ran out of retries, since a simulated fault left it no working path",
)


class _Failed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass(frozen=True)
class Place:
    devices: Devices
    slices: tuple[int, ...]
    counts: tuple[int, ...]  # of the devices on each slice

    @classmethod
    def of(cls, fleet: Fleet, devices: Devices) -> "Place":
        counts = sorted(Counter(map(fleet.slice_of, devices)).items())
        return cls(devices, *(tuple(column) for column in zip(*counts, strict=True)))


@dataclass(eq=False)
class Job:
    """What makes some values. `done` fires once it has ended, well or with a `failure`."""

    place: Place
    epoch: int
    done: simpy.Event
    end_ns: int = 0
    failure: Failure | None = None


Input = tuple[Job, tuple[int, ...]]  # and the slices on which the needed shards lie


class Jobs:
    def __init__(
        self,
        env: simpy.Environment,
        config: Config,
        advance: Advance,
        held_bytes: Callable[[int], float],
    ) -> None:
        self._env, self._fleet = env, config.hardware
        self._links = Links(config.hardware, config.network)
        self._flows = Flows(env, advance)
        self.health = Health(env, config, held_bytes, self._flows.add_fault)
        self.events: list[Event] = []
        self.running: dict[simpy.Process, None] = {}

    def failure_of(self, inputs: Iterable[Input]) -> Failure | None:
        for job, slices in inputs:
            if failure := job.failure or self.health.loss(slices, job.epoch):
                return failure
        return None

    def compute(
        self,
        load: graph.Load,
        place: Place,
        launch_ns: int,
        inputs: list[Input],
        earlier: list[simpy.Process],
        on_start: Callable[[int], None] | None,
    ) -> tuple[Job, simpy.Process]:
        """A gang starts once it is launched, its inputs are ready and `earlier` gangs have ended."""
        price = load.price

        def steps(job: Job) -> _Steps:
            try:
                yield from self._await(job, launch_ns, inputs, earlier)
            except _Failed:
                if on_start is not None:
                    on_start(0)
                raise
            factor = self.health.ici_slowdown(place.slices)
            unhidden_seconds = price.ici_busy_seconds * factor - price.compute_seconds
            ici_ns = nanoseconds(max(price.ici_seconds * factor, unhidden_seconds * (factor > 1)))
            busy_ns, start_ns = nanoseconds(price.compute_seconds) + ici_ns, self._now_ns()
            if on_start is not None:
                on_start(busy_ns)
            event = Event("compute", load.name, start_ns, start_ns, place.slices, place.counts)
            try:
                hidden = (
                    [self._flows.start((price.hidden_traffic,))] if price.hidden_traffic else []
                )
                yield from self._run_for(job, busy_ns)
                dcn_start_ns = self._now_ns()
                yield from self._await(
                    job, dcn_start_ns + nanoseconds(price.dcn_stall_seconds), [], hidden
                )
                if price.exposed_traffic is not None:
                    yield from self._await(
                        job, 0, [], [self._flows.start((price.exposed_traffic,))]
                    )
            except _Failed:
                self.events.append(replace(event, kind="aborted", end_ns=self._now_ns()))
                raise
            flops = price.flops * len(place.devices)
            self.events.append(
                replace(
                    event,
                    end_ns=self._now_ns(),
                    flops=flops,
                    ici_ns=ici_ns,
                    dcn_ns=self._now_ns() - dcn_start_ns,
                )
            )

        return self._start(place, steps, earlier)

    def transfer(
        self, node: graph.Transfer, place: Place, launch_ns: int, inputs: list[Input]
    ) -> Job:
        traffic = merge_traffic(_traffic(self._fleet, move) for move in node.moves)
        medium = self._links.medium(*traffic)

        def steps(job: Job) -> _Steps:
            yield from self._await(job, launch_ns, inputs, [])
            yield from self._run_for(job, 1)  # which waits out a stall
            start_ns = self._now_ns()
            yield from self._await(job, 0, inputs, [self._flows.start(traffic)])
            duration_ns = self._now_ns() - start_ns
            self.events.append(
                Event(
                    "transfer",
                    f"{medium} {'reshard' if node.moves[0].reshard else 'copy'}",
                    start_ns,
                    self._now_ns(),
                    place.slices,
                    place.counts,
                    ici_ns=duration_ns * (medium == "ICI"),
                    dcn_ns=duration_ns * (medium == "DCN"),
                    size_bytes=round(sum(part.size_bytes.sum() for part in traffic)),
                )
            )

        return self._start(place, steps, [])[0]

    def upload(self, place: Place, event: Event) -> Job:
        def steps(job: Job) -> _Steps:
            yield from self._await(job, event.end_ns, [], [])
            self.events.append(event)

        return self._start(place, steps, [])[0]

    def _start(
        self, place: Place, steps: Callable[[Job], _Steps], earlier: list[simpy.Process]
    ) -> tuple[Job, simpy.Process]:
        job = Job(place, self.health.epoch, self._env.event())

        def run() -> _Steps:
            try:
                yield from steps(job)
            except _Failed as failed:
                job.failure = failed.failure
            job.end_ns = self._now_ns()
            job.done.succeed()
            for other in earlier:  # noqa: UP028  (a failed gang keeps its place in the order)
                yield other
            del self.running[process]

        self.running[process := self._env.process(run())] = None
        return job, process

    def _await(
        self, job: Job, time_ns: int, inputs: list[Input], events: Iterable[simpy.Event]
    ) -> _Steps:
        """Waits for all of these, unless the job's own slices or its inputs fail first."""
        alarm = [self._env.timeout(time_ns - self._now_ns())] if time_ns > self._env.now else []
        for event in (*alarm, *(source.done for source, _ in inputs), *events):
            while not event.processed:
                self._check(job, inputs)
                yield event | self.health.changed
            if event.value is Flows.FAILED:
                raise _Failed(_NO_PATH)
        self._check(job, inputs)

    def _run_for(self, job: Job, left_ns: float) -> _Steps:
        while left_ns >= 1:
            slowdown, start_ns = self.health.slowdown(job.place.devices), self._now_ns()
            if slowdown == math.inf:
                yield self.health.changed
            else:
                yield self._env.timeout(math.ceil(left_ns * slowdown)) | self.health.changed
                left_ns -= (self._now_ns() - start_ns) / slowdown
            self._check(job, [])

    def _check(self, job: Job, inputs: list[Input]) -> None:
        if failure := self.health.loss(job.place.slices, job.epoch) or self.failure_of(inputs):
            raise _Failed(failure)

    def _now_ns(self) -> int:
        return int(self._env.now)


def _traffic(fleet: Fleet, move: graph.Move) -> Traffic:
    pieces = move_pieces(fleet, move)
    return Traffic(
        np.array(move.source.devices)[pieces.sources],
        np.array(move.devices)[pieces.targets],
        pieces.elements * move.element_bytes,
        move.source.in_host_memory,
        move.to_host_memory,
    )
