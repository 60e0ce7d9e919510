"""The simulated timeline, as the client sees it.

Nodes are added in the client's order, each at the client's simulated clock, and the simulation
never runs past that clock. So nothing here depends on wall time or on how nodes were batched.
"""

import json
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, partial

import simpy

from byways.cluster.config import Config
from byways.cluster.faults import parse_fault
from byways.cluster.network.links import BYTES_PER_SECOND_PER_GBPS, Links
from byways.programs import graph
from byways.programs.events import Event, EventKind, nanoseconds
from byways.programs.flows import Advance
from byways.programs.graph import Failure
from byways.programs.jobs import Input, Job, Jobs, Place
from byways.programs.triggers import Triggers

# What reading a patched `time` clock costs, so that no interval is zero. It leaves no event.
CLOCK_TICK_NS = 1000

_HOPELESS_SECONDS = 600  # of little but sleep, with a slice gone for good
_MEND = "give its fault a for=, or set recovery.spare_slices"


@dataclass(frozen=True)
class _Value:
    job: Job
    place: Place
    shard_bytes: float


class Timeline:
    def __init__(self, config: Config, advance_network: Advance) -> None:
        self._config, self._fleet = config, config.hardware
        self._links = Links(config.hardware, config.network)
        self._single = config.controller.mode == "single"
        self._latency_ns = nanoseconds(self._links.dcn_latency_seconds) * self._single
        self._dispatch_ns = nanoseconds(config.controller.dispatch_us * 1e-6)
        self._env = simpy.Environment()
        self._jobs = Jobs(self._env, config, advance_network, self._held_bytes)
        self._health, self._events = self._jobs.health, self._jobs.events
        self._triggers = Triggers(self._env, config, self._health.strike)
        self._place = lru_cache(1024)(partial(Place.of, self._fleet))
        self._programs: dict[int, tuple[graph.Load, Place, list[int]]] = {}
        self._values: dict[int, _Value] = {}
        self._last_gang: dict[int, simpy.Process] = {}  # by device
        self._scheduler_free_ns = [0] * self._fleet.slices
        self._uplink_free_ns = self._job_epoch = self._hopeless_ns = 0
        self._last_read_value: int | None = None
        self._open_spans: dict[int, tuple[graph.Mark, int]] = {}
        self.clock_ns = 0
        for text in config.faults:
            self._triggers.add(parse_fault(text))

    def add(self, node: graph.Node) -> Failure | None:
        """Stamps `node` with the client's clock and moves the clock past it. Returns why it failed."""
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
                self._mark(node)
            case graph.Inject():
                self._triggers.add(node.fault)
            case graph.Wait(timed=False) | graph.Read(timed=False):
                pass
            case graph.Read():
                return self._restart_order(self._read(node))
            case _:
                self._last_read_value = None
                return self._add_timed(node)
        return None

    def take_events(self) -> tuple[Event, ...]:
        events = (*self._health.events, *self._events)
        self._health.events.clear()
        self._events.clear()
        return events

    def _add_timed(self, node: graph.Node) -> Failure | None:
        match node:
            case graph.Compute():
                self._compute(node)
            case graph.Transfer():
                self._transfer(node)
            case graph.Upload():
                self._upload(node)
            case graph.Wait():
                return self._restart_order(self._wait(node))
            case graph.Sleep():
                self._client_event("sleep", self.clock_ns + node.duration_ns)
                return self._restart_order(self._hopeless(node.duration_ns))
            case graph.Restart():
                return self._restart()
            case graph.Drain():
                while self._jobs.running:
                    self._env.run(until=next(iter(self._jobs.running)))
                self._client_event("wait", int(self._env.now))
                self._close_spans()
        return None

    def _load(self, load: graph.Load) -> tuple[graph.Load, Place, list[int]]:
        """Adds what scheduling the program costs each of its slices."""
        controller, fleet, place = self._config.controller, self._fleet, self._place(load.devices)
        hosts = Counter(host // fleet.shape.hosts for host in set(map(fleet.host_of, load.devices)))
        each_us = (
            controller.schedule_us + controller.schedule_us_per_host * hosts[s]
            for s in place.slices
        )
        return load, place, [nanoseconds(us * 1e-6) * self._single for us in each_us]

    def _compute(self, node: graph.Compute) -> None:
        (load, place, schedule_ns), free_ns = self._programs[node.program], self._scheduler_free_ns
        for index, cost_ns in zip(place.slices, schedule_ns, strict=True):
            free_ns[index] = max(free_ns[index], self._sent_ns()) + cost_ns
        launch_ns = max(free_ns[index] for index in place.slices) + self._latency_ns
        devices = load.devices if self._single else (0,)  # many controllers run in lockstep
        earlier = dict.fromkeys(filter(None, map(self._last_gang.get, devices)))
        on_start = self._triggers.on_program(load.name, place.slices)
        inputs = self._inputs(node.inputs)
        job, process = self._jobs.compute(load, place, launch_ns, inputs, list(earlier), on_start)
        self._last_gang.update(dict.fromkeys(devices, process))
        for value, shard_bytes in zip(node.outputs, load.result_bytes, strict=True):
            self._values[value] = _Value(job, place, shard_bytes)
        self._move_clock(self._sent_ns())

    def _transfer(self, node: graph.Transfer) -> None:
        targets = dict.fromkeys(move.devices for move in node.moves)
        place = self._place(tuple(dict.fromkeys(d for devices in targets for d in devices)))
        inputs = self._inputs(move.source.operand for move in node.moves)
        job = self._jobs.transfer(node, place, self._sent_ns() + self._latency_ns, inputs)
        for move in node.moves:
            shard_bytes = math.prod(move.tiling.shard_shape) * move.element_bytes
            self._values[move.result] = _Value(job, self._place(move.devices), shard_bytes)
        self._move_clock(self._sent_ns())
        self._triggers.on_other_work()

    def _upload(self, node: graph.Upload) -> None:
        """Uploads queue for the client's link, and then cross PCIe."""
        start_ns, place = max(self._uplink_free_ns, self._sent_ns()), self._place(node.devices)
        sending_ns = nanoseconds(node.sent_bytes / self._client_bytes_per_second(node.from_storage))
        self._uplink_free_ns = start_ns + sending_ns
        pcie_ns = nanoseconds(node.shard_bytes / self._fleet.chip.pcie_bytes_per_second)
        end_ns = (
            start_ns + max(sending_ns, 0 if node.to_host_memory else pcie_ns) + self._latency_ns
        )
        event = Event(
            "upload",
            "upload",
            start_ns,
            end_ns,
            place.slices,
            place.counts,
            size_bytes=node.sent_bytes,
        )
        self._values[node.result] = _Value(self._jobs.upload(place, event), place, node.shard_bytes)
        self._move_clock(self._sent_ns())
        self._triggers.on_other_work()

    def _wait(self, node: graph.Wait) -> Failure | None:
        inputs = self._inputs(node.operands)
        self._client_event("wait", self._heard_ns(inputs))
        if node.stored_bytes and not self._jobs.failure_of(inputs):
            self._triggers.on_other_work()
            storing_ns = nanoseconds(
                node.stored_bytes / self._client_bytes_per_second(storage=True)
            )
            self._client_event("store", self.clock_ns + storing_ns, node.stored_bytes)
        return self._jobs.failure_of(inputs)

    def _read(self, node: graph.Read) -> Failure | None:
        """JAX reads an array one shard per request; only the first of them pays the round trip."""
        inputs = self._inputs([node.shards])
        start_ns = self._heard_ns(inputs)
        if node.shards[0][0] != self._last_read_value:
            start_ns = max(start_ns, self.clock_ns + 2 * self._latency_ns)
        self._last_read_value, size_bytes = node.shards[0][0], node.shard_bytes * len(node.shards)
        rate = min(self._client_bytes_per_second(), self._fleet.chip.pcie_bytes_per_second)
        self._client_event(
            "read", max(start_ns, self.clock_ns) + nanoseconds(size_bytes / rate), size_bytes
        )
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

    def _heard_ns(self, inputs: list[Input]) -> int:
        """Runs until `inputs` are ready, and returns when the client hears of it."""
        for job, _ in inputs:
            if not job.done.processed:
                self._env.run(until=job.done)
        return max((job.end_ns for job, _ in inputs), default=0) + self._latency_ns

    def _held_bytes(self, index: int) -> float:
        held = (value for value in self._values.values() if index in value.place.slices)
        return sum(v.shard_bytes * v.place.counts[v.place.slices.index(index)] for v in held)

    def _hopeless(self, slept_ns: int) -> Failure | None:
        """A script that polls for a slice that will never return would poll for ever."""
        back_ns = self._health.back_ns()
        self._hopeless_ns = self._hopeless_ns + slept_ns if math.inf in back_ns else 0
        if self._hopeless_ns < nanoseconds(_HOPELESS_SECONDS) or 10 * slept_ns > self._hopeless_ns:
            return None
        return Failure(
            "FAILED_PRECONDITION",
            f"the script keeps sleeping, but slice {back_ns.index(math.inf)} will never return; {_MEND}",
        )

    def _restart_order(self, failure: Failure | None) -> Failure | None:
        """With many controllers, any failure ends the whole script."""
        lost = (
            None
            if self._single
            else self._health.loss(range(self._fleet.slices), self._job_epoch) or failure
        )
        return Failure(graph.RESTART, lost.message) if lost else failure

    def _restart(self) -> Failure | None:
        """The job starts again once it has all its slices, and then has taken its time to start."""
        self._close_spans()
        start_ns = self.clock_ns
        while (
            self._health.loss(range(self._fleet.slices), self._job_epoch)
            or self.clock_ns == start_ns
        ):
            while (back_ns := max(self._health.back_ns())) > self.clock_ns:
                if back_ns == math.inf or self.clock_ns - start_ns > nanoseconds(30 * 86400):
                    return Failure(
                        "FAILED_PRECONDITION",
                        f"the job needs all its slices, and one does not return; {_MEND}",
                    )
                self._move_clock(int(back_ns) + 1)
            self._job_epoch = self._health.epoch
            self._move_clock(self.clock_ns + 1 + nanoseconds(self._config.recovery.restart_seconds))
            if self.clock_ns - start_ns > nanoseconds(30 * 86400):
                return Failure(
                    "FAILED_PRECONDITION",
                    "faults come faster than the job can restart; raise their mtbf",
                )
        self._events.append(Event("restart", "restart", start_ns, self.clock_ns))
        return None

    def _mark(self, mark: graph.Mark) -> None:
        now_ns = self.clock_ns
        if mark.kind in ("begin", "begin storage"):
            self._open_spans[mark.key] = (mark, now_ns)
            self._triggers.on_span(mark.name, json.loads(mark.labels or "{}").get("step"))
        elif mark.kind == "metric":
            self._events.append(Event("metric", mark.name, now_ns, now_ns, value=mark.value))
        elif mark.key in self._open_spans:
            begin, start_ns = self._open_spans.pop(mark.key)
            self._events.append(
                Event(
                    "span",
                    begin.name,
                    start_ns,
                    now_ns,
                    labels=begin.labels,
                    failed=mark.kind == "fail",
                )
            )
            self._hopeless_ns *= begin.name != "step"
            self._triggers.on_other_work(span_ended=True)

    def _close_spans(self) -> None:
        for key, (begin, _) in reversed(list(self._open_spans.items())):
            self._mark(graph.Mark("fail", begin.name, key))

    def _move_clock(self, time_ns: int) -> None:
        self.clock_ns = max(self.clock_ns, time_ns)
        if self.clock_ns > self._env.now:
            self._env.run(until=self.clock_ns)

    def _client_event(self, kind: EventKind, end_ns: int, size_bytes: int = 0) -> None:
        start_ns = self.clock_ns
        self._move_clock(end_ns)
        if self.clock_ns - start_ns > (CLOCK_TICK_NS if kind == "sleep" else 0):
            self._events.append(Event(kind, kind, start_ns, self.clock_ns, size_bytes=size_bytes))

    def _sent_ns(self) -> int:
        """When the request that the client is now dispatching leaves it."""
        return self.clock_ns + self._dispatch_ns
