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

MAX_LINKS = 2**21
MAX_PACKETS = 2**30
MAX_FLOWS = 2**17
_WINDOW_PACKETS = 4096  # published: the most that an MRC receiver is suggested to track
_TICKS_PER_PACKET = 32


def build(setup: Setup, transfers: Transfers) -> Sim:
    """`transfers` must be sorted by source."""
    fabric, transport, count = setup.fabric, setup.transport, len(transfers)
    packets = -(-transfers.size_bytes // transport.payload_bytes)
    _check_size(fabric, count, int(packets.sum()))
    planes, homes = entropy_paths(
        fabric, transport, flow_keys(transfers.sources, transfers.targets), setup.seed
    )
    slots = np.zeros(homes.size, state.SLOT)
    _fill(slots, home=homes.ravel(), path=homes.ravel(), plane=planes.ravel())
    plane_states = np.zeros((count, fabric.planes), state.PLANE_STATE)
    plane_states["backups"] = paths.BACKUPS_PER_PLANE

    flows, g = np.zeros(count, state.FLOW), _globals(setup, count, homes.shape[1])
    base_rtt = 1e9 * transport.round_trip_seconds(
        fabric, fabric.link_hops(transfers.sources, transfers.targets)
    )
    window = np.maximum(
        WINDOW_RTTS * base_rtt * fabric.planes * fabric.link_gbps / 8, transport.packet_bytes
    )
    entries = np.minimum(
        2 ** np.ceil(np.log2(packets + 1)), 1 if transport.is_roce else _WINDOW_PACKETS
    )
    _fill(
        flows,
        source=transfers.sources,
        target=transfers.targets,
        size=transfers.size_bytes,
        packets=packets,
        first_address=(np.cumsum(packets) - packets) * transport.payload_bytes,
        entries=entries,
        first_entry=np.cumsum(entries) - entries,
        first_slot=np.arange(count) * homes.shape[1],
        base_rtt=base_rtt,
        window=window,
        window_limit=window,
        peer_planes=2**fabric.planes - 1,
    )
    hosts, counts = (
        np.zeros(fabric.hosts, state.HOST),
        np.bincount(transfers.sources, minlength=fabric.hosts),
    )
    _fill(hosts, flows=counts, first_flow=np.cumsum(counts) - counts)
    hosts["turn"] = np.random.default_rng(setup.seed).integers(np.maximum(counts, 1))
    ports, switches = _wiring(fabric)
    return Sim(
        g,
        np.zeros(0, state.PACKET),
        np.full((events.WHEEL_TICKS, 2), NONE, np.int32),
        ports,
        switches,
        hosts,
        flows,
        np.zeros(int(entries.sum()), state.ENTRY),
        slots,
        plane_states,
        1e9 * np.array(transport.retry_seconds(fabric)),
        np.zeros(int(packets.sum()), np.uint8),
    )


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


def _globals(setup: Setup, flows: int, slots: int) -> Any:
    fabric, transport, g = setup.fabric, setup.transport, np.zeros(1, state.GLOBALS)
    rtt = 1e9 * transport.longest_round_trip_seconds(fabric)
    copied = ("planes", "hosts", "hosts_per_leaf", "leaves_per_pod", "spines", "links_per_plane")
    _fill(g, **{name: getattr(fabric, name) for name in copied})
    settings = ("ecn_skips", "trim_skips", "most_skips", "ecn_on_last_hop")
    _fill(g, **{name: getattr(transport, name) for name in settings})
    _fill(
        g,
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
    return g


def _wiring(fabric: Fabric) -> tuple[Any, Any]:
    ports, switches = np.zeros(fabric.links, state.PORT), np.zeros(fabric.switches, state.SWITCH)
    _fill(ports, data_head=NONE, control_head=NONE, switch=NONE, host=NONE)
    ports["plane"] = np.arange(fabric.links) // fabric.links_per_plane
    spines, cores, far = fabric.spines, fabric.cores, ports["switch"]
    for plane, ids in enumerate(np.arange(fabric.switches).reshape(fabric.planes, -1)):
        leaf_ids, spine_ids, core_ids = np.split(
            ids, np.cumsum([fabric.leaves, fabric.pods * spines])
        )
        host = np.arange(fabric.hosts)
        up = fabric.host_uplink(plane, host)
        ports["host"][up], far[up] = host, leaf_ids[host // fabric.hosts_per_leaf]

        leaf, spine = np.indices((fabric.leaves, spines))
        up = fabric.leaf_uplink(plane, leaf, spine)
        far[up], far[up ^ 1] = (
            spine_ids[leaf // fabric.leaves_per_pod * spines + spine],
            leaf_ids[leaf],
        )
        down = fabric.host_uplink(plane, leaf[:, 0] * fabric.hosts_per_leaf) ^ 1
        _fill(
            switches[leaf_ids[0] :][: fabric.leaves],
            tier=srv6.LEAF_TIER,
            first_up=up[:, 0],
            first_down=down,
            down_stride=2,
        )

        pod, spine = np.indices((fabric.pods, spines)).reshape(2, -1)
        down = fabric.leaf_uplink(plane, pod * fabric.leaves_per_pod, spine) ^ 1
        first_up = fabric.spine_uplink(plane, pod, spine, 0)
        _fill(
            switches[spine_ids[0] :][: len(pod)],
            tier=srv6.SPINE_TIER,
            first_up=first_up,
            first_down=down,
            down_stride=2 * spines,
        )
        if cores:
            pod, spine, core = np.indices((fabric.pods, spines, cores))
            up = fabric.spine_uplink(plane, pod, spine, core)
            far[up], far[up ^ 1] = core_ids[spine * cores + core], spine_ids[pod * spines + spine]
            _fill(
                switches[core_ids[0] :][: len(core_ids)],
                tier=srv6.CORE_TIER,
                first_down=up[0].ravel() ^ 1,
                down_stride=2 * spines * cores,
            )
    switches["up_stride"] = 2
    return ports, switches
