"""Queues and links: ECN, trimming, PFC and loss."""

from byways.cluster.network.packets import events, srv6
from byways.cluster.network.packets.state import (
    DATA,
    NONE,
    PAUSE,
    PORT_FREE,
    RESUME,
    TRIMMED,
    Record,
    Sim,
    compiled,
    random_share,
)
from byways.cluster.network.transports import CONTROL_BYTES


@compiled
def forward(sim: Sim, index: int, switch: int) -> None:
    """A packet has arrived at a switch."""
    world = sim.world[0]
    packet = sim.packets[index]
    link = srv6.next_link(sim.switches[switch], packet)
    port = sim.ports[link]
    if packet.kind == DATA and world.roce:
        _count_held_bytes(sim, packet.link, packet.size)
    elif packet.kind == DATA and port.queued_bytes + packet.size > port.queue_limit:
        packet.kind = TRIMMED
        packet.size = CONTROL_BYTES
        packet.last_hop_trim = port.switch == NONE
    enqueue(sim, link, index)


@compiled
def enqueue(sim: Sim, link: int, index: int) -> None:
    port = sim.ports[link]
    packet = sim.packets[index]
    packet.next = NONE
    if packet.kind == DATA:
        if port.data_head == NONE:
            port.data_head = index
        else:
            sim.packets[port.data_tail].next = index
        port.data_tail = index
        port.queued_bytes += packet.size
    else:
        if port.control_head == NONE:
            port.control_head = index
        else:
            sim.packets[port.control_tail].next = index
        port.control_tail = index
    if port.host == NONE and not port.waking and port.free_time <= sim.world[0].now:
        serve(sim, link)
    else:
        wake(sim, link)


@compiled
def wake(sim: Sim, link: int) -> None:
    """Has the port look for work as soon as it is free."""
    port = sim.ports[link]
    if not port.waking:
        port.waking = 1
        events.schedule_for_link(sim, PORT_FREE, link, max(port.free_time, sim.world[0].now))


@compiled
def serve(sim: Sim, link: int) -> bool:
    """Sends the next queued packet, if there is one that may go."""
    world = sim.world[0]
    port = sim.ports[link]
    if port.control_head != NONE:
        index = port.control_head
        port.control_head = sim.packets[index].next
    elif port.data_head != NONE and not port.paused:
        index = port.data_head
        packet = sim.packets[index]
        port.data_head = packet.next
        if world.roce:
            _count_held_bytes(sim, packet.link, -packet.size)
        elif port.switch != NONE or world.ecn_on_last_hop:
            packet.marked |= _is_congested(sim, port)
        port.queued_bytes -= packet.size
    else:
        return False
    transmit(sim, link, index)
    if port.control_head != NONE or port.data_head != NONE:
        wake(sim, link)
    return True


@compiled
def transmit(sim: Sim, link: int, index: int) -> None:
    world = sim.world[0]
    port = sim.ports[link]
    packet = sim.packets[index]
    port.free_time = max(port.free_time, world.now) + packet.size * port.ns_per_byte
    if port.loss > 0 and random_share(sim) < port.loss:
        if packet.kind == DATA:
            world.drops += 1
            world.last_drop_time = world.now
        events.release(sim, index)
        return
    packet.link = link
    delay = world.hop_delay + (world.switch_delay if port.switch != NONE else 0)
    events.schedule(sim, index, port.free_time + delay)


@compiled
def _is_congested(sim: Sim, port: Record) -> bool:
    excess = port.queued_bytes - port.ecn_min
    return bool(excess > 0 and excess > random_share(sim) * (port.ecn_max - port.ecn_min))


@compiled
def _count_held_bytes(sim: Sim, link: int, size: int) -> None:
    """PFC: counts the bytes in a switch that came in by `link`, and pauses it if they pile up."""
    world = sim.world[0]
    port = sim.ports[link]
    port.held_bytes += size
    should_resume = port.pausing and port.held_bytes < world.resume_bytes
    should_pause = not port.pausing and port.held_bytes > world.pause_bytes
    if should_resume or should_pause:
        port.pausing = not port.pausing
        events.schedule_for_link(
            sim, PAUSE if port.pausing else RESUME, link, world.now + world.hop_delay
        )
