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
    g, flow = sim.globals[0], sim.flows[number]
    if flow.route_epoch != g.route_epoch:
        _reconverge(sim, flow)
    if g.slots == 1:
        return 0 if sim.slots[flow.first_slot].plane == plane else NONE
    state, count, fallback = sim.plane_states[number, plane], g.slots // g.planes, NONE
    for _ in range(2 * count):
        state.turn += 1
        if state.turn >= count:  # each round starts afresh, so that flows do not march in step
            state.turn, state.shuffle = 0, int(random_share(sim) * count)
        shuffled = state.turn ^ state.shuffle if count & count - 1 == 0 else state.turn
        index: int = plane * count + shuffled
        slot = sim.slots[flow.first_slot + index]
        if slot.path != NONE:
            if not slot.skips:
                return index
            if fallback == NONE:  # one send revives one value at most
                slot.skips, fallback = slot.skips - 1, index
    return fallback


@compiled
def penalize(sim: Sim, flow: Record, index: int, skips: int) -> None:
    slot = sim.slots[flow.first_slot + index]
    slot.skips = min(slot.skips + skips, sim.globals[0].most_skips)


@compiled
def retire(sim: Sim, number: int, index: int, path: int) -> None:
    """A packet vanished on `path`. A backup from the same plane takes its place."""
    g, slot = sim.globals[0], sim.slots[sim.flows[number].first_slot + index]
    if slot.path == path:
        state = sim.plane_states[number, slot.plane]
        slot.path = int(random_share(sim) * g.paths) if state.backups else NONE
        state.backups, g.retired = max(state.backups - 1, 0), g.retired + 1


@compiled
def probe(sim: Sim, number: int) -> None:
    """Tries retired paths. A flow that is stalled tries every path in turn."""
    g, flow = sim.globals[0], sim.flows[number]
    if flow.retries:
        for _ in range(min(SWEEP_PROBES, g.planes * g.paths)):
            flow.sweep = (flow.sweep + 1) % (g.planes * g.paths)
            per_plane = max(g.slots // g.planes, 1)
            index = flow.sweep % g.planes * per_plane + int(random_share(sim) * per_plane)
            _send_probe(sim, number, index % g.slots, flow.sweep // g.planes)
    elif g.retired and g.now >= flow.probe_time:
        flow.probe_time, left = g.now + _PROBE_RTTS * g.network_rtt, _PROBES
        for _ in range(g.slots):
            flow.next_probe = (flow.next_probe + 1) % g.slots
            slot = sim.slots[flow.first_slot + flow.next_probe]
            if slot.path != slot.home:
                _send_probe(sim, number, flow.next_probe, slot.home)
                if not (left := left - 1):
                    break


@compiled
def restore(sim: Sim, reply: Record) -> None:
    slot = sim.slots[sim.flows[reply.flow].first_slot + reply.slot]
    if slot.path != reply.path:
        state = sim.plane_states[reply.flow, slot.plane]
        state.backups = min(state.backups + 1, BACKUPS_PER_PLANE)
        slot.path = reply.path
        sim.globals[0].restored += 1


@compiled
def _send_probe(sim: Sim, number: int, slot: int, path: int) -> None:
    g, flow, index = sim.globals[0], sim.flows[number], events.allocate(sim, PROBE, number)
    packet = sim.packets[index]
    packet.size, packet.slot, packet.path = CONTROL_BYTES, slot, path
    packet.plane = sim.slots[flow.first_slot + slot].plane
    srv6.write_route(sim, packet, flow.source, flow.target)
    ports.enqueue(sim, packet.plane * g.links_per_plane + 2 * flow.source, index)


@compiled
def _reconverge(sim: Sim, flow: Record) -> None:
    """Routing has changed: hashed paths move to the next spine that both leaves can reach."""
    g = sim.globals[0]
    flow.route_epoch = g.route_epoch
    for slot in sim.slots[flow.first_slot : flow.first_slot + g.slots]:
        first = slot.plane * g.links_per_plane + 2 * g.hosts
        for offset in range(g.paths):
            slot.path = (slot.home + offset) % g.paths
            up = first + 2 * (flow.source // g.hosts_per_leaf * g.spines + slot.path % g.spines)
            down = first + 2 * (flow.target // g.hosts_per_leaf * g.spines + slot.path % g.spines)
            if not (sim.ports[up].withdrawn or sim.ports[down].withdrawn):
                break
