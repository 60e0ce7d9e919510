"""The simulated timeline: when each node of the graph would start and finish on TPUs.

Nodes are added in the client's order, each at the client's simulated clock, and the simulation
never runs past that clock. So nothing here depends on wall time or on how nodes were batched.
"""

from collections import Counter
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np
import simpy

from byways.cluster.config import Config
from byways.cluster.network.links import Links, Traffic, merge_traffic
from byways.cluster.topology import Devices, Fleet
from byways.programs import graph
from byways.programs.events import Event, EventKind
from byways.programs.flows import Advance, Flows
from byways.programs.placement import move_pieces

Process = Generator[simpy.Event, object, int]  # its value is the time at which it ended

# What reading a patched `time` clock costs, so that no interval is zero. It leaves no event.
CLOCK_TICK_NS = 1000


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


@dataclass(frozen=True)
class _Gang:
    load: graph.Load
    slices: tuple[int, ...]
    devices: tuple[int, ...]
    schedule_ns: tuple[int, ...]


class Timeline:
    def __init__(self, config: Config, advance_network: Advance) -> None:
        self._config = config
        self._fleet = config.hardware
        self._links = Links(config.hardware, config.network)
        self._latency_ns = nanoseconds(self._links.dcn_latency_seconds)
        self._dispatch_ns = nanoseconds(config.controller.dispatch_us * 1e-6)
        self._env = simpy.Environment()
        self._flows = Flows(self._env, advance_network)
        self._gangs: dict[int, _Gang] = {}
        self._ready: dict[int, simpy.Event] = {}  # by value
        self._last_gang: dict[int, simpy.Event] = {}  # by device
        self._scheduler_free_ns = [0] * self._fleet.slices
        self._uplink_free_ns = 0
        self._last_read_value: int | None = None
        self._open_spans: dict[int, tuple[graph.Mark, int]] = {}
        self._events: list[Event] = []
        self.clock_ns = 0

    def add(self, node: graph.Node) -> None:
        """Stamps `node` with the client's clock, and moves the clock past it."""
        # Frees and unloads come whenever Python collects garbage, so they must change nothing.
        match node:
            case graph.Free():
                for value in node.values:
                    del self._ready[value]
            case graph.Load():
                self._gangs[node.program] = self._gang(node)
            case graph.Unload():
                del self._gangs[node.program]
            case graph.Mark():
                self._mark(node)
            case graph.Wait(timed=False):
                pass
            case graph.Read():
                self._read(node)
            case _:
                self._last_read_value = None
                self._add_timed(node)

    def take_events(self) -> tuple[Event, ...]:
        events, self._events = tuple(self._events), []
        return events

    def _add_timed(self, node: graph.Node) -> None:
        match node:
            case graph.Compute():
                self._dispatch(node.outputs, self._compute(node))
            case graph.Transfer():
                self._dispatch([move.result for move in node.moves], self._transfer(node))
            case graph.Upload():
                self._dispatch([node.result], self._env.process(self._upload(node)))
            case graph.Wait():
                self._client_event("wait", self._heard_ns(node.values))
            case graph.Sleep():
                self._client_event("sleep", self.clock_ns + node.duration_ns)
            case graph.Drain():
                self._env.run()
                self._client_event("wait", int(self._env.now))
                for key, (begin, _) in reversed(list(self._open_spans.items())):
                    self._mark(graph.Mark("end", begin.name, key))

    def _dispatch(self, results: Iterable[int], done: simpy.Event) -> None:
        self._ready.update(dict.fromkeys(results, done))
        self._move_clock(self.clock_ns + self._dispatch_ns)

    def _move_clock(self, time_ns: int) -> None:
        self.clock_ns = max(self.clock_ns, time_ns)
        if self.clock_ns > self._env.now:
            self._env.run(until=self.clock_ns)

    def _client_event(self, kind: EventKind, end_ns: int, size_bytes: int = 0) -> None:
        start_ns = self.clock_ns
        self._move_clock(end_ns)
        if self.clock_ns - start_ns > (CLOCK_TICK_NS if kind == "sleep" else 0):
            self._events.append(Event(kind, kind, start_ns, self.clock_ns, size_bytes=size_bytes))

    def _heard_ns(self, values: Iterable[int]) -> int:
        """Runs until `values` are ready, and returns when the client hears of it."""
        finished_ns = 0
        for value in values:
            self._env.run(until=self._ready[value])
            finished_ns = max(finished_ns, cast(int, self._ready[value].value))
        return finished_ns + self._latency_ns

    def _read(self, node: graph.Read) -> None:
        """JAX reads an array one shard per request; only the first of them pays the round trip."""
        values = list(graph.value_ids(node.shards))
        start_ns = self._heard_ns(values)
        if values[0] != self._last_read_value:
            start_ns = max(start_ns, self.clock_ns + 2 * self._latency_ns)
        self._last_read_value = values[0]
        size_bytes = node.shard_bytes * len(node.shards)
        rate = min(self._links.client_bytes_per_second, self._fleet.chip.pcie_bytes_per_second)
        end_ns = max(start_ns, self.clock_ns) + nanoseconds(size_bytes / rate)
        self._client_event("read", end_ns, size_bytes)

    def _mark(self, mark: graph.Mark) -> None:
        now_ns = self.clock_ns
        if mark.kind == "begin":
            self._open_spans[mark.key] = (mark, now_ns)
        elif mark.kind == "metric":
            self._events.append(Event("metric", mark.name, now_ns, now_ns, value=mark.value))
        elif mark.key in self._open_spans:
            begin, start_ns = self._open_spans.pop(mark.key)
            self._events.append(Event("span", begin.name, start_ns, now_ns, labels=begin.labels))

    def _gang(self, load: graph.Load) -> _Gang:
        controller, fleet = self._config.controller, self._fleet
        slices, devices = _spread(fleet, load.devices)
        hosts = Counter(host // fleet.shape.hosts for host in set(map(fleet.host_of, load.devices)))
        schedule_us = (
            controller.schedule_us + controller.schedule_us_per_host * hosts[s] for s in slices
        )
        return _Gang(load, slices, devices, tuple(nanoseconds(us * 1e-6) for us in schedule_us))

    def _compute(self, node: graph.Compute) -> simpy.Event:
        """A gang starts once it is scheduled, its inputs are ready and its devices are free."""
        gang, free_ns = self._gangs[node.program], self._scheduler_free_ns
        for index, schedule_ns in zip(gang.slices, gang.schedule_ns, strict=True):
            free_ns[index] = max(free_ns[index], self._sent_ns()) + schedule_ns
        launch_ns = max(free_ns[index] for index in gang.slices) + self._latency_ns
        before = [self._ready[value] for value in graph.value_ids(*node.inputs)]
        before += [self._last_gang[d] for d in gang.load.devices if d in self._last_gang]
        done = self._env.process(self._run_gang(gang, launch_ns, _pending(before)))
        self._last_gang.update(dict.fromkeys(gang.load.devices, done))
        return done

    def _run_gang(self, gang: _Gang, launch_ns: int, before: list[simpy.Event]) -> Process:
        price = gang.load.price
        yield from self._after(launch_ns, before)
        start_ns, ici_ns = self._now_ns(), nanoseconds(price.ici_seconds)
        dcn_start_ns = start_ns + nanoseconds(price.compute_seconds) + ici_ns
        hidden = [self._flows.start((price.hidden_traffic,))] if price.hidden_traffic else []
        yield from self._after(dcn_start_ns + nanoseconds(price.dcn_stall_seconds), hidden)
        if price.exposed_traffic is not None:
            yield self._flows.start((price.exposed_traffic,))
        end_ns = self._now_ns()
        self._events.append(
            Event(
                "compute",
                gang.load.name,
                start_ns,
                end_ns,
                gang.slices,
                gang.devices,
                ici_ns=ici_ns,
                dcn_ns=end_ns - dcn_start_ns,
                flops=price.flops * len(gang.load.devices),
            )
        )
        return end_ns

    def _transfer(self, node: graph.Transfer) -> simpy.Event:
        sources = graph.value_ids(*(move.source.operand for move in node.moves))
        before = _pending(self._ready[value] for value in sources)
        return self._env.process(
            self._run_transfer(node, self._sent_ns() + self._latency_ns, before)
        )

    def _run_transfer(
        self, node: graph.Transfer, launch_ns: int, before: list[simpy.Event]
    ) -> Process:
        traffic = merge_traffic(_traffic(self._fleet, move) for move in node.moves)
        yield from self._after(launch_ns, before)
        start_ns = self._now_ns()
        yield self._flows.start(traffic)
        end_ns = self._now_ns()
        medium = self._links.medium(*traffic)
        slices, devices = _spread(self._fleet, {d for move in node.moves for d in move.devices})
        self._events.append(
            Event(
                "transfer",
                f"{medium} {'reshard' if node.moves[0].reshard else 'copy'}",
                start_ns,
                end_ns,
                slices,
                devices,
                ici_ns=(end_ns - start_ns) * (medium == "ICI"),
                dcn_ns=(end_ns - start_ns) * (medium == "DCN"),
                size_bytes=round(sum(part.size_bytes.sum() for part in traffic)),
            )
        )
        return end_ns

    def _upload(self, node: graph.Upload) -> Process:
        """Uploads queue for the client's link, and then cross PCIe."""
        start_ns = max(self._uplink_free_ns, self._sent_ns())
        sending_ns = nanoseconds(node.sent_bytes / self._links.client_bytes_per_second)
        self._uplink_free_ns = start_ns + sending_ns
        pcie_ns = nanoseconds(node.shard_bytes / self._fleet.chip.pcie_bytes_per_second)
        end_ns = (
            start_ns + max(sending_ns, 0 if node.to_host_memory else pcie_ns) + self._latency_ns
        )
        return self._finish(
            Event(
                "upload",
                "upload",
                start_ns,
                end_ns,
                *_spread(self._fleet, node.devices),
                size_bytes=node.sent_bytes,
            )
        )

    def _finish(self, event: Event) -> Process:
        yield from self._after(event.end_ns, [])
        self._events.append(event)
        return event.end_ns

    def _after(
        self, time_ns: int, events: list[simpy.Event]
    ) -> Generator[simpy.Event, object, None]:
        for event in events:  # noqa: UP028  (SimPy sends values in, which a list cannot take)
            yield event
        if time_ns > self._env.now:
            yield self._env.timeout(time_ns - self._now_ns())

    def _sent_ns(self) -> int:
        """When the request that the client is now dispatching leaves it."""
        return self.clock_ns + self._dispatch_ns

    def _now_ns(self) -> int:
        return int(self._env.now)


def _pending(events: Iterable[simpy.Event]) -> list[simpy.Event]:
    return [event for event in dict.fromkeys(events) if not event.processed]


def _spread(fleet: Fleet, devices: Devices | set[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The slices that `devices` are on, and how many are on each."""
    counts = sorted(Counter(map(fleet.slice_of, devices)).items())
    return tuple(index for index, _ in counts), tuple(count for _, count in counts)


def _traffic(fleet: Fleet, move: graph.Move) -> Traffic:
    pieces = move_pieces(fleet, move)
    return Traffic(
        np.array(move.source.devices)[pieces.sources],
        np.array(move.devices)[pieces.targets],
        pieces.elements * move.element_bytes,
        move.source.in_host_memory,
        move.to_host_memory,
    )
