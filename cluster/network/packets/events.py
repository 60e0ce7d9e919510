"""The pool of packets, and a timing wheel that schedules them in constant time."""

from byways.cluster.network.packets.state import NONE, Sim, compiled

WHEEL_TICKS = 2**15  # an event beyond one lap waits in its place for later laps


@compiled
def allocate(sim: Sim, kind: int, flow: int) -> int:
    world = sim.world[0]
    index: int = world.free_head
    packet = sim.packets[index]
    world.free_head = packet.next
    world.free_count -= 1
    packet.kind = kind
    packet.flow = flow
    packet.marked = packet.wants_ack = 0
    return index


@compiled
def release(sim: Sim, index: int) -> None:
    world = sim.world[0]
    sim.packets[index].next = world.free_head
    world.free_head = index
    world.free_count += 1


@compiled
def schedule(sim: Sim, index: int, time: float) -> None:
    world = sim.world[0]
    packet = sim.packets[index]
    packet.time = time
    packet.next = NONE
    tick = max(int(time * world.ticks_per_ns), world.tick) & (WHEEL_TICKS - 1)
    if sim.wheel[tick, 0] == NONE:
        sim.wheel[tick, 0] = index
    else:
        sim.packets[sim.wheel[tick, 1]].next = index
    sim.wheel[tick, 1] = index


@compiled
def schedule_for_link(sim: Sim, kind: int, link: int, time: float) -> None:
    index = allocate(sim, kind, NONE)
    sim.packets[index].link = link
    schedule(sim, index, time)
