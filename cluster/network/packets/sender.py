"""The sending NIC: windows, selective resend or go-back-N, and timeouts."""

import numpy as np

from byways.cluster.network.packets import events, nscc, paths, ports, receiver, srv6
from byways.cluster.network.packets.state import (
    ACKED,
    DATA,
    DONE,
    FAILED,
    LOST,
    NACK,
    NONE,
    PROBE_REPLY,
    RUNNING,
    SENT,
    UNSTARTED,
    Record,
    Sim,
    compiled,
)

# Assumed. MRC takes a packet for lost once one sent this much later has arrived: longer than any
# full queues can hold it up.
_REORDERING_RTTS = 3.2


@compiled
def send_next(sim: Sim, link: int) -> bool:
    """A NIC's port is free. Its flows take turns."""
    world = sim.world[0]
    port = sim.ports[link]
    host = sim.hosts[port.host]
    if port.paused or (not _has_plane(host.live_planes, port.plane) and world.slots > 1):
        return False
    for _ in range(host.flows):
        host.turn = host.turn + 1 if host.turn + 1 < host.flows else 0
        number = host.first_flow + host.turn
        if _may_send(world, sim.flows[number], port.plane):
            slot = paths.choose(sim, number, port.plane)
            if slot != NONE:
                ports.transmit(sim, link, _data_packet(sim, number, slot))
                return True
    return False


@compiled
def _has_plane(planes: int, plane: int) -> bool:
    return (planes >> plane) & 1 == 1


@compiled
def _may_send(world: Record, flow: Record, plane: int) -> bool:
    if flow.state != RUNNING or (world.mrc and not _has_plane(flow.peer_planes, plane)):
        return False
    if world.roce:
        return bool(flow.next_psn < flow.packets)
    has_new = flow.next_psn < min(flow.packets, flow.acked + flow.entries)
    return bool(
        (has_new or flow.lost) and flow.in_flight + world.payload + world.header <= flow.window
    )


@compiled
def _entry(sim: Sim, flow: Record, psn: int) -> Record:
    return sim.entries[flow.first_entry + (psn & (flow.entries - 1))]


@compiled
def _size(world: Record, flow: Record, psn: int) -> int:
    return int(min(world.payload, flow.size - psn * np.int64(world.payload)) + world.header)


@compiled
def _data_packet(sim: Sim, number: int, slot: int) -> int:
    world = sim.world[0]
    flow = sim.flows[number]
    index = events.allocate(sim, DATA, number)
    packet = sim.packets[index]
    chosen = sim.slots[flow.first_slot + slot]
    if flow.lost:
        psn = flow.acked
        while _entry(sim, flow, psn).state != LOST:
            psn += 1
        flow.lost -= 1
        packet.wants_ack = 1
    else:
        psn = flow.next_psn
        flow.next_psn += 1
    packet.psn = psn
    packet.size = _size(world, flow, psn)
    packet.sent_time = world.now
    packet.slot = slot
    packet.plane = chosen.plane
    packet.path = chosen.path
    packet.target_address = flow.first_address + psn * np.int64(world.payload)
    srv6.write_route(sim, packet, flow.source, flow.target)
    world.data_packets += 1
    if not world.roce:
        entry = _entry(sim, flow, psn)
        entry.state = SENT
        entry.sent_time = world.now
        entry.slot = slot
        entry.path = chosen.path
        flow.in_flight += packet.size
        small_window = flow.window < 8 * world.payload
        packet.wants_ack |= small_window and flow.in_flight + packet.size > flow.window
    return index


@compiled
def on_answer(sim: Sim, packet: Record) -> None:
    world = sim.world[0]
    flow = sim.flows[packet.flow]
    if flow.state != RUNNING:
        return
    flow.peer_planes = packet.live_planes
    flow.progress_time = world.now
    flow.retries = 0
    if packet.kind == PROBE_REPLY:
        paths.restore(sim, packet)
    elif world.roce:
        flow.acked = max(flow.acked, packet.cumulative)
        flow.next_psn = flow.acked if packet.kind == NACK else max(flow.next_psn, flow.acked)
    elif packet.kind == NACK:
        _on_trim(sim, flow, packet)
    else:
        _on_sack(sim, flow, packet)
    if flow.acked == flow.packets:
        _end(world, flow, DONE)
    else:
        _wake_nic(sim, flow)


