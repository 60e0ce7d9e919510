"""Runs the packet level from one change of the links, or one sample, to the next."""

import math

import numpy as np

from byways.cluster.network.impairments import change_times, link_state
from byways.cluster.network.packets import engine, events, state
from byways.cluster.network.packets.build import build
from byways.cluster.network.packets.state import Sim
from byways.cluster.network.workload import Results, Setup, Transfers

_COUNTS = ("data_packets", "trims", "drops", "retired", "restored")
_SAMPLES_PER_DOUBLING = 64
_SAMPLE_RTTS = 2


def simulate(setup: Setup, transfers: Transfers) -> Results:
    order = np.argsort(transfers.sources, kind="stable")
    ordered = Transfers(*(values[order] for values in vars(transfers).values()))
    sim = _started(build(setup, ordered), ordered)
    g, changes = sim.globals, [0.0, *change_times(setup.faults, setup.transport), math.inf]
    now_ns, samples = 0.0, [(0.0, 0.0)]
    while g["unfinished"][0]:
        while 1e9 * changes[0] <= now_ns:
            _apply(setup, sim, changes.pop(0))
        step_ns = max(_SAMPLE_RTTS * g["network_rtt"][0], now_ns / _SAMPLES_PER_DOUBLING)
        now_ns = min(now_ns + step_ns, 1e9 * changes[0])
        engine.run(sim, now_ns)
        while g["free_count"][0] < engine.SPARE_PACKETS:
            engine.run(sim := _with_more_packets(sim, len(sim.packets)), now_ns)
        samples.append((now_ns / 1e9, float(g["delivered_bytes"][0])))
    return _results(sim, np.argsort(order), samples)


def _results(sim: Sim, back: np.ndarray, samples: list[tuple[float, float]]) -> Results:
    g, flows = sim.globals[0], sim.flows
    finished = np.repeat(flows["state"] == state.DONE, flows["packets"])
    counts = {name: int(g[name]) for name in _COUNTS}
    counts["last_drop_ns"] = int(g["last_drop_time"])
    counts["misplaced"] = int((sim.memory > 1).sum() + (sim.memory[finished] == 0).sum())
    failed = np.flatnonzero(flows["state"][back] == state.FAILED)
    times, delivered = np.array(samples).T
    return Results(flows["end_time"][back] / 1e9, failed, times, delivered, counts)


def _started(sim: Sim, transfers: Transfers) -> Sim:
    """Gives each flow a timer at its start."""
    count, g = len(transfers), sim.globals
    sim = _with_more_packets(sim, 8 * count + 2 * engine.SPARE_PACKETS)
    timers, times = sim.packets[:count], 1e9 * transfers.start_seconds
    g["free_head"], g["free_count"] = count, len(sim.packets) - count
    timers["kind"], timers["flow"], timers["time"] = state.TIMER, np.arange(count), times
    places = (times * g["ticks_per_ns"][0]).astype(np.int64) % events.WHEEL_TICKS
    for place in np.unique(places):
        chain = np.flatnonzero(places == place)
        timers["next"][chain], sim.wheel[place] = [*chain[1:], state.NONE], chain[[0, -1]]
    return sim


def _with_more_packets(sim: Sim, count: int) -> Sim:
    more, g, first = np.zeros(count, state.PACKET), sim.globals, len(sim.packets)
    more["next"] = np.append(np.arange(first + 1, first + count), g["free_head"])
    g["free_head"], g["free_count"] = first, g["free_count"] + count
    return sim._replace(packets=np.concatenate([sim.packets, more], dtype=state.PACKET))


def _apply(setup: Setup, sim: Sim, seconds: float) -> None:
    """A slow link's queue holds as much time as a fast one's."""
    fabric, transport, ports = setup.fabric, setup.transport, sim.ports
    links = link_state(fabric, transport, setup.faults, seconds)
    ports["ns_per_byte"], ports["loss"] = 8 / fabric.link_gbps / links.speed, links.loss
    queue_bytes, ports["ecn_min"], ports["ecn_max"] = np.outer(
        transport.queue_sizes(fabric), links.speed
    )
    ports["queue_limit"] = np.maximum(queue_bytes, 2 * transport.packet_bytes)
    sim.globals["route_epoch"] += (ports["withdrawn"] != links.withdrawn).any()
    ports["withdrawn"] = links.withdrawn
    planes = np.arange(fabric.planes)[:, None]
    lit = ~links.dark[fabric.host_uplink(planes, np.arange(fabric.hosts))]
    sim.hosts["live_planes"] = (lit << planes).sum(axis=0)
