"""The flow level's routes: for how long flows would hold each link, given the links' state."""

from dataclasses import dataclass
from typing import Any, NamedTuple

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
    return Routes(
        flows=routes.flows[kept],
        links=routes.links[kept],
        busy_seconds=routes.busy_seconds[kept],
        hops=routes.hops[kept],
        blocked=routes.blocked,
    )


def _pooled(setup: Setup, state: LinkState, sources: Ints, targets: Ints) -> _Spread:
    """Spraying fills a switch's uplinks as one pool, named by the first. Planes share equally."""
    fabric = setup.fabric
    planes = np.arange(fabric.planes)
    pools, alive = _uplink_pools(fabric, state)
    links = fabric.path_links(sources[:, None], targets[:, None], planes, np.array(0))
    capacity = np.where(links >= 0, pools[links], np.inf)
    usable: Any = (capacity > 0).all(axis=2)
    if not alive.all():  # two leaves may each have links, but to different spines
        joined = alive.astype(np.float32) @ alive.astype(np.float32).swapaxes(1, 2) > 0
        near, far = (hosts // fabric.hosts_per_leaf for hosts in (sources, targets))
        usable &= joined[:, near, far].T | (links[..., 1] < 0)
    share = usable / np.maximum(usable.sum(axis=1, keepdims=True), 1)
    shares = share[..., None] / np.maximum(capacity, 1e-12)
    return _Spread(links, shares, blocked=~usable.any(axis=1))


def _uplink_pools(fabric: Fabric, state: LinkState) -> tuple[Floats, NDArray[np.bool_]]:
    """Each link's or pool's capacity in healthy links, and which leaves reach which spines."""
    rate = np.where(state.withdrawn, 0, state.speed * (1 - state.loss))
    planes = np.arange(fabric.planes)
    leaves = np.arange(fabric.leaves)
    uplinks = fabric.leaf_uplink(planes[:, None, None], leaves[:, None], np.arange(fabric.spines))
    alive = rate[uplinks] > 0  # by plane, leaf and spine
    pools = rate.copy()
    pools[uplinks[..., 0]] = pools[uplinks[..., 0] ^ 1] = SPRAY_FILL * rate[uplinks].sum(axis=2)
    if fabric.cores:
        for pod in range(fabric.pods):
            first = fabric.spine_uplink(planes, np.array(pod), spine=np.array(0), core=0)
            reached = alive[:, leaves // fabric.leaves_per_pod == pod].any(axis=1)
            pools[first] = pools[first ^ 1] = SPRAY_FILL * fabric.cores * reached.sum(axis=1)
    return pools, alive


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
