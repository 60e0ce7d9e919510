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
    g, port = sim.globals[0], sim.ports[link]
    host = sim.hosts[port.host]
    if port.paused or (not host.live_planes >> port.plane & 1 and g.slots > 1):
        return False
    for _ in range(host.flows):
        host.turn = host.turn + 1 if host.turn + 1 < host.flows else 0
        number = host.first_flow + host.turn
        if _may_send(g, sim.flows[number], port.plane):
            slot = paths.choose(sim, number, port.plane)
            if slot != NONE:
                ports.transmit(sim, link, _data_packet(sim, number, slot))
                return True
    return False


@compiled
def _may_send(g: Record, flow: Record, plane: int) -> bool:
    if flow.state != RUNNING or (g.mrc and not flow.peer_planes >> plane & 1):
        return False
    if g.roce:
        return bool(flow.next_psn < flow.packets)
    has_new = flow.next_psn < min(flow.packets, flow.acked + flow.entries)
    return bool((has_new or flow.lost) and flow.in_flight + g.payload + g.header <= flow.window)


@compiled
def _entry(sim: Sim, flow: Record, psn: int) -> Record:
    return sim.entries[flow.first_entry + (psn & flow.entries - 1)]


@compiled
def _size(g: Record, flow: Record, psn: int) -> int:
    return int(min(g.payload, flow.size - psn * np.int64(g.payload)) + g.header)


@compiled
def _data_packet(sim: Sim, number: int, slot: int) -> int:
    g, flow, index = sim.globals[0], sim.flows[number], events.allocate(sim, DATA, number)
    packet, chosen = sim.packets[index], sim.slots[flow.first_slot + slot]
    if flow.lost:
        psn = flow.acked
        while _entry(sim, flow, psn).state != LOST:
            psn += 1
        flow.lost, packet.wants_ack = flow.lost - 1, 1
    else:
        psn, flow.next_psn = flow.next_psn, flow.next_psn + 1
    packet.psn, packet.size, packet.sent_time = psn, _size(g, flow, psn), g.now
    packet.slot, packet.plane, packet.path = slot, chosen.plane, chosen.path
    packet.target_address = flow.first_address + psn * np.int64(g.payload)
    srv6.write_route(sim, packet, flow.source, flow.target)
    g.data_packets += 1
    if not g.roce:
        entry = _entry(sim, flow, psn)
        entry.state, entry.sent_time, entry.slot, entry.path = SENT, g.now, slot, chosen.path
        flow.in_flight += packet.size
        small_window = flow.window < 8 * g.payload
        packet.wants_ack |= small_window and flow.in_flight + packet.size > flow.window
    return index


@compiled
def on_answer(sim: Sim, packet: Record) -> None:
    g, flow = sim.globals[0], sim.flows[packet.flow]
    if flow.state != RUNNING:
        return
    flow.peer_planes, flow.progress_time, flow.retries = packet.live_planes, g.now, 0
    if packet.kind == PROBE_REPLY:
        paths.restore(sim, packet)
    elif g.roce:
        flow.acked = max(flow.acked, packet.cumulative)
        flow.next_psn = flow.acked if packet.kind == NACK else max(flow.next_psn, flow.acked)
    elif packet.kind == NACK:
        _on_trim(sim, flow, packet)
    else:
        _on_sack(sim, flow, packet)
    if flow.acked == flow.packets:
        _end(g, flow, DONE)
    else:
        _wake_nic(sim, flow)


@compiled
def _on_trim(sim: Sim, flow: Record, nack: Record) -> None:
    g, entry = sim.globals[0], _entry(sim, flow, nack.psn)
    g.trims += 1
    if not nack.last_hop_trim:
        paths.penalize(sim, flow, nack.slot, g.trim_skips)
    elif nack.marked:
        paths.penalize(sim, flow, nack.slot, g.ecn_skips)
    if nack.psn >= flow.acked and entry.state == SENT and entry.sent_time == nack.sent_time:
        _lose(sim, flow, nack.psn, True)


