"""Runs a scenario's transfers at the flow level. Each is a flow of one piece."""

import bisect
import math
from collections.abc import Iterator

import numpy as np

from byways.cluster.network.fluid import Progress, Routing, advance
from byways.cluster.network.fluid_routes import route, without_twin_planes
from byways.cluster.network.fluid_spraying import over_uneven_links
from byways.cluster.network.impairments import change_times, link_state
from byways.cluster.network.workload import Results, Setup, Transfers
from byways.cluster.topology import Floats

_MANY_FLOWS = 256  # beyond this, rates and ends within `_ROUNDING` of each other count as one
_ROUNDING = 0.005


def simulate(setup: Setup, transfers: Transfers) -> Results:
    samples = [(0.0, 0.0)]
    for progress in steps(setup, transfers):
        samples.append((progress.seconds, float(transfers.size_bytes @ (1 - progress.unsent))))
    sample_seconds, delivered = np.array(samples).T
    latency_seconds = np.where(progress.failed, 0, _latency_seconds(setup, transfers))
    packets = np.ceil(transfers.size_bytes / setup.transport.payload_bytes)
    return Results(
        end_seconds=progress.end_seconds + latency_seconds,
        failed=np.flatnonzero(progress.failed),
        sample_seconds=sample_seconds,
        delivered_bytes=delivered,
        counts={"data_packets": int(packets.sum())},
    )


def steps(setup: Setup, transfers: Transfers) -> Iterator[Progress]:
    changes = [*change_times(setup.faults, setup.transport), math.inf]

    def routing_at(seconds: float) -> Routing:
        return _routing(setup, transfers, seconds, changes[bisect.bisect_right(changes, seconds)])

    unstarted = Progress.unstarted(transfers.start_seconds.astype(float), pieces=1)
    return advance(unstarted, routing_at, np.array(setup.transport.retry_seconds(setup.fabric)))


def _routing(setup: Setup, transfers: Transfers, seconds: float, until_seconds: float) -> Routing:
    """Flows that meet on a full link get equal bytes."""
    size_bytes = transfers.size_bytes.astype(float)
    state = link_state(setup.fabric, setup.transport, setup.faults, seconds)
    routes = route(setup, state, transfers.sources, transfers.targets, size_bytes)
    spraying = over_uneven_links(
        setup, state, transfers.sources, transfers.targets, size_bytes, chosen=~routes.blocked
    )
    if spraying:
        routes = routes.only(np.zeros(len(routes.links), bool))
    return Routing(
        routes=without_twin_planes(routes, setup.fabric.links_per_plane),
        weights=size_bytes,
        until_seconds=until_seconds,
        pauses=setup.transport.is_roce,
        rounding=_ROUNDING if len(transfers) > _MANY_FLOWS else 0,
        spraying=spraying,
    )


def _latency_seconds(setup: Setup, transfers: Transfers) -> Floats:
    """A round trip, less the sending of one packet, which the rates have counted."""
    fabric = setup.fabric
    transport = setup.transport
    hops = fabric.link_hops(transfers.sources, transfers.targets)
    packet_bytes = np.minimum(transfers.size_bytes + transport.header_bytes, transport.packet_bytes)
    sending_seconds = packet_bytes * 8e-9 / fabric.link_gbps / fabric.planes
    latency: Floats = transport.round_trip_seconds(fabric, hops) - sending_seconds
    return latency
