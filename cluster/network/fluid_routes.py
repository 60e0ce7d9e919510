"""The flow level's routes: for how long flows would hold each link, given the links' state."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byways.cluster.network.impairments import LinkState
from byways.cluster.network.transports import entropy_paths
from byways.cluster.network.workload import Setup, flow_keys
from byways.cluster.topology import Floats, Ints

# Fitted to the packet level: the share of a switch's uplinks that sprayed flows can fill, since
# their entropy values cover the links unevenly.
SPRAY_FILL = 0.86


@dataclass(frozen=True)
class Routes:
    """Flow `flows[i]` needs `links[i]` to itself for `busy_seconds[i]`, as its `hops[i]`th link."""

    flows: Ints
    links: Ints
    busy_seconds: Floats
    hops: Ints
    blocked: NDArray[np.bool_]  # by flow: nothing gets through


def route(
    setup: Setup, state: LinkState, sources: Ints, targets: Ints, size_bytes: Floats
) -> Routes:
    fabric, transport = setup.fabric, setup.transport
    wire_bytes = size_bytes + np.ceil(size_bytes / transport.payload_bytes) * transport.header_bytes
    adapts = transport.evs_per_flow > 1 and transport.ecn_skips
    links, shares, blocked = (_pooled if adapts else _hashed)(setup, state, sources, targets)
    flows, column = np.nonzero(shares)
    seconds = wire_bytes[flows] * 8 / (fabric.link_gbps * 1e9) * shares[flows, column]
    return Routes(flows, links[flows, column], seconds, column % 6, blocked)


def without_twin_planes(routes: Routes, links_per_plane: int) -> Routes:
    """A plane that is loaded just like another limits no flow further."""
    planes, links = np.divmod(routes.links, links_per_plane)
    kept, seen = np.zeros(len(links), bool), set()
    for plane in range(planes.max(initial=0) + 1):
        mine = np.flatnonzero(planes == plane)
        load = tuple(part[mine].tobytes() for part in (routes.flows, links, routes.busy_seconds))
        kept[mine] = load not in seen
        seen.add(load)
    seconds, hops = routes.busy_seconds[kept], routes.hops[kept]
    return Routes(routes.flows[kept], routes.links[kept], seconds, hops, routes.blocked)


def _pooled(
    setup: Setup, state: LinkState, sources: Ints, targets: Ints
) -> tuple[Ints, Floats, NDArray[np.bool_]]:
    """Spraying fills a switch's uplinks as one pool, named by the first. Planes share equally."""
    fabric, rate = setup.fabric, state.speed * (1 - state.loss) * ~state.withdrawn
    planes, spines = np.arange(fabric.planes), np.arange(fabric.spines)
    uplinks = fabric.leaf_uplink(planes[:, None, None], np.arange(fabric.leaves)[:, None], spines)
    pools, alive = rate.copy(), rate[uplinks] > 0
    pools[uplinks[..., 0]] = pools[uplinks[..., 0] ^ 1] = SPRAY_FILL * rate[uplinks].sum(axis=2)
    for pod in range(fabric.pods if fabric.cores else 0):
        first = fabric.spine_uplink(planes, np.array(pod), np.array(0), 0)
        used = alive[:, pod * fabric.leaves_per_pod :][:, : fabric.leaves_per_pod].any(axis=1)
        pools[first] = pools[first ^ 1] = SPRAY_FILL * fabric.cores * used.sum(axis=1)
    links = fabric.path_links(sources[:, None], targets[:, None], planes, np.array(0))
    capacity = np.where(links >= 0, pools[links], np.inf)
    usable: Any = (capacity > 0).all(axis=2)
    if not alive.all():  # two leaves may each have links, but to different spines
        joined = alive.astype(np.float32) @ alive.astype(np.float32).swapaxes(1, 2) > 0
        near, far = (hosts // fabric.hosts_per_leaf for hosts in (sources, targets))
        usable &= joined[:, near, far].T | (links[..., 1] < 0)
    share = usable / np.maximum(usable.sum(axis=1, keepdims=True), 1)
    shares = share[..., None] / np.maximum(capacity, 1e-12)
    return links.reshape(len(links), -1), shares.reshape(len(links), -1), ~usable.any(axis=1)


def entropy_links(setup: Setup, state: LinkState, sources: Ints, targets: Ints) -> Ints:
    """By flow, entropy value and hop: its own path, or the next that routing has not withdrawn."""
    fabric, transport = setup.fabric, setup.transport
    planes, paths = entropy_paths(fabric, transport, flow_keys(sources, targets), setup.seed)
    near, far, planes = np.broadcast_arrays(sources[:, None], targets[:, None], planes)
    links = fabric.path_links(near, far, planes, paths)
    for offset in range(1, fabric.paths_per_plane if state.withdrawn.any() else 0):
        if not (gone := (state.withdrawn[links] & (links >= 0))[..., 1:5].any(axis=2)).any():
            break
        others = (paths[gone] + offset) % fabric.paths_per_plane
        links[gone] = fabric.path_links(near[gone], far[gone], planes[gone], others)
    return links


def _hashed(
    setup: Setup, state: LinkState, sources: Ints, targets: Ints
) -> tuple[Ints, Floats, NDArray[np.bool_]]:
    """Each working entropy value carries an equal share."""
    fabric, transport = setup.fabric, setup.transport
    links = entropy_links(setup, state, sources, targets)
    used = links >= 0
    arrives = np.where(used, 1 - state.loss[links], 1).prod(axis=2)
    copies = 1 / np.maximum(arrives.sum(axis=1, keepdims=True), 1e-12) * (arrives > 0)
    if transport.is_roce:  # a loss wastes all that is sent in the round trip that reports it
        round_trip_seconds = transport.round_trip_seconds(fabric, used.sum(axis=2))
        packets_per_second = fabric.link_gbps * 1e9 / 8 / transport.packet_bytes
        copies *= 1 + (1 - arrives) * round_trip_seconds * packets_per_second
    shares = used * copies[..., None] / state.speed[links]
    shares[..., 1:5] /= SPRAY_FILL if transport.evs_per_flow > 1 else 1
    return links.reshape(len(links), -1), shares.reshape(len(links), -1), ~arrives.any(axis=1)