@compiled
def _on_sack(sim: Sim, flow: Record, sack: Record) -> None:
    g, size = sim.globals[0], 0
    while flow.acked < sack.cumulative:
        size += _acknowledge(sim, flow, flow.acked)
        flow.acked += 1
    psn, bitmap = sack.psn, sack.bitmap
    while bitmap:
        if bitmap & np.uint64(1) and psn >= flow.acked:
            size += _acknowledge(sim, flow, psn)
        psn, bitmap = psn + 1, bitmap >> np.uint64(1)
    delay = flow.mean_delay
    if sack.slot != NONE:  # a packet triggered it
        delay = max(g.now - sack.sent_time - flow.base_rtt, 0)
        flow.acked_sent_time = max(flow.acked_sent_time, sack.sent_time)
        paths.penalize(sim, flow, sack.slot, g.ecn_skips * sack.marked)
    nscc.on_ack(g, flow, size, sack.marked != 0, delay)


@compiled
def _acknowledge(sim: Sim, flow: Record, psn: int) -> int:
    entry, size = _entry(sim, flow, psn), _size(sim.globals[0], flow, psn)
    before, entry.state = entry.state, ACKED
    flow.in_flight -= size * (before == SENT)
    flow.lost -= before == LOST
    return 0 if before == ACKED else size


@compiled
def _lose(sim: Sim, flow: Record, psn: int, trimmed: bool) -> None:
    size = _size(sim.globals[0], flow, psn)
    _entry(sim, flow, psn).state = LOST
    flow.in_flight, flow.lost = flow.in_flight - size, flow.lost + 1
    nscc.on_loss(sim.globals[0], flow, size, trimmed)


@compiled
def on_timer(sim: Sim, index: int) -> None:
    """Starts a flow, and then checks it each round trip, or less often while it is stalled."""
    number = sim.packets[index].flow
    g, flow = sim.globals[0], sim.flows[number]
    if flow.state == UNSTARTED:
        flow.state, flow.progress_time = RUNNING, g.now
    if flow.state == RUNNING and g.now >= flow.progress_time + sim.retry_times[flow.retries]:
        flow.retries += 1
        if flow.retries == len(sim.retry_times):
            _end(g, flow, FAILED)
        elif g.roce:
            flow.next_psn, flow.nak_sent = flow.acked, 0
    if flow.state != RUNNING:
        events.release(sim, index)
        return
    deadline = flow.progress_time + sim.retry_times[flow.retries]
    if not g.roce:
        receiver.flush(sim, number)
        _detect_losses(sim, number)
    if g.mrc:
        paths.probe(sim, number)
    _wake_nic(sim, flow)
    events.schedule(sim, index, deadline if g.roce or flow.retries else g.now + g.network_rtt)


@compiled
def _detect_losses(sim: Sim, number: int) -> None:
    g, flow = sim.globals[0], sim.flows[number]
    overdue = g.now - sim.retry_times[0]
    if g.mrc:
        overdue = max(overdue, flow.acked_sent_time - _REORDERING_RTTS * g.network_rtt)
    for psn in range(flow.acked, flow.next_psn):
        entry = _entry(sim, flow, psn)
        if entry.state == SENT and entry.sent_time <= overdue:
            _lose(sim, flow, psn, False)
            if g.mrc:
                paths.retire(sim, number, entry.slot, entry.path)


@compiled
def _wake_nic(sim: Sim, flow: Record) -> None:
    g = sim.globals[0]
    for plane in range(g.planes):
        if _may_send(g, flow, plane):
            ports.wake(sim, plane * g.links_per_plane + 2 * flow.source)


@compiled
def _end(g: Record, flow: Record, state: int) -> None:
    flow.state, flow.end_time, g.unfinished = state, g.now, g.unfinished - 1
