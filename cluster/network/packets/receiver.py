"""The receiving NIC: places packets at their addresses, and answers."""

import numpy as np

from byways.cluster.network.packets import events, ports, srv6
from byways.cluster.network.packets.state import (
    NACK,
    NONE,
    PROBE,
    PROBE_REPLY,
    SACK,
    TRIMMED,
    Record,
    Sim,
    compiled,
)
from byways.cluster.network.transports import ACK_BYTES, CONTROL_BYTES

_BITMAP_BITS = 64


@compiled
def receive(sim: Sim, index: int) -> None:
    """The packet's record becomes its answer, which goes back by the path that it came."""
    packet = sim.packets[index]
    flow = sim.flows[packet.flow]
    if packet.kind == PROBE:
        _answer(sim, index, PROBE_REPLY)
    elif packet.kind == TRIMMED:
        _answer(sim, index, NACK)
    elif sim.world[0].roce:
        _receive_in_order(sim, flow, index)
    else:
        _receive_in_any_order(sim, flow, index)


@compiled
def flush(sim: Sim, number: int) -> None:
    """Acknowledges what has arrived since the last SACK."""
    flow = sim.flows[number]
    if flow.unacked_bytes:
        index = events.allocate(sim, SACK, number)
        packet = sim.packets[index]
        packet.plane = flow.last_plane
        packet.path = flow.last_path
        packet.slot = NONE
        _sack(sim, flow, index)


@compiled
def _place(sim: Sim, packet: Record) -> None:
    world = sim.world[0]
    sim.memory[packet.target_address // world.payload] += 1
    world.delivered_bytes += packet.size - world.header


@compiled
def _receive_in_any_order(sim: Sim, flow: Record, index: int) -> None:
    packet = sim.packets[index]
    mask = flow.entries - 1
    psn = packet.psn
    entry = sim.entries[flow.first_entry + (packet.psn & mask)]
    if max(flow.high_unacked, psn) - min(flow.low_unacked, psn) >= _BITMAP_BITS:
        flush(sim, packet.flow)
    if psn >= flow.received and not entry.arrived:
        _place(sim, packet)
        entry.arrived = 1
        while sim.entries[flow.first_entry + (flow.received & mask)].arrived:
            sim.entries[flow.first_entry + (flow.received & mask)].arrived = 0
            flow.received += 1
    flow.low_unacked = min(flow.low_unacked, psn) if flow.unacked_bytes else psn
    flow.high_unacked = max(flow.high_unacked, psn) if flow.unacked_bytes else psn
    flow.unacked_bytes += packet.size
    flow.last_plane = packet.plane
    flow.last_path = packet.path
    last = psn == flow.packets - 1 or flow.requested  # any that the last overtook must not wait
    flow.requested = last
    if packet.wants_ack or packet.marked or last or psn == 0 or flow.unacked_bytes >= ACK_BYTES:
        _sack(sim, flow, index)
    else:
        events.release(sim, index)


@compiled
def _receive_in_order(sim: Sim, flow: Record, index: int) -> None:
    """RoCE drops all that follows a gap, and reports the gap once."""
    packet = sim.packets[index]
    early = packet.psn > flow.received
    if early and flow.nak_sent:
        events.release(sim, index)
        return
    if packet.psn == flow.received:
        _place(sim, packet)
        flow.received += 1
    flow.nak_sent = early
    packet.cumulative = flow.received
    packet.bitmap = 0
    _answer(sim, index, NACK if early else SACK)


@compiled
def _sack(sim: Sim, flow: Record, index: int) -> None:
    """Bit i of the bitmap stands for the packet `psn` + i."""
    packet = sim.packets[index]
    bitmap = np.uint64(0)
    packet.cumulative = flow.received
    packet.psn = max(flow.received, flow.high_unacked + 1 - _BITMAP_BITS)
    for psn in range(packet.psn, flow.high_unacked + 1):
        arrived = sim.entries[flow.first_entry + (psn & (flow.entries - 1))].arrived
        bitmap |= np.uint64(arrived) << np.uint64(psn - packet.psn)
    packet.bitmap = bitmap
    flow.unacked_bytes = 0
    _answer(sim, index, SACK)


@compiled
def _answer(sim: Sim, index: int, kind: int) -> None:
    packet = sim.packets[index]
    flow = sim.flows[packet.flow]
    packet.kind = kind
    packet.size = CONTROL_BYTES
    packet.live_planes = sim.hosts[flow.target].live_planes
    srv6.write_route(sim, packet, flow.target, flow.source)
    ports.enqueue(sim, packet.plane * sim.world[0].links_per_plane + 2 * flow.target, index)
