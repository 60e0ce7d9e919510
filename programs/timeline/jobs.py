"""Computations, transfers and uploads as they run on the simulated fleet."""

import math
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import simpy

from byways.cluster.config.schema import Config
from byways.cluster.network.links import Links, Traffic, merge_traffic
from byways.cluster.topology import Devices, Fleet
from byways.programs import graph
from byways.programs.controller.placement import move_pieces
from byways.programs.graph import Failure
from byways.programs.timeline.arbiters import Arbiter, Claim
from byways.programs.timeline.events import Event, EventKind, nanoseconds
from byways.programs.timeline.flows import Advance, Flows
from byways.programs.timeline.health import Health

_Steps = Generator[simpy.Event, Any, None]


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

    name: str
    tenant: int
    place: Place
    launch_ns: int  # when its hosts have queued it
    hbm_bytes: int
    epoch: int
    done: simpy.Event
    is_gang: bool = False
    start_ns: int | None = None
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
        self.running: dict[simpy.Process, Job] = {}
        self.arbiter: Arbiter | None = None
        self._plan_transfer = lru_cache(64)(self._traffic_and_medium)  # a loop repeats them
        self.health.changed.callbacks.append(self._wake_all)

    def new_job(self, name: str, tenant: int, place: Place, launch_ns: int, hbm_bytes: int) -> Job:
        return Job(name, tenant, place, launch_ns, hbm_bytes, self.health.epoch, self._env.event())

    def pending_work(self) -> tuple[graph.PendingWork, ...]:
        gangs = [job for job in self.running.values() if job.is_gang and not job.done.triggered]
        started = {job.place.devices: job.name for job in gangs if job.start_ns is not None}
        counts = Counter(job.place.devices for job in gangs)
        return tuple(graph.PendingWork(d, n, started.get(d)) for d, n in counts.items())

    def failure_of(self, inputs: Iterable[Input]) -> Failure | None:
        for job, slices in inputs:
            if failure := job.failure or self.health.loss(slices, job.epoch):
                return failure
        return None

    def compute(
        self,
        job: Job,
        load: graph.Load,
        inputs: list[Input],
        earlier: list[simpy.Process],
        on_start: Callable[[int], None] | None,
    ) -> simpy.Process:
        """A gang starts once it is launched, its inputs are ready and `earlier` gangs end."""
        job.is_gang = not load.colocated
        arbiter = self.arbiter if job.is_gang else None

        def steps() -> _Steps:
            claim = None
            try:
                yield from self._await(job, job.launch_ns, inputs, earlier)
                if arbiter is not None:
                    talks = load.price.communicates
                    claim = Claim(job.name, job.tenant, load.devices, talks, self._env.event())
                    arbiter.request(claim)
                    yield from self._await(job, 0, inputs, [claim.settled])
                yield from self._run_gang(job, load.price, on_start)
            except _Failed:
                if job.start_ns is not None:
                    self._note(job, "aborted", job.name)
                elif on_start is not None:
                    on_start(0)
                self._release(claim)
                raise
            self._release(claim)

        return self._start(job, steps(), earlier)

    def transfer(self, job: Job, node: graph.Transfer, inputs: list[Input]) -> None:
        alike = (replace(m, source=replace(m.source, operand=0), result=0) for m in node.moves)
        traffic, medium = self._plan_transfer(tuple(alike))

        def steps() -> _Steps:
            yield from self._await(job, job.launch_ns, inputs, [])
            yield from self._run_for(job, 1)  # which waits out a stall
            job.start_ns = self._now_ns()
            yield from self._await(job, 0, inputs, [self._flows.start(traffic)])
            duration_ns = self._now_ns() - job.start_ns
            self._note(
                job,
                "transfer",
                f"{medium} {'reshard' if node.moves[0].reshard else 'copy'}",
                ici_ns=duration_ns * (medium == "ICI"),
                dcn_ns=duration_ns * (medium == "DCN"),
                size_bytes=round(sum(part.size_bytes.sum() for part in traffic)),
            )

        self._start(job, steps(), [])

    def upload(self, job: Job, end_ns: int, size_bytes: int) -> None:
        def steps() -> _Steps:
            job.start_ns = job.launch_ns
            yield from self._await(job, end_ns, [], [])
            self._note(job, "upload", "upload", size_bytes=size_bytes)

        self._start(job, steps(), [])

    def _traffic_and_medium(self, moves: tuple[graph.Move, ...]) -> tuple[tuple[Traffic, ...], str]:
        traffic = merge_traffic(_traffic(self._fleet, move) for move in moves)
        return traffic, self._links.medium(*traffic)

    def _run_gang(
        self, job: Job, price: graph.GangPrice, on_start: Callable[[int], None] | None
    ) -> _Steps:
        factor = self.health.ici_slowdown(job.place.slices)
        unhidden_seconds = price.ici_busy_seconds * factor - price.compute_seconds
        ici_ns = nanoseconds(max(price.ici_seconds * factor, unhidden_seconds * (factor > 1)))
        busy_ns, job.start_ns = nanoseconds(price.compute_seconds) + ici_ns, self._now_ns()
        if on_start is not None:
            on_start(busy_ns)
        hidden = [self._flows.start((price.hidden_traffic,))] if price.hidden_traffic else []
        yield from self._run_for(job, busy_ns)
        dcn_start_ns = self._now_ns()
        yield from self._await(job, dcn_start_ns + nanoseconds(price.dcn_stall_seconds), [], hidden)
        if price.exposed_traffic is not None:
            yield from self._await(job, 0, [], [self._flows.start((price.exposed_traffic,))])
        flops, dcn_ns = price.flops * len(job.place.devices), self._now_ns() - dcn_start_ns
        self._note(job, "compute", job.name, flops=flops, ici_ns=ici_ns, dcn_ns=dcn_ns)

    def _release(self, claim: Claim | None) -> None:
        if claim is not None and self.arbiter is not None:
            self.arbiter.release(claim)

    def _note(self, job: Job, kind: EventKind, name: str, **details: Any) -> None:
        where = job.start_ns or 0, self._now_ns(), job.place.slices, job.place.counts
        self.events.append(
            Event(kind, name, *where, hbm_bytes=job.hbm_bytes, tenant=job.tenant, **details)
        )

    def _start(self, job: Job, steps: _Steps, earlier: list[simpy.Process]) -> simpy.Process:
        def run() -> _Steps:
            try:
                yield from steps
            except _Failed as failed:
                job.failure = failed.failure
            job.end_ns = self._now_ns()
            job.done.succeed()
            for other in earlier:  # a failed gang keeps its place in the order
                while not other.processed:
                    yield from _until_change(other)
            del self.running[process]

        self.running[process := self._env.process(run())] = job
        return process

    def _await(
        self, job: Job, time_ns: int, inputs: list[Input], events: Iterable[simpy.Event]
    ) -> _Steps:
        """Waits for all of these, unless the job's own slices or its inputs fail first."""
        alarm = [self._env.timeout(time_ns - self._now_ns())] if time_ns > self._env.now else []
        for event in (*alarm, *(source.done for source, _ in inputs), *events):
            while not event.processed:
                self._check(job, inputs)
                yield from _until_change(event)
            if isinstance(event.value, Failure):
                raise _Failed(event.value)
        self._check(job, inputs)

    def _run_for(self, job: Job, left_ns: float) -> _Steps:
        while left_ns >= 1:
            slowdown, start_ns = self.health.slowdown(job.place.devices), self._now_ns()
            if slowdown == math.inf:
                yield from _until_change(self._env.event())
            else:
                yield from _until_change(self._env.timeout(math.ceil(left_ns * slowdown)))
                left_ns -= (self._now_ns() - start_ns) / slowdown
            self._check(job, [])

    def _wake_all(self, _: simpy.Event) -> None:
        """Interrupting every job at a rare change is cheaper than each one's watching for it."""
        self.health.changed.callbacks.append(self._wake_all)
        for process in self.running:
            process.interrupt()

    def _check(self, job: Job, inputs: list[Input]) -> None:
        if failure := self.health.loss(job.place.slices, job.epoch) or self.failure_of(inputs):
            raise _Failed(failure)

    def _now_ns(self) -> int:
        return int(self._env.now)


def _until_change(event: simpy.Event) -> _Steps:
    """Waits for `event`, or for the fleet's health to change."""
    try:  # noqa: SIM105  (this is the timeline's hottest line)
        yield event
    except simpy.Interrupt:
        pass


def _traffic(fleet: Fleet, move: graph.Move) -> Traffic:
    pieces = move_pieces(fleet, move)
    return Traffic(
        np.array(move.source.devices)[pieces.sources],
        np.array(move.devices)[pieces.targets],
        pieces.elements * move.element_bytes,
        move.source.in_host_memory,
        move.to_host_memory,
    )
