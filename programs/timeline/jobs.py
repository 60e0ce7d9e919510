"""Computations, transfers and uploads as they run on the simulated fleet."""

import math
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import simpy

from byways.cluster.config.schema import Config
from byways.cluster.network.links import Links, Traffic, merge_traffic
from byways.cluster.topology import Devices, Fleet
from byways.programs import graph
from byways.programs.dtypes import bits
from byways.programs.graph import Failure, Job
from byways.programs.timeline.arbiters import Arbiter, Claim
from byways.programs.timeline.events import Event, EventKind, nanoseconds
from byways.programs.timeline.flows import NO_PATH, Flows
from byways.programs.timeline.health import Health

_Steps = Generator[simpy.Event, Any, None]
OnStart = Callable[[int], None]  # is given the gang's length in nanoseconds


class _JobFailed(Exception):
    """Unwinds a job whose slice or input has failed."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass(frozen=True)
class PendingWork:
    """The programs that are dispatched to some devices and have not ended."""

    devices: Devices
    programs: int
    running: str | None


class Jobs:
    """Runs each job as a process of the simulation, which a fault can slow, stall or end."""

    def __init__(
        self,
        env: simpy.Environment,
        config: Config,
        flows: Flows,
        health: Health,
        record: Callable[[Event], None],
    ) -> None:
        self._env = env
        self._fleet = config.hardware
        self._links = Links(config.hardware, config.network)
        self._flows = flows
        self._record = record
        self._unfinished_gangs: dict[Job, None] = {}
        self._plan_transfer = lru_cache(64)(self._traffic_and_medium)  # a loop repeats them
        self.health = health
        self.running: dict[simpy.Process, Job] = {}
        self.arbiter: Arbiter | None = None
        self.device_ns_by_tenant: Counter[int] = Counter()
        health.changed.callbacks.append(self._wake_all)

    def stamp(self, job: Job, tenant: int) -> None:
        """The client is dispatching `job` now."""
        job.tenant = tenant
        job.dispatch_ns = self._now_ns
        job.epoch = self.health.epoch
        job.done = self._env.event()

    def pending_work(self) -> list[PendingWork]:
        gangs = self._unfinished_gangs
        started = {job.place.devices: job.name for job in gangs if job.start_ns is not None}
        counts = Counter(job.place.devices for job in gangs)
        return [
            PendingWork(devices=devices, programs=count, running=started.get(devices))
            for devices, count in counts.items()
        ]

    def compute(
        self, node: graph.Compute, earlier: Sequence[simpy.Process], on_start: OnStart | None
    ) -> simpy.Process:
        """A gang starts once it is launched, its inputs are ready and `earlier` gangs end."""
        node.job.is_program = True
        node.job.producers = _producers(node.inputs)
        if node.is_gang:
            self._unfinished_gangs[node.job] = None
        return self._start(node.job, self._compute(node, earlier, on_start), earlier)

    def transfer(self, node: graph.Transfer) -> None:
        node.job.producers = _producers(node.inputs)
        self._start(node.job, self._transfer(node))

    def upload(self, node: graph.Upload, end_ns: int) -> None:
        self._start(node.job, self._upload(node, end_ns))

    def _compute(
        self, node: graph.Compute, earlier: Sequence[simpy.Process], on_start: OnStart | None
    ) -> _Steps:
        job = node.job
        arbiter = self.arbiter if node.is_gang else None
        claim = None
        try:
            yield from self._await(job, time_ns=job.launch_ns, inputs=node.inputs, events=earlier)
            if arbiter is not None:
                claim = Claim(job, communicates=node.price.communicates, settled=self._env.event())
                arbiter.request(claim)
                yield from self._await(job, inputs=node.inputs, events=[claim.settled])
            yield from self._run_gang(job, node.price, on_start)
        except _JobFailed:
            if job.start_ns is not None:
                self._note(job, "aborted", job.name, program=node.price.program_id)
            elif on_start is not None:
                on_start(0)
            raise
        finally:
            if arbiter is not None and claim is not None:
                arbiter.release(claim)

    def _run_gang(self, job: Job, price: graph.GangPrice, on_start: OnStart | None) -> _Steps:
        ici_ns = nanoseconds(
            _exposed_ici_seconds(price, self.health.ici_slowdown(job.place.slices))
        )
        busy_ns = nanoseconds(price.compute_seconds) + ici_ns
        job.start_ns = self._now_ns
        if on_start is not None:
            on_start(busy_ns)
        hidden = [self._flows.start(job, (price.hidden_traffic,))] if price.hidden_traffic else []
        yield from self._run_for(job, busy_ns)

        dcn_start_ns = self._now_ns
        stall_end_ns = dcn_start_ns + nanoseconds(price.dcn_stall_seconds)
        yield from self._await(job, time_ns=stall_end_ns, events=hidden)
        if price.exposed_traffic is not None:
            yield from self._await(job, events=[self._flows.start(job, (price.exposed_traffic,))])

        devices = len(job.place.devices)
        self.device_ns_by_tenant[job.tenant] += (self._now_ns - job.start_ns) * devices
        dcn_ns = self._now_ns - dcn_start_ns
        self._note(
            job,
            "compute",
            job.name,
            program=price.program_id,
            flops=price.flops * devices,
            model_flops=price.model_flops * devices,
            ici_ns=ici_ns,
            dcn_ns=dcn_ns,
        )

    def _transfer(self, node: graph.Transfer) -> _Steps:
        job = node.job
        traffic, medium = self._plan_transfer(node.moves)
        yield from self._await(job, time_ns=job.launch_ns, inputs=node.inputs)
        yield from self._run_for(job, 1)  # which waits out a stall
        job.start_ns = self._now_ns
        yield from self._await(job, inputs=node.inputs, events=[self._flows.start(job, traffic)])
        duration_ns = self._now_ns - job.start_ns
        self._note(
            job,
            "transfer",
            f"{medium} {'reshard' if node.moves[0].reshard else 'copy'}",
            ici_ns=duration_ns if medium == "ICI" else 0,
            dcn_ns=duration_ns if medium == "DCN" else 0,
            size_bytes=round(sum(part.size_bytes.sum() for part in traffic)),
        )

    def _upload(self, node: graph.Upload, end_ns: int) -> _Steps:
        node.job.start_ns = node.job.launch_ns
        yield from self._await(node.job, time_ns=end_ns)
        self._note(node.job, "upload", "upload", size_bytes=node.sent_bytes)

    def _traffic_and_medium(self, moves: tuple[graph.Move, ...]) -> tuple[tuple[Traffic, ...], str]:
        traffic = merge_traffic(_traffic(self._fleet, move) for move in moves)
        return traffic, self._links.medium(*traffic)

    def _start(
        self, job: Job, steps: _Steps, earlier: Sequence[simpy.Process] = ()
    ) -> simpy.Process:
        def run() -> _Steps:
            try:
                yield from steps
            except _JobFailed as failed:
                job.failure = failed.failure
                self._flows.cancel(job)
            job.end_ns = self._now_ns
            job.done.succeed()
            self._unfinished_gangs.pop(job, None)
            for other in earlier:  # a failed gang keeps its place in the order
                while not other.processed:
                    yield from _until_change(other)
            del self.running[process]

        process = self._env.process(run())
        self.running[process] = job
        return process

    def _await(
        self,
        job: Job,
        *,
        time_ns: int = 0,
        inputs: graph.Inputs = (),
        events: Iterable[simpy.Event] = (),
    ) -> _Steps:
        """Waits for all of these, unless the job's own slices or its inputs fail first."""
        alarm = [self._env.timeout(time_ns - self._now_ns)] if time_ns > self._env.now else []
        for event in (*alarm, *(source.done for source, _ in inputs), *events):
            while not event.processed:
                self._check(job, inputs)
                yield from _until_change(event)
            if event.value is NO_PATH:
                self.health.note_no_path()
            if isinstance(event.value, Failure):
                raise _JobFailed(event.value)
        self._check(job, inputs)

    def _run_for(self, job: Job, left_ns: float) -> _Steps:
        while left_ns >= 1:
            slowdown = self.health.slowdown(job.place.devices)
            start_ns = self._now_ns
            if slowdown == math.inf:
                yield from _until_change(self._env.event())
            else:
                yield from _until_change(self._env.timeout(math.ceil(left_ns * slowdown)))
                left_ns -= (self._now_ns - start_ns) / slowdown
            self._check(job, ())

    def _wake_all(self, _: simpy.Event) -> None:
        """Interrupting every job at a rare change is cheaper than each one's watching for it."""
        self.health.changed.callbacks.append(self._wake_all)
        for process in self.running:
            process.interrupt()

    def _check(self, job: Job, inputs: graph.Inputs) -> None:
        health = self.health
        if failure := health.loss(job.place.slices, job.epoch) or health.failure_of(inputs):
            raise _JobFailed(failure)

    def _note(self, job: Job, kind: EventKind, name: str, **details: Any) -> None:
        event = Event(
            kind=kind,
            name=name,
            start_ns=job.start_ns or 0,
            end_ns=self._now_ns,
            slices=job.place.slices,
            devices=job.place.device_counts,
            device_ids=job.place.devices,
            hbm_bytes=job.hbm_bytes,
            tenant=job.tenant,
            dispatch_ns=job.dispatch_ns,
            producers=job.producers,
            **details,
        )
        self._record(event)

    @property
    def _now_ns(self) -> int:
        return int(self._env.now)