@compiled
def _on_trim(sim: Sim, flow: Record, nack: Record) -> None:
    world = sim.world[0]
    entry = _entry(sim, flow, nack.psn)
    world.trims += 1
    if not nack.last_hop_trim:
        paths.penalize(sim, flow, nack.slot, world.trim_skips)
    elif nack.marked:
        paths.penalize(sim, flow, nack.slot, world.ecn_skips)
    if nack.psn >= flow.acked and entry.state == SENT and entry.sent_time == nack.sent_time:
        _lose(sim, flow, nack.psn, trimmed=True)


@compiled
def _on_sack(sim: Sim, flow: Record, sack: Record) -> None:
    world = sim.world[0]
    size = 0
    while flow.acked < sack.cumulative:
        size += _acknowledge(sim, flow, flow.acked)
        flow.acked += 1
    psn = sack.psn
    bitmap = sack.bitmap
    while bitmap:
        if bitmap & np.uint64(1) and psn >= flow.acked:
            size += _acknowledge(sim, flow, psn)
        psn += 1
        bitmap = bitmap >> np.uint64(1)
    delay = flow.mean_delay
    if sack.slot != NONE:  # a packet triggered it
        delay = max(world.now - sack.sent_time - flow.base_rtt, 0)
        flow.acked_sent_time = max(flow.acked_sent_time, sack.sent_time)
        if sack.marked:
            paths.penalize(sim, flow, sack.slot, world.ecn_skips)
    nscc.on_ack(world, flow, size, sack.marked != 0, delay)


@compiled
def _acknowledge(sim: Sim, flow: Record, psn: int) -> int:
    entry = _entry(sim, flow, psn)
    size = _size(sim.world[0], flow, psn)
    before = entry.state
    entry.state = ACKED
    if before == SENT:
        flow.in_flight -= size
    elif before == LOST:
        flow.lost -= 1
    return 0 if before == ACKED else size


@compiled
def _lose(sim: Sim, flow: Record, psn: int, trimmed: bool) -> None:
    size = _size(sim.world[0], flow, psn)
    _entry(sim, flow, psn).state = LOST
    flow.in_flight -= size
    flow.lost += 1
    nscc.on_loss(sim.world[0], flow, size, trimmed)


@compiled
def on_timer(sim: Sim, index: int) -> None:
    """Starts a flow, and then checks it each round trip, or less often while it is stalled."""
    number = sim.packets[index].flow
    world = sim.world[0]
    flow = sim.flows[number]
    if flow.state == UNSTARTED:
        flow.state = RUNNING
        flow.progress_time = world.now
    if flow.state == RUNNING and world.now >= flow.progress_time + sim.retry_times[flow.retries]:
        flow.retries += 1
        if flow.retries == len(sim.retry_times):
            _end(world, flow, FAILED)
        elif world.roce:
            flow.next_psn = flow.acked
            flow.nak_sent = 0
    if flow.state != RUNNING:
        events.release(sim, index)
        return
    deadline = flow.progress_time + sim.retry_times[flow.retries]
    if not world.roce:
        receiver.flush(sim, number)
        _detect_losses(sim, number)
    if world.mrc:
        paths.probe(sim, number)
    _wake_nic(sim, flow)
    events.schedule(
        sim, index, deadline if world.roce or flow.retries else world.now + world.network_rtt
    )


@compiled
def _detect_losses(sim: Sim, number: int) -> None:
    world = sim.world[0]
    flow = sim.flows[number]
    overdue = world.now - sim.retry_times[0]
    if world.mrc:
        overdue = max(overdue, flow.acked_sent_time - _REORDERING_RTTS * world.network_rtt)
    for psn in range(flow.acked, flow.next_psn):
        entry = _entry(sim, flow, psn)
        if entry.state == SENT and entry.sent_time <= overdue:
            _lose(sim, flow, psn, trimmed=False)
            if world.mrc:
                paths.retire(sim, number, entry.slot, entry.path)


@compiled
def _wake_nic(sim: Sim, flow: Record) -> None:
    world = sim.world[0]
    for plane in range(world.planes):
        if _may_send(world, flow, plane):
            ports.wake(sim, plane * world.links_per_plane + 2 * flow.source)


@compiled
def _end(world: Record, flow: Record, state: int) -> None:
    flow.state = state
    flow.end_time = world.now
    world.unfinished -= 1
