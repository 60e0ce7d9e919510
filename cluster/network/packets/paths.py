"""A flow's entropy values: choosing one, and retiring, probing and restoring their paths."""

from byways.cluster.network.packets import events, ports, srv6
from byways.cluster.network.packets.state import NONE, PROBE, Record, Sim, compiled, random_share
from byways.cluster.network.transports import CONTROL_BYTES

BACKUPS_PER_PLANE = 32  # assumed
_PROBE_RTTS = 10  # assumed: between rounds of probes
_PROBES = 8  # assumed: in a round
SWEEP_PROBES = 128  # assumed: in a round, when nothing at all gets through


@compiled
def choose(sim: Sim, number: int, plane: int) -> int:
    """The flow's next usable entropy value in `plane`, or NONE."""
    world = sim.world[0]
    flow = sim.flows[number]
    if flow.route_epoch != world.route_epoch:
        _reconverge(sim, flow)
    if world.slots == 1:
        return 0 if sim.slots[flow.first_slot].plane == plane else NONE
    state = sim.plane_states[number, plane]
    count = world.slots // world.planes
    fallback = NONE
    for _ in range(2 * count):
        state.turn += 1
        if state.turn >= count:  # each round starts afresh, so that flows do not march in step
            state.turn = 0
            state.shuffle = int(random_share(sim) * count)
        is_power_of_two = count & (count - 1) == 0
        shuffled = state.turn ^ state.shuffle if is_power_of_two else state.turn
        index: int = plane * count + shuffled
        slot = sim.slots[flow.first_slot + index]
        if slot.path != NONE:
            if not slot.skips:
                return index
            if fallback == NONE:  # one send revives one value at most
                slot.skips -= 1
                fallback = index
    return fallback


@compiled
def penalize(sim: Sim, flow: Record, index: int, skips: int) -> None:
    """Makes an entropy value miss its next turns."""
    slot = sim.slots[flow.first_slot + index]
    slot.skips = min(slot.skips + skips, sim.world[0].most_skips)


@compiled
def retire(sim: Sim, number: int, index: int, path: int) -> None:
    """A packet vanished on `path`. A backup from the same plane takes its place."""
    world = sim.world[0]
    slot = sim.slots[sim.flows[number].first_slot + index]
    if slot.path == path:
        state = sim.plane_states[number, slot.plane]
        slot.path = int(random_share(sim) * world.paths) if state.backups else NONE
        state.backups = max(state.backups - 1, 0)
        world.retired += 1


@compiled
def probe(sim: Sim, number: int) -> None:
    """Tries retired paths. A flow that is stalled tries every path in turn."""
    world = sim.world[0]
    flow = sim.flows[number]
    if flow.retries:
        for _ in range(min(SWEEP_PROBES, world.planes * world.paths)):
            flow.sweep = (flow.sweep + 1) % (world.planes * world.paths)
            per_plane = max(world.slots // world.planes, 1)
            index = flow.sweep % world.planes * per_plane + int(random_share(sim) * per_plane)
            _send_probe(sim, number, index % world.slots, flow.sweep // world.planes)
    elif world.retired and world.now >= flow.probe_time:
        flow.probe_time = world.now + _PROBE_RTTS * world.network_rtt
        left = _PROBES
        for _ in range(world.slots):
            flow.next_probe = (flow.next_probe + 1) % world.slots
            slot = sim.slots[flow.first_slot + flow.next_probe]
            if slot.path != slot.home:
                _send_probe(sim, number, flow.next_probe, slot.home)
                left -= 1
                if left == 0:
                    break


@compiled
def restore(sim: Sim, reply: Record) -> None:
    """A probe has come back, so its path is used again."""
    slot = sim.slots[sim.flows[reply.flow].first_slot + reply.slot]
    if slot.path != reply.path:
        state = sim.plane_states[reply.flow, slot.plane]
        state.backups = min(state.backups + 1, BACKUPS_PER_PLANE)
        slot.path = reply.path
        sim.world[0].restored += 1


@compiled
def _send_probe(sim: Sim, number: int, slot: int, path: int) -> None:
    world = sim.world[0]
    flow = sim.flows[number]
    index = events.allocate(sim, PROBE, number)
    packet = sim.packets[index]
    packet.size = CONTROL_BYTES
    packet.slot = slot
    packet.path = path
    packet.plane = sim.slots[flow.first_slot + slot].plane
    srv6.write_route(sim, packet, flow.source, flow.target)
    ports.enqueue(sim, packet.plane * world.links_per_plane + 2 * flow.source, index)


@compiled
def _reconverge(sim: Sim, flow: Record) -> None:
    """Routing has changed: hashed paths move to the next spine that both leaves can reach."""
    world = sim.world[0]
    flow.route_epoch = world.route_epoch
    for slot in sim.slots[flow.first_slot : flow.first_slot + world.slots]:
        first = slot.plane * world.links_per_plane + 2 * world.hosts
        for offset in range(world.paths):
            slot.path = (slot.home + offset) % world.paths
            up = first + 2 * (
                flow.source // world.hosts_per_leaf * world.spines + slot.path % world.spines
            )
            down = first + 2 * (
                flow.target // world.hosts_per_leaf * world.spines + slot.path % world.spines
            )
            if not (sim.ports[up].withdrawn or sim.ports[down].withdrawn):
                break
