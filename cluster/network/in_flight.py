"""A job's flows in flight, as the flow level's engine sees them.

A flow's first piece is all that it sends over ICI, PCIe and HBM. It has another for each pair of
hosts that it joins through the fabric. It stalls if any piece has no path.
"""

import bisect
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from byways.cluster.faults import FABRIC_KINDS
from byways.cluster.network.fluid import Mask, Progress, Routing, advance
from byways.cluster.network.fluid_routes import Routes
from byways.cluster.network.fluid_spraying import Spraying, over_uneven_links
from byways.cluster.network.links import Links, Load, Traffic
from byways.cluster.network.replay import FlowEnd
from byways.cluster.topology import Floats, Ints


@dataclass(frozen=True)
class _Flow:
    """One flow's traffic, and its pieces. The first piece has no hosts, and no bytes here."""

    traffic: tuple[Traffic, ...]
    sources: Ints
    targets: Ints
    size_bytes: Floats
    loads: dict[int, Load] = field(default_factory=dict)  # by the number of changes so far


class InFlight:
    """Keeps the progress of a job's flows between the timeline's events.

    Without `with_fabric`, the fabric limits nothing, since the packet level times it.
    """

    def __init__(self, links: Links, *, with_fabric: bool) -> None:
        self._with_fabric = with_fabric
        setup = links.dcn.setup
        self._retry_seconds = np.array(setup.transport.retry_seconds(setup.fabric))
        self.clear()
        self.use(links)

    def clear(self) -> None:
        self._flows: dict[int, _Flow] = {}
        self._progress = Progress.unstarted(np.zeros(0), pieces=1)

    def use(self, links: Links) -> None:
        """From now on the flows cross these links, which have other faults."""
        self._links = links
        ici = (fault for fault in links.faults if fault.kind not in FABRIC_KINDS)
        edges = [edge for fault in ici for edge in (fault.at_seconds, fault.end_seconds)]
        self._change_seconds = sorted([*edges, *links.dcn.change_seconds, math.inf])
        for flow in self._flows.values():
            flow.loads.clear()

    def changes_by(self, seconds: float) -> int:
        """How many times the links have changed."""
        return bisect.bisect_right(self._change_seconds, seconds)

    def change(
        self, seconds: float, ended: Collection[int], started: Mapping[int, tuple[Traffic, ...]]
    ) -> None:
        """Runs until then, forgets the flows that have `ended`, and adds the others."""
        if self._flows.keys() - ended:
            for progress in self._steps(seconds):
                self._progress = progress
        kept = np.array([number not in ended for number in self._flows], bool)
        new = {number: self._new_flow(traffic) for number, traffic in started.items()}
        pieces = np.array([len(flow.sources) for flow in new.values()], np.int64)
        added = Progress.unstarted(np.full(len(new), seconds), pieces)
        self._progress = self._progress.changed(seconds, kept, added)
        self._flows = {n: flow for n, flow in self._flows.items() if n not in ended} | new

    def forecast(self) -> Iterator[tuple[float, dict[int, FlowEnd]]]:
        """Looks ahead, a step at a time. Yields each step's time, and the ends known by then."""
        numbers = list(self._flows)
        ends: dict[int, FlowEnd] = {}
        for progress in itertools.chain([self._progress], self._steps(math.inf)):
            for index in np.flatnonzero(np.isfinite(progress.end_seconds)).tolist():
                if numbers[index] not in ends:
                    ends[numbers[index]] = self._end(self._flows[numbers[index]], progress, index)
            yield progress.seconds, ends

    def _steps(self, limit_seconds: float) -> Iterator[Progress]:
        return advance(self._progress, self._routing, self._retry_seconds, limit_seconds)

    def _end(self, flow: _Flow, progress: Progress, index: int) -> FlowEnd:
        seconds = float(progress.end_seconds[index])
        if progress.failed[index]:
            return FlowEnd(time_ns=round(1e9 * seconds), failed=True)
        latency_seconds = self._load(flow, seconds).latency_seconds
        return FlowEnd(time_ns=round(1e9 * (seconds + latency_seconds)), failed=False)

    def _new_flow(self, traffic: tuple[Traffic, ...]) -> _Flow:
        links = self._links
        sources, targets, size_bytes = links.dcn.host_pairs(*links.dcn_pieces(*traffic))
        return _Flow(
            traffic=traffic,
            sources=np.append(-1, sources),
            targets=np.append(-1, targets),
            size_bytes=np.append(0, size_bytes),
        )

    def _load(self, flow: _Flow, seconds: float) -> Load:
        if (changes := self.changes_by(seconds)) not in flow.loads:
            flow.loads[changes] = self._links.load(
                *flow.traffic, seconds=seconds, with_fabric=self._with_fabric
            )
        return flow.loads[changes]

    def _routing(self, seconds: float) -> Routing:
        """Flows that meet on a full link get equal shares of the time of their own busiest."""
        loads = [self._load(flow, seconds) for flow in self._flows.values()]
        blocked = np.array([load.blocked for load in loads])
        spraying = self._spraying(seconds, blocked) if self._with_fabric else None
        if spraying:
            loads = [load.without_fabric() for load in loads]
        _, links = np.unique(np.concatenate([load.links for load in loads]), return_inverse=True)
        routes = Routes(
            flows=np.repeat(np.arange(len(loads)), [len(load.links) for load in loads]),
            links=links,
            busy_seconds=np.concatenate([load.busy_seconds for load in loads]),
            hops=np.zeros_like(links),
            blocked=blocked,
        )
        return Routing(
            routes=routes,
            weights=np.array([load.busy_seconds.max(initial=0) for load in loads]),
            until_seconds=self._change_seconds[self.changes_by(seconds)],
            spraying=spraying,
        )

    def _spraying(self, seconds: float, blocked: Mask) -> Spraying | None:
        dcn = self._links.dcn
        if not dcn.faults:
            return None
        flows = self._flows.values()
        size_bytes = np.concatenate([flow.size_bytes for flow in flows])
        return over_uneven_links(
            dcn.setup,
            dcn.state(seconds),
            sources=np.concatenate([flow.sources for flow in flows]),
            targets=np.concatenate([flow.targets for flow in flows]),
            size_bytes=size_bytes,
            chosen=(size_bytes > 0) & ~blocked[self._progress.owners],
        )
