"""What each of a client's nodes does to its simulated clock."""

import json
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from typing import Any

import simpy

from byways.cluster.config.schema import Config
from byways.cluster.network.links import BYTES_PER_SECOND_PER_GBPS
from byways.programs import graph
from byways.programs.graph import Answer, Failure
from byways.programs.timeline.events import Event, EventKind, nanoseconds
from byways.programs.timeline.jobs import Jobs
from byways.programs.timeline.modes import controller_mode
from byways.programs.timeline.polling import PollingGuard
from byways.programs.timeline.scheduler import Scheduler
from byways.programs.timeline.triggers import Triggers

_CLOCK_TICK_NS = 1000  # what reading a patched `time` clock costs; it leaves no event
_LAST_NS = 2**62  # results store times in 64 bits
_END_OF_TIME = Failure(
    "OUT_OF_RANGE", "that sleep would take the simulated clock past 146 years, which is its limit"
)

# Yields the events, and the later times, that the client waits for.
Steps = Generator[simpy.Event | int, None, Answer]


@dataclass(frozen=True)
class _OpenSpan:
    """A span that has begun and not ended."""

    begin: graph.Mark
    start_ns: int


@dataclass(frozen=True)
class _Staged:
    """What an asynchronous save has yet to write. `inputs` are those that the hosts write."""

    size_bytes: int = 0
    inputs: graph.Inputs = ()


