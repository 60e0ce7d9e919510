"""Lays out the simulator's records for a fabric and its flows."""

from typing import Any

import numpy as np

from byways.cluster.errors import ConfigError
from byways.cluster.network.fabric import Fabric
from byways.cluster.network.packets import events, paths, srv6, state
from byways.cluster.network.packets.state import NONE, Sim
from byways.cluster.network.transports import (
    REFERENCE_BYTES,
    TARGET_RTTS,
    WINDOW_RTTS,
    entropy_paths,
)
from byways.cluster.network.workload import Setup, Transfers, flow_keys
from byways.cluster.topology import Ints

MAX_LINKS = 2**21
MAX_PACKETS = 2**30
MAX_FLOWS = 2**17
_WINDOW_PACKETS = 4096  # published: the most that an MRC receiver is suggested to track
_TICKS_PER_PACKET = 32


def build(setup: Setup, transfers: Transfers) -> Sim:
    """`transfers` must be sorted by source."""
    fabric = setup.fabric
    transport = setup.transport
    packets = -(-transfers.size_bytes // transport.payload_bytes)
    _check_size(fabric, flows=len(transfers), packets=int(packets.sum()))
    keys = flow_keys(transfers.sources, transfers.targets)
    planes, homes = entropy_paths(fabric, transport, keys, setup.seed)
    slots_per_flow = homes.shape[1]
    slots = np.zeros(homes.size, state.SLOT)
    _fill(slots, home=homes.ravel(), path=homes.ravel(), plane=planes.ravel())
    plane_states = np.zeros((len(transfers), fabric.planes), state.PLANE_STATE)
    plane_states["backups"] = paths.BACKUPS_PER_PLANE
    flows = _flows(setup, transfers, packets, slots_per_flow)
    ports, switches = _wiring(fabric)
    return Sim(
        world=_world(setup, flows=len(transfers), slots=slots_per_flow),
        packets=np.zeros(0, state.PACKET),
        wheel=np.full((events.WHEEL_TICKS, 2), NONE, np.int32),
        ports=ports,
        switches=switches,
        hosts=_hosts(setup, transfers),
        flows=flows,
        entries=np.zeros(int(flows["entries"].sum()), state.ENTRY),
        slots=slots,
        plane_states=plane_states,
        retry_times=1e9 * np.array(transport.retry_seconds(fabric)),
        memory=np.zeros(int(packets.sum()), np.uint8),
    )


def _flows(setup: Setup, transfers: Transfers, packets: Ints, slots_per_flow: int) -> Any:
    fabric = setup.fabric
    transport = setup.transport
    hops = fabric.link_hops(transfers.sources, transfers.targets)
    base_rtt = 1e9 * transport.round_trip_seconds(fabric, hops)
    full_window = WINDOW_RTTS * base_rtt * fabric.planes * fabric.link_gbps / 8
    window = np.maximum(full_window, transport.packet_bytes)
    most_entries = 1 if transport.is_roce else _WINDOW_PACKETS
    entries = np.minimum(2 ** np.ceil(np.log2(packets + 1)), most_entries)
    flows = np.zeros(len(transfers), state.FLOW)
    _fill(
        flows,
        source=transfers.sources,
        target=transfers.targets,
        size=transfers.size_bytes,
        packets=packets,
        first_address=(np.cumsum(packets) - packets) * transport.payload_bytes,
        entries=entries,
        first_entry=np.cumsum(entries) - entries,
        first_slot=np.arange(len(transfers)) * slots_per_flow,
        base_rtt=base_rtt,
        window=window,
        window_limit=window,
        peer_planes=2**fabric.planes - 1,
    )
    return flows


def _hosts(setup: Setup, transfers: Transfers) -> Any:
    hosts = np.zeros(setup.fabric.hosts, state.HOST)
    counts = np.bincount(transfers.sources, minlength=len(hosts))
    _fill(hosts, flows=counts, first_flow=np.cumsum(counts) - counts)
    hosts["turn"] = np.random.default_rng(setup.seed).integers(np.maximum(counts, 1))
    return hosts


def _check_size(fabric: Fabric, flows: int, packets: int) -> None:
    widest = max(fabric.hosts_per_leaf, fabric.leaves_per_pod, fabric.spines, fabric.pods)
    for what, count, most in (
        ("links", fabric.links, MAX_LINKS),
        ("flows", flows, MAX_FLOWS),
        ("packets", packets, MAX_PACKETS),
        ("ports on one side of a switch", widest, 2**srv6.INDEX_BITS),
    ):
        if count > most:
            raise ConfigError(
                f"that is {count:,} {what}, and the packet level takes at most {most:,}; use the "
                "flow level"
            )


def _fill(records: Any, **fields: Any) -> None:
    for name, values in fields.items():
        records[name] = values


def _world(setup: Setup, flows: int, slots: int) -> Any:
    fabric = setup.fabric
    transport = setup.transport
    world = np.zeros(1, state.WORLD)
    rtt = 1e9 * transport.longest_round_trip_seconds(fabric)
    copied = ("planes", "hosts", "hosts_per_leaf", "leaves_per_pod", "spines", "links_per_plane")
    _fill(world, **{name: getattr(fabric, name) for name in copied})
    settings = ("ecn_skips", "trim_skips", "most_skips", "ecn_on_last_hop")
    _fill(world, **{name: getattr(transport, name) for name in settings})
    _fill(
        world,
        ticks_per_ns=_TICKS_PER_PACKET * fabric.link_gbps / 8 / transport.packet_bytes,
        hop_delay=1e3 * fabric.link_latency_us,
        switch_delay=1e3 * fabric.switch_latency_us,
        network_rtt=rtt,
        target_delay=TARGET_RTTS * rtt,
        scale=rtt * fabric.planes * fabric.link_gbps / 8 / REFERENCE_BYTES,
        random=np.random.default_rng(setup.seed).integers(1, 2**63),
        free_head=NONE,
        unfinished=flows,
        paths=fabric.paths_per_plane,
        payload=transport.payload_bytes,
        header=transport.header_bytes,
        slots=slots,
        pause_bytes=transport.pfc_pause_bytes,
        resume_bytes=transport.pfc_resume_bytes,
        mrc=transport.is_mrc,
        roce=transport.is_roce,
    )
    return world


def _wiring(fabric: Fabric) -> tuple[Any, Any]:
    ports = np.zeros(fabric.links, state.PORT)
    switches = np.zeros(fabric.switches, state.SWITCH)
    _fill(ports, data_head=NONE, control_head=NONE, switch=NONE, host=NONE)
    ports["plane"] = np.arange(fabric.links) // fabric.links_per_plane
    switches["up_stride"] = 2
    for plane, ids in enumerate(np.arange(fabric.switches).reshape(fabric.planes, -1)):
        tier_ends = np.cumsum([fabric.leaves, fabric.pods * fabric.spines])
        leaf_ids, spine_ids, core_ids = np.split(ids, tier_ends)
        _wire_leaves(fabric, plane, ports, switches, leaf_ids)
        _wire_spines(fabric, plane, ports, switches, leaf_ids, spine_ids)
        if fabric.cores:
            _wire_cores(fabric, plane, ports, switches, spine_ids, core_ids)
    return ports, switches


def _wire_leaves(fabric: Fabric, plane: int, ports: Any, switches: Any, leaf_ids: Ints) -> None:
    host = np.arange(fabric.hosts)
    up = fabric.host_uplink(plane, host)
    ports["host"][up] = host
    ports["switch"][up] = leaf_ids[host // fabric.hosts_per_leaf]
    leaf = np.arange(fabric.leaves)
    _fill(
        switches[leaf_ids[0] : leaf_ids[-1] + 1],
        tier=srv6.LEAF_TIER,
        first_up=fabric.leaf_uplink(plane, leaf, spine=0),
        first_down=fabric.host_uplink(plane, leaf * fabric.hosts_per_leaf) ^ 1,
        down_stride=2,
    )


def _wire_spines(
    fabric: Fabric, plane: int, ports: Any, switches: Any, leaf_ids: Ints, spine_ids: Ints
) -> None:
    leaf, spine = np.indices((fabric.leaves, fabric.spines))
    up = fabric.leaf_uplink(plane, leaf, spine)
    ports["switch"][up] = spine_ids[leaf // fabric.leaves_per_pod * fabric.spines + spine]
    ports["switch"][up ^ 1] = leaf_ids[leaf]
    pod, spine = np.indices((fabric.pods, fabric.spines)).reshape(2, -1)
    _fill(
        switches[spine_ids[0] : spine_ids[-1] + 1],
        tier=srv6.SPINE_TIER,
        first_up=fabric.spine_uplink(plane, pod, spine, core=0),
        first_down=fabric.leaf_uplink(plane, pod * fabric.leaves_per_pod, spine) ^ 1,
        down_stride=2 * fabric.spines,
    )


def _wire_cores(
    fabric: Fabric, plane: int, ports: Any, switches: Any, spine_ids: Ints, core_ids: Ints
) -> None:
    pod, spine, core = np.indices((fabric.pods, fabric.spines, fabric.cores))
    up = fabric.spine_uplink(plane, pod, spine, core)
    ports["switch"][up] = core_ids[spine * fabric.cores + core]
    ports["switch"][up ^ 1] = spine_ids[pod * fabric.spines + spine]
    _fill(
        switches[core_ids[0] : core_ids[-1] + 1],
        tier=srv6.CORE_TIER,
        first_down=up[0].ravel() ^ 1,
        down_stride=2 * fabric.spines * fabric.cores,
    )
