"""The flow level: flows as fluids that share links max-min fairly."""

import math

import numpy as np
from numpy.typing import NDArray

from byways.cluster.network.fluid_routes import route, without_twin_planes
from byways.cluster.network.fluid_spraying import over_slow_links
from byways.cluster.network.impairments import change_times, link_state
from byways.cluster.network.workload import Results, Setup, Transfers
from byways.cluster.topology import Floats, Ints

_MANY_FLOWS = 256  # beyond this, rates and ends within `_ROUNDING` of each other count as one
_ROUNDING = 0.005

_Mask = NDArray[np.bool_]


def fair_speeds(
    flows: Ints,
    links: Ints,
    demands: Floats,
    count: int,
    hops: Ints | None = None,
    rounding: float = 1e-9,
) -> Floats:
    """Progressive filling. At speed 1, flow `flows[i]` takes the share `demands[i]` of `links[i]`.

    Given `hops`, links pause one another as under PFC: a flow that is held back also holds back
    those that share an earlier link with it.
    """
    speeds = np.zeros(count)
    level = 0.0  # the speed of the flows that are still growing
    spare = np.ones(int(links.max(initial=0)) + 1)
    while len(flows):
        demand = np.bincount(links, demands, len(spare))
        room = spare[links] / demand[links]
        rise = float(room.min())
        level += rise
        spare = np.maximum(spare - rise * demand, 0)
        full = room <= rise + level * rounding
        frozen = np.zeros(count, bool)
        frozen[flows[full]] = True
        if hops is not None:
            last_full_hop = np.zeros(count, np.int64)
            np.maximum.at(last_full_hop, flows[full], hops[full])
            paused = np.zeros(len(spare), bool)
            paused[links[hops < last_full_hop[flows]]] = True
            frozen[flows[paused[links]]] = True
        speeds[frozen] = level
        growing = ~frozen[flows]
        flows, links, demands = flows[growing], links[growing], demands[growing]
        hops = None if hops is None else hops[growing]
    return speeds


def simulate(setup: Setup, transfers: Transfers) -> Results:
    return _Simulation(setup, transfers).run()


class _Simulation:
    """Moves flows on from one change of their rates to the next. Arrays have an entry a flow."""

    def __init__(self, setup: Setup, transfers: Transfers) -> None:
        count = len(transfers)
        self._setup = setup
        self._transfers = transfers
        self._size_bytes = transfers.size_bytes.astype(float)
        self._rounding = _ROUNDING if count > _MANY_FLOWS else 1e-9
        self._change_seconds = change_times(setup.faults, setup.transport)
        self._retry_seconds = np.array(setup.transport.retry_seconds(setup.fabric))

        self._now_seconds = 0.0
        self._unsent_share = np.ones(count)
        self._wake_seconds = transfers.start_seconds.astype(float)  # its start, or its next retry
        self._stall_seconds = np.full(count, math.nan)  # when it lost its last path
        self._end_seconds = np.full(count, math.inf)
        self._failed = np.zeros(count, bool)
        self._route()

    def run(self) -> Results:
        samples = [(0.0, 0.0)]
        while (running := np.isinf(self._end_seconds)).any():
            if self._now_seconds >= self._reroute_seconds:
                self._route()
            if not self._advance(running):
                break
            samples.append((self._now_seconds, float(self._size_bytes @ (1 - self._unsent_share))))
        sample_seconds, delivered = np.array(samples).T
        packets = np.ceil(self._size_bytes / self._setup.transport.payload_bytes)
        return Results(
            end_seconds=self._end_seconds + np.where(self._failed, 0, self._latency_seconds()),
            failed=np.flatnonzero(self._failed),
            sample_seconds=sample_seconds,
            delivered_bytes=delivered,
            counts={"data_packets": int(packets.sum())},
        )

    def _route(self) -> None:
        setup = self._setup
        now = self._now_seconds
        sources, targets = self._transfers.sources, self._transfers.targets
        state = link_state(setup.fabric, setup.transport, setup.faults, now)
        routes = route(setup, state, sources, targets, self._size_bytes)
        self._routes = without_twin_planes(routes, setup.fabric.links_per_plane)
        self._spraying = over_slow_links(setup, state, sources, targets)
        self._routed_seconds = now
        later_changes = (time for time in self._change_seconds if time > now)
        self._reroute_seconds = next(later_changes, math.inf)

    def _advance(self, running: _Mask) -> bool:
        """Moves on to the next change of rates. False if there will be none."""
        now = self._now_seconds
        awake = running & (self._wake_seconds <= now)
        self._retry_or_fail(awake)
        moving = awake & ~self._routes.blocked
        spraying = self._spraying if moving.any() else None
        if spraying:
            rates = np.maximum(spraying.step(moving) / self._size_bytes, np.where(moving, 1e-30, 0))
        else:
            rates = self._fair_rates(moving)
        never = np.full(len(rates), math.inf)
        finishes = now + np.divide(self._unsent_share, rates, out=never, where=moving)
        if spraying:
            disturbed = max(self._routed_seconds, self._wake_seconds[moving].max())
            rates_end = now + spraying.step_seconds(now - disturbed)
        else:
            rates_end = finishes.min() * (1 + self._rounding)
        next_wake = self._wake_seconds[running & (self._wake_seconds > now)].min(initial=math.inf)
        until = min(rates_end, self._reroute_seconds, next_wake)
        if until == math.inf:
            return False
        done = finishes <= until
        self._end_seconds[done] = finishes[done]
        self._unsent_share = np.where(done, 0, self._unsent_share - rates * (until - now))
        self._now_seconds = until
        return True

    def _retry_or_fail(self, awake: _Mask) -> None:
        """A flow with no path sleeps until its next retry, and fails at its last."""
        now = self._now_seconds
        stalls = self._stall_seconds
        blocked = awake & self._routes.blocked
        stalls[awake & ~blocked] = math.nan
        stalls[blocked & np.isnan(stalls)] = now
        given_up = blocked & (now - stalls >= self._retry_seconds[-1] - 1e-9)
        self._failed[given_up] = True
        self._end_seconds[given_up] = now
        waiting = blocked & ~given_up
        next_retry = np.searchsorted(self._retry_seconds, now - stalls[waiting] + 1e-9)
        self._wake_seconds[waiting] = stalls[waiting] + self._retry_seconds[next_retry]

    def _fair_rates(self, moving: _Mask) -> Floats:
        """The share of each flow that is sent in a second, when all get equal bytes."""
        routes = self._routes
        kept = moving[routes.flows]
        flows = routes.flows[kept]
        bytes_per_second = fair_speeds(
            flows=flows,
            links=routes.links[kept],
            demands=routes.busy_seconds[kept] / self._size_bytes[flows],
            count=len(moving),
            hops=routes.hops[kept] if self._setup.transport.is_roce else None,
            rounding=self._rounding,
        )
        return np.asarray(bytes_per_second / self._size_bytes)

    def _latency_seconds(self) -> Floats:
        """A round trip, less the sending of one packet, which the rates have counted."""
        fabric = self._setup.fabric
        transport = self._setup.transport
        hops = fabric.link_hops(self._transfers.sources, self._transfers.targets)
        packet_bytes = np.minimum(self._size_bytes + transport.header_bytes, transport.packet_bytes)
        sending_seconds = packet_bytes * 8e-9 / fabric.link_gbps / fabric.planes
        latency: Floats = transport.round_trip_seconds(fabric, hops) - sending_seconds
        return latency