class ClientTime:
    """One client's clock. Dispatching, waiting, reading and sleeping each move it."""

    def __init__(
        self,
        env: simpy.Environment,
        config: Config,
        jobs: Jobs,
        triggers: Triggers,
        record: Callable[[Event], None],
        tenant: int,
    ) -> None:
        self._env = env
        self._config = config
        self._jobs = jobs
        self._health = jobs.health
        self._triggers = triggers
        self._record = record
        self._tenant = tenant
        self._mode = controller_mode(env, config, jobs.health)
        self._scheduler = Scheduler(config, self._mode, jobs, triggers)
        self._polling = PollingGuard(jobs.health)
        self._dispatch_ns = nanoseconds(config.controller.dispatch_us * 1e-6)
        self._uplink_free_ns = 0
        self._last_read_value: int | None = None
        self._open_spans: dict[int, _OpenSpan] = {}  # by key
        self._threads_waited_ns: int | None = None  # since when, for the read that comes next
        self._staged = _Staged()
        self._writes: dict[int, _Staged] = {}  # by key
        self._storage_free_ns = 0

    def steps(self, node: graph.Node) -> Steps:
        if not isinstance(node, graph.Read | graph.Mark | graph.Inject):
            self._last_read_value = None
        if isinstance(node, graph.Compute | graph.Wait):
            self._threads_waited_ns = None
        match node:
            case graph.Compute() | graph.Transfer() | graph.Upload():
                yield from self._dispatch(node)
            case graph.Wait():
                return (yield from self._wait(node))
            case graph.WaitAny():
                return (yield from self._wait_any(node))
            case graph.Read():
                return (yield from self._read(node))
            case graph.Callbacks():
                yield from self._call_back(node)
            case graph.Sleep():
                return (yield from self._sleep(node))
            case graph.StartWrite():
                return self._start_write(node)
            case graph.EndWrite():
                written = self._writes.pop(node.key, _Staged())
                return self._answer(self._health.failure_of(written.inputs))
            case graph.Mark():
                self.mark(node)
            case graph.Inject():
                self._triggers.add(node.fault)
            case graph.Restart():
                return (yield from self._restart())
            case graph.Drain():
                yield from self._drain()
        return Answer(self._clock_ns)

    def mark(self, mark: graph.Mark) -> None:
        if mark.kind == "metric":
            self._note("metric", mark.name, self._clock_ns, value=mark.value)
        elif mark.kind in ("begin", "begin storage", "begin staging"):
            if mark.kind == "begin staging":
                self._staged = _Staged()
            self._open_spans[mark.key] = _OpenSpan(begin=mark, start_ns=self._clock_ns)
            self._triggers.on_span_begin(mark.name, json.loads(mark.labels or "{}").get("step"))
        elif span := self._open_spans.pop(mark.key, None):
            name = span.begin.name
            failed = mark.kind == "fail"
            self._note("span", name, span.start_ns, labels=span.begin.labels, failed=failed)
            if name == "step":
                self._polling.note_progress()
            self._triggers.on_span_end(name)

    def close_spans(self) -> None:
        for key, span in reversed(list(self._open_spans.items())):
            self.mark(graph.Mark(kind="fail", name=span.begin.name, key=key))

    @property
    def _clock_ns(self) -> int:
        return int(self._env.now)

    def _dispatch(self, node: graph.Compute | graph.Transfer | graph.Upload) -> Iterable[int]:
        sent_ns = self._clock_ns + self._dispatch_ns
        self._jobs.stamp(node.job, self._tenant)
        match node:
            case graph.Compute():
                self._polling.note_dispatch(node.job, node.inputs)
                self._scheduler.compute(node, sent_ns)
            case graph.Transfer():
                self._polling.note_dispatch(node.job, node.inputs)
                self._scheduler.transfer(node, sent_ns)
            case graph.Upload():
                self._polling.note_dispatch(node.job, ())
                self._upload(node, sent_ns)
        yield from self._until(sent_ns)
        if not isinstance(node, graph.Compute):
            self._triggers.on_transfer()

    def _upload(self, node: graph.Upload, sent_ns: int) -> None:
        """Uploads queue for the client's link, and then cross PCIe."""
        rate = self._storage_bytes_per_second if node.from_storage else self._link_bytes_per_second
        sending_ns = nanoseconds(node.sent_bytes / rate)
        pcie_ns = 0
        if not node.spec.in_host_memory:
            pcie_ns = nanoseconds(node.spec.shard_bytes / self._pcie_bytes_per_second)
        node.job.launch_ns = start_ns = max(self._uplink_free_ns, sent_ns)
        self._uplink_free_ns = start_ns + sending_ns
        self._jobs.upload(node, start_ns + max(sending_ns, pcie_ns) + self._mode.latency_ns)

    def _wait(self, node: graph.Wait) -> Steps:
        start_ns = self._clock_ns
        yield from _unfinished(node.inputs)
        yield from self._spend("wait", start_ns, _end_ns(node.inputs) + self._mode.latency_ns)
        if node.stored_bytes and not self._health.failure_of(node.inputs):
            self._triggers.on_transfer()
            yield from self._store(node)
        return self._answer(self._health.failure_of(node.inputs))

    def _store(self, node: graph.Wait) -> Iterable[int]:
        """The hosts write the arrays. While staging, they only copy them off their devices."""
        rate = self._storage_bytes_per_second
        if self._is_in_span("begin staging"):
            devices = max(len(job.place.devices) for job, _ in node.inputs)
            rate = self._pcie_bytes_per_second * devices
            self._stage(node.stored_bytes, node.inputs)
        end_ns = self._clock_ns + nanoseconds(node.stored_bytes / rate)
        yield from self._spend("store", self._clock_ns, end_ns, node.stored_bytes)

    def _stage(self, size_bytes: int, inputs: graph.Inputs) -> None:
        staged = self._staged
        self._staged = _Staged(
            size_bytes=staged.size_bytes + size_bytes, inputs=(*staged.inputs, *inputs)
        )

    def _start_write(self, node: graph.StartWrite) -> Answer:
        """Writes queue for storage."""
        self._writes[node.key] = staged = self._staged
        self._staged = _Staged()
        writing_ns = nanoseconds(staged.size_bytes / self._storage_bytes_per_second)
        self._storage_free_ns = max(self._storage_free_ns, self._clock_ns) + writing_ns
        self._triggers.on_transfer()
        return replace(self._answer(None), write_end_ns=self._storage_free_ns)

    def _wait_any(self, node: graph.WaitAny) -> Steps:
        """A group that has failed has finished too. The first wins a tie."""
        start_ns = self._clock_ns
        deadline_ns = _LAST_NS if node.deadline_ns is None else max(node.deadline_ns, start_ns)
        awaited = [list(_unfinished(group)) for group in node.groups]
        if all(awaited):
            endings: list[simpy.Event] = [self._env.all_of(events) for events in awaited]
            if node.deadline_ns is not None:
                endings.append(self._env.timeout(deadline_ns - start_ns))
            yield self._env.any_of(endings)
        answer_ns = self._mode.latency_ns if node.is_for_threads else max(self._mode.latency_ns, 1)
        finished = [
            (_end_ns(group) + answer_ns, index)
            for index, group in enumerate(node.groups)
            if not any(_unfinished(group))
        ]
        end_ns, choice = min(finished, default=(deadline_ns + 1, 0))
        yield from self._spend("wait", start_ns, min(end_ns, deadline_ns))
        self._threads_waited_ns = start_ns if node.is_for_threads else None
        return replace(self._answer(None), choice=choice if end_ns <= deadline_ns else None)

    def _read(self, node: graph.Read) -> Steps:
        """JAX reads an array one shard per request; only the first of them pays the round trip."""
        start_ns = self._clock_ns
        latency_ns = self._mode.latency_ns
        yield from _unfinished(node.inputs)
        first_byte_ns = max(_end_ns(node.inputs) + latency_ns, start_ns)
        if node.value != self._last_read_value:
            asked_ns = start_ns if self._threads_waited_ns is None else self._threads_waited_ns
            first_byte_ns = max(first_byte_ns, asked_ns + 2 * latency_ns) + self._mode.read_back_ns
        self._threads_waited_ns = None
        if self._is_in_span("begin staging"):
            self._stage(node.size_bytes, ())
        self._last_read_value = node.value
        rate = min(self._link_bytes_per_second, self._pcie_bytes_per_second)
        end_ns = first_byte_ns + nanoseconds(node.size_bytes / rate)
        yield from self._spend("read", start_ns, end_ns, node.size_bytes)
        failure = self._health.failure_of(node.inputs)
        self._triggers.on_transfer()
        return self._answer(failure)

    def _call_back(self, node: graph.Callbacks) -> Iterable[int]:
        """Each trip costs the client a dispatch, and crosses the network twice."""
        trips_ns = node.round_trips * (self._dispatch_ns + 2 * self._mode.latency_ns)
        rate = min(self._link_bytes_per_second, self._pcie_bytes_per_second)
        end_ns = self._clock_ns + trips_ns + nanoseconds(node.size_bytes / rate)
        yield from self._spend("callback", self._clock_ns, end_ns, node.size_bytes)

    def _sleep(self, node: graph.Sleep) -> Steps:
        start_ns = self._clock_ns
        end_ns = start_ns + node.duration_ns
        if end_ns > _LAST_NS and node.duration_ns > _CLOCK_TICK_NS:
            return Answer(start_ns, _END_OF_TIME)
        yield from self._until(end_ns)
        if node.duration_ns > _CLOCK_TICK_NS:
            self._note("sleep", node.name, start_ns)
        if node.name != "sleep":
            return self._answer(None)
        return self._answer(self._polling.note_sleep(node.duration_ns, end_ns))

    def _restart(self) -> Steps:
        self.close_spans()
        start_ns = self._clock_ns
        failure = yield from self._mode.restart()
        if failure is None:
            self._note("restart", "restart", start_ns)
        return Answer(self._clock_ns, failure)

    def _drain(self) -> Iterable[simpy.Event | int]:
        start_ns = self._clock_ns
        while self._jobs.running:
            yield next(iter(self._jobs.running))
        yield from self._spend("wait", start_ns, self._clock_ns)
        self.close_spans()

    def _answer(self, failure: Failure | None) -> Answer:
        return Answer(self._clock_ns, failure, restart_cause=self._mode.restart_cause(failure))

    @property
    def _storage_bytes_per_second(self) -> float:
        return self._config.network.storage_gbps * BYTES_PER_SECOND_PER_GBPS

    @property
    def _pcie_bytes_per_second(self) -> float:
        return self._config.hardware.chip.achieved_pcie_bytes_per_second

    @property
    def _link_bytes_per_second(self) -> float:
        """Of the client's link. In a checkpoint, its bytes go on to storage, or come from there."""
        rate = self._config.network.client_gbps * BYTES_PER_SECOND_PER_GBPS
        if self._is_in_span("begin storage"):
            return min(rate, self._storage_bytes_per_second)
        return rate

    def _is_in_span(self, kind: str) -> bool:
        return any(span.begin.kind == kind for span in self._open_spans.values())

    def _until(self, time_ns: int) -> Iterable[int]:
        return (time_ns,) if time_ns > self._env.now else ()

    def _spend(
        self, kind: EventKind, start_ns: int, end_ns: int, size_bytes: int = 0
    ) -> Iterable[int]:
        yield from self._until(end_ns)
        if self._clock_ns > start_ns:
            self._note(kind, kind, start_ns, size_bytes=size_bytes)

    def _note(self, kind: EventKind, name: str, start_ns: int, **details: Any) -> None:
        self._record(Event(kind, name, start_ns, self._clock_ns, tenant=self._tenant, **details))


def _unfinished(inputs: graph.Inputs) -> Iterable[simpy.Event]:
    return (job.done for job, _ in inputs if not job.done.processed)


def _end_ns(inputs: graph.Inputs) -> int:
    return max((job.end_ns for job, _ in inputs), default=0)
