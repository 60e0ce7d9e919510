"""The flow level: flows as fluids that share links max-min fairly."""

import math

import numpy as np

from byways.cluster.network.fluid_routes import Routes, route, without_twin_planes
from byways.cluster.network.fluid_spraying import over_slow_links
from byways.cluster.network.impairments import change_times, link_state
from byways.cluster.network.workload import Results, Setup, Transfers
from byways.cluster.topology import Floats, Ints

_MANY_FLOWS = 256  # beyond this, rates and ends within `_ROUNDING` of each other count as one
_ROUNDING = 0.005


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
    speeds, level = np.zeros(count), 0.0
    spare = np.ones(int(links.max(initial=0)) + 1)
    while len(flows):
        pull = np.bincount(links, demands, len(spare))
        room = spare[links] / pull[links]
        rise = float(room.min())
        level, spare = level + rise, np.maximum(spare - rise * pull, 0)
        full, frozen = room <= rise + level * rounding, np.zeros(count, bool)
        frozen[flows[full]] = True
        if hops is not None:
            limit, paused = np.zeros(count, np.int64), np.zeros(len(spare), bool)
            np.maximum.at(limit, flows[full], hops[full])
            paused[links[hops < limit[flows]]] = True
            frozen[flows[paused[links]]] = True
        speeds[frozen] = level
        growing = ~frozen[flows]
        flows, links, demands = flows[growing], links[growing], demands[growing]
        hops = None if hops is None else hops[growing]
    return speeds


def simulate(setup: Setup, transfers: Transfers) -> Results:
    fabric, transport, count = setup.fabric, setup.transport, len(transfers)
    changes, retries = (
        change_times(setup.faults, transport),
        np.array(transport.retry_seconds(fabric)),
    )
    size_bytes, rounding = (
        transfers.size_bytes.astype(float),
        _ROUNDING if count > _MANY_FLOWS else 1e-9,
    )
    left, ends, failed = np.ones(count), np.full(count, math.inf), np.zeros(count, bool)
    wakes, stalls = transfers.start_seconds.astype(float), np.full(count, math.nan)
    now, reroute, samples = 0.0, 0.0, [(0.0, 0.0)]
    while (running := np.isinf(ends)).any():
        if now >= reroute:
            state = link_state(fabric, transport, setup.faults, now)
            routes = route(setup, state, transfers.sources, transfers.targets, size_bytes)
            routes = without_twin_planes(routes, fabric.links_per_plane)
            spraying = over_slow_links(setup, state, transfers.sources, transfers.targets)
            routed, reroute = now, next((time for time in changes if time > now), math.inf)
        awake = running & (wakes <= now)
        stalls[awake & ~routes.blocked] = math.nan
        stalls[awake & routes.blocked & np.isnan(stalls)] = now
        given_up = awake & (now - stalls >= retries[-1] - 1e-9)
        failed[given_up], ends[given_up] = True, now
        waiting = awake & routes.blocked & ~given_up
        wakes[waiting] = (
            stalls[waiting] + retries[np.searchsorted(retries, now - stalls[waiting] + 1e-9)]
        )
        moving = awake & ~routes.blocked & ~given_up
        if stepping := spraying if moving.any() else None:
            rates = np.maximum(stepping.step(moving) / size_bytes, 1e-30 * moving)
        else:
            rates = _rates(routes, moving, size_bytes, transport.is_roce, rounding)
        finishes = now + np.divide(left, rates, out=np.full(count, math.inf), where=moving)
        until = min(
            now + stepping.step_seconds(now - max(routed, wakes[moving].max()))
            if stepping
            else finishes.min() * (1 + rounding),
            reroute,
            wakes[running & (wakes > now)].min(initial=math.inf),
        )
        if until == math.inf:
            break
        done = finishes <= until
        ends[done], left = finishes[done], np.where(done, 0, left - rates * (until - now))
        now = until
        samples.append((now, float(size_bytes @ (1 - left))))
    hops = fabric.link_hops(transfers.sources, transfers.targets)
    first_seconds = (
        np.minimum(size_bytes + transport.header_bytes, transport.packet_bytes)
        * 8e-9
        / fabric.link_gbps
    )
    ends += ~failed * (transport.round_trip_seconds(fabric, hops) - first_seconds / fabric.planes)
    packets = int(np.ceil(size_bytes / transport.payload_bytes).sum())
    times, delivered = np.array(samples).T
    return Results(ends, np.flatnonzero(failed), times, delivered, {"data_packets": packets})


def _rates(
    routes: Routes, moving: np.ndarray, size_bytes: Floats, pfc: bool, rounding: float
) -> Floats:
    """The share of each flow that is sent in a second, when all get equal bytes."""
    kept = moving[routes.flows]
    flows = routes.flows[kept]
    demands, hops = (
        routes.busy_seconds[kept] / size_bytes[flows],
        routes.hops[kept] if pfc else None,
    )
    return fair_speeds(flows, routes.links[kept], demands, len(moving), hops, rounding) / size_bytes
