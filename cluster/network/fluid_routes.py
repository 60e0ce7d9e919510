"""The flow level's routes: for how long flows would hold each link, given the links' state."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from byways.cluster.network.fabric import MAX_HOPS, Fabric
from byways.cluster.network.impairments import LinkState
from byways.cluster.network.transports import entropy_paths
from byways.cluster.network.workload import Setup, flow_keys
from byways.cluster.topology import Floats, Ints

# Fitted to the packet level: the share of a switch's uplinks that sprayed flows can fill, since
# their entropy values cover the links unevenly.
SPRAY_FILL = 0.86

_BETWEEN_SWITCHES = slice(1, MAX_HOPS - 1)  # of a path's hops


@dataclass(frozen=True)
class Routes:
    """The load that flows put on links.

    Flow `flows[i]` needs `links[i]` to itself for `busy_seconds[i]`, as its `hops[i]`th link.
    """

    flows: Ints
    links: Ints
    busy_seconds: Floats
    hops: Ints
    blocked: NDArray[np.bool_]  # by flow: nothing gets through

    def only(self, kept: NDArray[np.bool_]) -> "Routes":
        return Routes(
            flows=self.flows[kept],
            links=self.links[kept],
            busy_seconds=self.busy_seconds[kept],
            hops=self.hops[kept],
            blocked=self.blocked,
        )


class _Spread(NamedTuple):
    """How flows divide their bytes among paths. The arrays are by flow, path and hop."""

    links: Ints
    shares: Floats  # of the time that a healthy link would take to carry the whole flow
    blocked: NDArray[np.bool_]  # by flow alone


def route(
    setup: Setup, state: LinkState, sources: Ints, targets: Ints, size_bytes: Floats
) -> Routes:
    fabric = setup.fabric
    transport = setup.transport
    wire_bytes = size_bytes + np.ceil(size_bytes / transport.payload_bytes) * transport.header_bytes
    adapts = transport.evs_per_flow > 1 and transport.ecn_skips
    spread_over = _pooled if adapts else _hashed
    spread = spread_over(setup, state, sources, targets)
    links = spread.links.reshape(len(sources), -1)
    shares = spread.shares.reshape(len(sources), -1)
    flows, column = np.nonzero(shares)
    seconds = wire_bytes[flows] * 8 / (fabric.link_gbps * 1e9) * shares[flows, column]
    return Routes(
        flows=flows,
        links=links[flows, column],
        busy_seconds=seconds,
        hops=column % MAX_HOPS,
        blocked=spread.blocked,
    )


def without_twin_planes(routes: Routes, links_per_plane: int) -> Routes:
    """A plane that is loaded just like another limits no flow further."""
    planes, links = np.divmod(routes.links, links_per_plane)
    kept = np.zeros(len(links), bool)
    seen = set()
    for plane in range(planes.max(initial=0) + 1):
        mine = np.flatnonzero(planes == plane)
        load = tuple(part[mine].tobytes() for part in (routes.flows, links, routes.busy_seconds))
        kept[mine] = load not in seen
        seen.add(load)
    return routes.only(kept)


def _pooled(setup: Setup, state: LinkState, sources: Ints, targets: Ints) -> _Spread:
    """Spraying fills a switch's links to a group of like spines as one pool, named by the first.

    Planes share a flow equally. Within one, each group takes what both leaves' links to it allow.
    """
    fabric = setup.fabric
    pools, first_spines = _uplink_pools(fabric, state)
    planes = np.arange(fabric.planes)[:, None]
    links = fabric.path_links(sources[:, None, None], targets[:, None, None], planes, first_spines)
    capacity = np.where(links >= 0, pools[links], np.inf)  # by flow, plane, group and hop
    weights = np.minimum(capacity[..., 1], capacity[..., -2])
    weights[np.isinf(weights)] = 1  # within one leaf
    weights[(capacity == 0).any(axis=3)] = 0
    plane_weights = weights.sum(axis=2, keepdims=True)
    usable_planes = np.count_nonzero(plane_weights, axis=1, keepdims=True)
    np.divide(weights, plane_weights * usable_planes, out=weights, where=weights > 0)
    shares = np.divide(weights[..., None], capacity, out=capacity, where=capacity > 0)
    return _Spread(links, shares, blocked=usable_planes.ravel() == 0)


def _uplink_pools(fabric: Fabric, state: LinkState) -> tuple[Floats, Ints]:
    """Each link's or pool's capacity in healthy links, and the first spine of each group.

    Spines are alike if each leaf's links to them have one rate. With no faults, all are.
    """
    rate = np.where(state.withdrawn, 0, state.speed * (1 - state.loss))
    planes = np.arange(fabric.planes)[:, None, None]
    leaves = np.arange(fabric.leaves)[:, None]
    uplinks = fabric.leaf_uplink(planes, leaves, np.arange(fabric.spines))
    groups = defaultdict(list)
    for spine in range(fabric.spines):
        groups[rate[uplinks[..., spine]].tobytes()].append(spine)
    first_spines = np.array([group[0] for group in groups.values()])
    filled_links = SPRAY_FILL * np.array([len(group) for group in groups.values()])
    pools = rate.copy()
    named = uplinks[..., first_spines]
    pools[named] = pools[named ^ 1] = filled_links * rate[named]
    if fabric.cores:
        named = fabric.spine_uplink(planes, np.arange(fabric.pods)[:, None], first_spines, core=0)
        pools[named] = pools[named ^ 1] = filled_links * fabric.cores * rate[named]
    return pools, first_spines


def entropy_links(setup: Setup, state: LinkState, sources: Ints, targets: Ints) -> Ints:
    """By flow, entropy value and hop: its own path, or the next that routing has not withdrawn."""
    fabric = setup.fabric
    transport = setup.transport
    planes, paths = entropy_paths(fabric, transport, flow_keys(sources, targets), setup.seed)
    near, far, planes = np.broadcast_arrays(sources[:, None], targets[:, None], planes)
    links = fabric.path_links(near, far, planes, paths)
    for offset in range(1, fabric.paths_per_plane if state.withdrawn.any() else 0):
        gone = (state.withdrawn[links] & (links >= 0))[..., _BETWEEN_SWITCHES].any(axis=2)
        if not gone.any():
            break
        others = (paths[gone] + offset) % fabric.paths_per_plane
        links[gone] = fabric.path_links(near[gone], far[gone], planes[gone], others)
    return links


def _hashed(setup: Setup, state: LinkState, sources: Ints, targets: Ints) -> _Spread:
    """Each working entropy value carries an equal share."""
    fabric = setup.fabric
    transport = setup.transport
    links = entropy_links(setup, state, sources, targets)
    used = links >= 0
    arrives = np.where(used, 1 - state.loss[links], 1).prod(axis=2)
    copies = np.where(arrives > 0, 1 / np.maximum(arrives.sum(axis=1, keepdims=True), 1e-12), 0)
    if transport.is_roce:  # a loss wastes all that is sent in the round trip that reports it
        round_trip_seconds = transport.round_trip_seconds(fabric, used.sum(axis=2))
        packets_per_second = fabric.link_gbps * 1e9 / 8 / transport.packet_bytes
        copies *= 1 + (1 - arrives) * round_trip_seconds * packets_per_second
    shares = np.where(used, copies[..., None] / state.speed[links], 0)
    if transport.evs_per_flow > 1:
        shares[..., _BETWEEN_SWITCHES] /= SPRAY_FILL
    return _Spread(links, shares, blocked=~arrives.any(axis=1))
