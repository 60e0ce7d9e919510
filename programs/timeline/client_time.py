"""What each of a client's nodes does to its simulated clock, and which jobs it starts."""

import json
import math
from collections import Counter
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from functools import lru_cache

import simpy

from byways.cluster.config.schema import Config
from byways.cluster.network.links import BYTES_PER_SECOND_PER_GBPS, Links
from byways.programs import graph
from byways.programs.graph import Failure
from byways.programs.timeline.events import Event, EventKind, nanoseconds
from byways.programs.timeline.jobs import Input, Job, Jobs, Place
from byways.programs.timeline.triggers import Triggers

# What reading a patched `time` clock costs, so that no interval is zero. It leaves no event.
CLOCK_TICK_NS = 1000

_HOPELESS_NS = nanoseconds(600)  # of little but sleep, with a slice gone for good
_LONGEST_RESTART_NS = nanoseconds(30 * 86400)
_MEND = "give its fault a for=, or set recovery.spare_slices"

# Yields the events, and the later times, that the client waits for. Returns its answer.
Steps = Generator[simpy.Event | int, None, Failure | int | None]

_place = lru_cache(1024)(Place.of)


@dataclass(frozen=True)
class _Value:
    job: Job
    place: Place
    shard_bytes: float


class ClientTime:
    def __init__(
        self, env: simpy.Environment, config: Config, jobs: Jobs, triggers: Triggers, tenant: int
    ) -> None:
        self._env, self._config, self._fleet = env, config, config.hardware
        self._jobs, self._health, self._triggers, self._tenant = jobs, jobs.health, triggers, tenant
        self._links = Links(config.hardware, config.network)
        self._single = config.controller.mode == "single"
        self._latency_ns = nanoseconds(self._links.dcn_latency_seconds) * self._single
        self._dispatch_ns = nanoseconds(config.controller.dispatch_us * 1e-6)
        self._programs: dict[int, tuple[graph.Load, Place, list[int]]] = {}
        self._values: dict[int, _Value] = {}
        self._last_gang: dict[int, simpy.Process] = {}  # by device
        self._scheduler_free_ns = [0] * self._fleet.slices
        self._uplink_free_ns = self._job_epoch = self._hopeless_ns = 0
        self._last_read_value: int | None = None
        self._open_spans: dict[int, tuple[graph.Mark, int]] = {}

    def steps(self, node: graph.Node) -> Steps:
        # Frees and unloads come whenever Python collects garbage, so they must change nothing.
        match node:
            case graph.Free():
                for value in node.values:
                    del self._values[value]
            case graph.Load():
                self._programs[node.program] = self._load(node)
            case graph.Unload():
                del self._programs[node.program]
            case graph.Mark():
                self.mark(node)
            case graph.Inject():
                self._triggers.add(node.fault)
            case graph.Wait(timed=False) | graph.Read(timed=False):
                pass
            case graph.Read():
                return self._restart_order((yield from self._read(node)))
            case _:
                self._last_read_value = None
                return (yield from self._timed_steps(node))
        return None

    def held_bytes(self, index: int) -> float:
        held = (value for value in self._values.values() if index in value.place.slices)
        return sum(v.shard_bytes * v.place.counts[v.place.slices.index(index)] for v in held)

    def mark(self, mark: graph.Mark) -> None:
        if mark.kind in ("begin", "begin storage"):
            self._open_spans[mark.key] = (mark, self._clock_ns)
            self._triggers.on_span(mark.name, json.loads(mark.labels or "{}").get("step"))
        elif mark.kind == "metric":
            self._note("metric", mark.name, self._clock_ns, value=mark.value)
        elif mark.key in self._open_spans:
            begin, start_ns = self._open_spans.pop(mark.key)
            self._note(
                "span", begin.name, start_ns, labels=begin.labels, failed=mark.kind == "fail"
            )
            self._hopeless_ns *= begin.name != "step"
            self._triggers.on_other_work(span_ended=True)

    def close_spans(self) -> None:
        for key, (begin, _) in reversed(list(self._open_spans.items())):
            self.mark(graph.Mark("fail", begin.name, key))

    @property
    def _clock_ns(self) -> int:
        return int(self._env.now)

    @property
    def _sent_ns(self) -> int:
        """When the request that the client is now dispatching leaves it."""
        return self._clock_ns + self._dispatch_ns

    def _timed_steps(self, node: graph.Node) -> Steps:
        start_ns = self._clock_ns
        match node:
            case graph.Compute():
                self._compute(node)
                yield from self._until(self._sent_ns)
            case graph.Transfer() | graph.Upload():
                self._transfer(node) if isinstance(node, graph.Transfer) else self._upload(node)
                yield from self._until(self._sent_ns)
                self._triggers.on_other_work()
            case graph.Wait():
                return self._restart_order((yield from self._wait(node)))
            case graph.WaitAny():
                return (yield from self._wait_any(node))
            case graph.Sleep():
                yield from self._spend("sleep", start_ns, start_ns + node.duration_ns)
                return self._restart_order(self._hopeless(node.duration_ns))
            case graph.Restart():
                return (yield from self._restart())
            case graph.Drain():
                while self._jobs.running:
                    yield next(iter(self._jobs.running))
                yield from self._spend("wait", start_ns, self._clock_ns)
                self.close_spans()
        return None

    def _load(self, load: graph.Load) -> tuple[graph.Load, Place, list[int]]:
        """Adds what scheduling the program costs each of its slices."""
        controller, fleet = self._config.controller, self._fleet
        place = _place(fleet, load.devices)
        hosts = Counter(host // fleet.shape.hosts for host in set(map(fleet.host_of, load.devices)))
        each_us = (
            controller.schedule_us + controller.schedule_us_per_host * hosts[s]
            for s in place.slices
        )
        return load, place, [nanoseconds(us * 1e-6) * self._single for us in each_us]

    def _compute(self, node: graph.Compute) -> None:
        (load, place, schedule_ns), free_ns = self._programs[node.program], self._scheduler_free_ns
        inputs = self._inputs(node.inputs)
        known_ns = self._known_ns(inputs)
        for index, cost_ns in zip(place.slices, schedule_ns, strict=True):
            free_ns[index] = max(free_ns[index], known_ns) + cost_ns
        launch_ns = max(free_ns[index] for index in place.slices) + self._latency_ns
        job = self._jobs.new_job(load.name, self._tenant, place, launch_ns, node.hbm_bytes)
        devices = load.devices if self._single else (0,)  # many controllers run in lockstep
        if load.colocated or not self._config.controller.gang_scheduling:
            devices = ()
        earlier = dict.fromkeys(filter(None, map(self._last_gang.get, devices)))
        on_start = self._triggers.on_program(load.name, place.slices)
        process = self._jobs.compute(job, load, inputs, list(earlier), on_start)
        self._last_gang.update(dict.fromkeys(devices, process))
        for value, shard_bytes in zip(node.outputs, load.result_bytes, strict=True):
            self._values[value] = _Value(job, place, shard_bytes)

    def _known_ns(self, inputs: list[Input]) -> int:
        """When hosts can prepare a node. In sequential dispatch, its inputs' come first."""
        if self._config.controller.parallel_dispatch:
            return self._sent_ns
        return max([self._sent_ns, *(job.launch_ns for job, _ in inputs)])

    def _transfer(self, node: graph.Transfer) -> None:
        targets = dict.fromkeys(move.devices for move in node.moves)
        place = _place(self._fleet, tuple(dict.fromkeys(d for own in targets for d in own)))
        inputs = self._inputs(move.source.operand for move in node.moves)
        launch_ns = self._known_ns(inputs) + self._latency_ns
        job = self._jobs.new_job("a transfer", self._tenant, place, launch_ns, node.hbm_bytes)
        self._jobs.transfer(job, node, inputs)
        for move in node.moves:
            shard_bytes = math.prod(move.tiling.shard_shape) * move.element_bytes
            self._values[move.result] = _Value(job, _place(self._fleet, move.devices), shard_bytes)

    def _upload(self, node: graph.Upload) -> None:
        """Uploads queue for the client's link, and then cross PCIe."""
        start_ns, place = (
            max(self._uplink_free_ns, self._sent_ns),
            _place(self._fleet, node.devices),
        )
        sending_ns = nanoseconds(node.sent_bytes / self._client_bytes_per_second(node.from_storage))
        self._uplink_free_ns = start_ns + sending_ns
        pcie_ns = nanoseconds(node.shard_bytes / self._fleet.chip.pcie_bytes_per_second)
        duration_ns = max(sending_ns, 0 if node.to_host_memory else pcie_ns) + self._latency_ns
        job = self._jobs.new_job("an upload", self._tenant, place, start_ns, node.hbm_bytes)
        self._jobs.upload(job, start_ns + duration_ns, node.sent_bytes)
        self._values[node.result] = _Value(job, place, node.shard_bytes)

    def _wait(self, node: graph.Wait) -> Generator[simpy.Event | int, None, Failure | None]:
        inputs, start_ns = self._inputs(node.operands), self._clock_ns
        yield from _unfinished(inputs)
        yield from self._spend("wait", start_ns, _end_ns(inputs) + self._latency_ns)
        if node.stored_bytes and not self._jobs.failure_of(inputs):
            self._triggers.on_other_work()
            seconds = node.stored_bytes / self._client_bytes_per_second(storage=True)
            end_ns = self._clock_ns + nanoseconds(seconds)
            yield from self._spend("store", self._clock_ns, end_ns, node.stored_bytes)
        return self._jobs.failure_of(inputs)

    def _wait_any(self, node: graph.WaitAny) -> Steps:
        """A group that has failed has finished too. The first wins a tie."""
        groups, start_ns = list(map(self._inputs, node.groups)), self._clock_ns

        def finished() -> list[tuple[int, int]]:
            return [(_end_ns(g), i) for i, g in enumerate(groups) if not any(_unfinished(g))]

        if not finished():
            yield self._env.any_of([self._env.all_of(list(_unfinished(g))) for g in groups])
        yield from self._spend("wait", start_ns, min(finished())[0] + max(self._latency_ns, 1))
        return self._restart_order(None) or min(finished())[1]

    def _read(self, node: graph.Read) -> Generator[simpy.Event | int, None, Failure | None]:
        """JAX reads an array one shard per request; only the first of them pays the round trip."""
        inputs, start_ns = self._inputs([node.shards]), self._clock_ns
        yield from _unfinished(inputs)
        round_trip_ns = 2 * self._latency_ns * (node.shards[0][0] != self._last_read_value)
        first_byte_ns = max(_end_ns(inputs) + self._latency_ns, start_ns + round_trip_ns)
        self._last_read_value, size_bytes = node.shards[0][0], node.shard_bytes * len(node.shards)
        rate = min(self._client_bytes_per_second(), self._fleet.chip.pcie_bytes_per_second)
        end_ns = first_byte_ns + nanoseconds(size_bytes / rate)
        yield from self._spend("read", start_ns, end_ns, size_bytes)
        failure = self._jobs.failure_of(inputs)
        self._triggers.on_other_work()
        return failure

    def _client_bytes_per_second(self, storage: bool = False) -> float:
        """Hosts reach storage directly. In a checkpoint, the client's own bytes go on to it."""
        stored = self._config.network.storage_gbps * BYTES_PER_SECOND_PER_GBPS
        relaying = any(mark.kind == "begin storage" for mark, _ in self._open_spans.values())
        own = self._links.client_bytes_per_second
        return stored if storage else min(own, stored) if relaying else own

    def _inputs(self, operands: Iterable[graph.Operand]) -> list[Input]:
        found: dict[Input, None] = {}
        for operand in operands:
            if isinstance(operand, int):
                found[self._values[operand].job, self._values[operand].place.slices] = None
                continue
            for number, shard in operand:  # a shard lives and dies with its own slice alone
                value = self._values[number]
                found[value.job, (self._fleet.slice_of(value.place.devices[shard]),)] = None
        return list(found)

    def _hopeless(self, slept_ns: int) -> Failure | None:
        """A script that polls for a slice that will never return would poll for ever."""
        back_ns = self._health.back_ns()
        self._hopeless_ns = self._hopeless_ns + slept_ns if math.inf in back_ns else 0
        if self._hopeless_ns < _HOPELESS_NS or 10 * slept_ns > self._hopeless_ns:
            return None
        gone = f"slice {back_ns.index(math.inf)} will never return"
        return Failure("FAILED_PRECONDITION", f"the script keeps sleeping, but {gone}; {_MEND}")

    def _restart_order(self, failure: Failure | None) -> Failure | None:
        """With many controllers, any failure ends the whole script."""
        lost = None if self._single else self._job_loss() or failure
        return Failure(graph.RESTART, lost.message) if lost else failure

    def _job_loss(self) -> Failure | None:
        return self._health.loss(range(self._fleet.slices), self._job_epoch)

    def _restart(self) -> Steps:
        """The job starts again once it has all its slices, and then has taken its time to start."""
        self.close_spans()
        start_ns, starting_ns = self._clock_ns, nanoseconds(self._config.recovery.restart_seconds)
        while self._job_loss() or self._clock_ns == start_ns:
            if (back_ns := max(self._health.back_ns())) == math.inf:
                reason = f"the job needs all its slices, and one does not return; {_MEND}"
                return Failure("FAILED_PRECONDITION", reason)
            if self._clock_ns - start_ns > _LONGEST_RESTART_NS:
                reason = "faults come faster than the job can restart; raise their mtbf"
                return Failure("FAILED_PRECONDITION", reason)
            if back_ns >= self._clock_ns:
                yield int(back_ns) + 1
            if not any(self._health.back_ns()):
                self._job_epoch = self._health.epoch
                yield self._clock_ns + 1 + starting_ns
        self._note("restart", "restart", start_ns)
        return None

    def _until(self, time_ns: int) -> Iterable[int]:
        return (time_ns,) if time_ns > self._env.now else ()

    def _spend(
        self, kind: EventKind, start_ns: int, end_ns: int, size_bytes: int = 0
    ) -> Generator[int, None, None]:
        yield from self._until(end_ns)
        if self._clock_ns - start_ns > (CLOCK_TICK_NS if kind == "sleep" else 0):
            self._note(kind, kind, start_ns, size_bytes=size_bytes)

    def _note(self, kind: EventKind, name: str, start_ns: int, **details: object) -> None:
        event = Event(kind, name, start_ns, self._clock_ns, tenant=self._tenant, **details)  # type: ignore[arg-type]
        self._jobs.events.append(event)


def _unfinished(inputs: list[Input]) -> Iterable[simpy.Event]:
    return (job.done for job, _ in inputs if not job.done.processed)


def _end_ns(inputs: list[Input]) -> int:
    return max((job.end_ns for job, _ in inputs), default=0)