def _producers(inputs: graph.Inputs) -> tuple[str, ...]:
    """The programs that made `inputs`, whether or not a transfer has moved them since."""
    names: set[str] = set()
    for job, _ in inputs:
        names.update((job.name,) if job.is_program else job.producers)
    return tuple(sorted(names))


def _until_change(event: simpy.Event) -> _Steps:
    """Waits for `event`, or for the fleet's health to change."""
    try:  # noqa: SIM105  (this is the timeline's hottest line)
        yield event
    except simpy.Interrupt:
        pass


def _exposed_ici_seconds(price: graph.GangPrice, slowdown: float) -> float:
    """On slowed links, collectives that compute used to hide may outlast it."""
    if slowdown == 1:
        return price.ici_seconds
    unhidden_seconds = price.ici_busy_seconds * slowdown - price.compute_seconds
    return max(price.ici_seconds * slowdown, unhidden_seconds)


def _traffic(fleet: Fleet, move: graph.Move) -> Traffic:
    pieces = move.pieces(fleet)
    return Traffic(
        sources=np.array(move.source.devices)[pieces.sources],
        destinations=np.array(move.target.devices)[pieces.targets],
        size_bytes=pieces.elements * (bits(move.target.dtype) / 8),
        from_host_memory=move.source.in_host_memory,
        to_host_memory=move.target.in_host_memory,
    )
