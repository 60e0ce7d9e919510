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
    ordered = transfers.reordered(order)
    sim = _started(build(setup, ordered), ordered)
    world = sim.world
    changes = [0.0, *change_times(setup.faults, setup.transport), math.inf]
    now_ns = 0.0
    samples = [(0.0, 0.0)]
    while world["unfinished"][0]:
        while 1e9 * changes[0] <= now_ns:
            _apply_faults(setup, sim, changes.pop(0))
        step_ns = max(_SAMPLE_RTTS * world["network_rtt"][0], now_ns / _SAMPLES_PER_DOUBLING)
        now_ns = min(now_ns + step_ns, 1e9 * changes[0])
        engine.run(sim, now_ns)
        while world["free_count"][0] < engine.SPARE_PACKETS:
            sim = _with_more_packets(sim, len(sim.packets))
            engine.run(sim, now_ns)
        samples.append((now_ns / 1e9, float(world["delivered_bytes"][0])))
    return _results(sim, np.argsort(order), samples)


def _results(sim: Sim, original_order: np.ndarray, samples: list[tuple[float, float]]) -> Results:
    world = sim.world[0]
    flows = sim.flows
    finished = np.repeat(flows["state"] == state.DONE, flows["packets"])
    counts = {name: int(world[name]) for name in _COUNTS}
    counts["last_drop_ns"] = int(world["last_drop_time"])
    counts["misplaced"] = int((sim.memory > 1).sum() + (sim.memory[finished] == 0).sum())
    failed = np.flatnonzero(flows["state"][original_order] == state.FAILED)
    times, delivered = np.array(samples).T
    return Results(
        end_seconds=flows["end_time"][original_order] / 1e9,
        failed=failed,
        sample_seconds=times,
        delivered_bytes=delivered,
        counts=counts,
    )


def _started(sim: Sim, transfers: Transfers) -> Sim:
    """Gives each flow a timer at its start."""
    count = len(transfers)
    world = sim.world
    sim = _with_more_packets(sim, 8 * count + 2 * engine.SPARE_PACKETS)
    timers = sim.packets[:count]
    times = 1e9 * transfers.start_seconds
    world["free_head"] = count
    world["free_count"] = len(sim.packets) - count
    timers["kind"] = state.TIMER
    timers["flow"] = np.arange(count)
    timers["time"] = times
    places = (times * world["ticks_per_ns"][0]).astype(np.int64) % events.WHEEL_TICKS
    for place in np.unique(places):
        chain = np.flatnonzero(places == place)
        timers["next"][chain] = [*chain[1:], state.NONE]
        sim.wheel[place] = chain[[0, -1]]
    return sim


def _with_more_packets(sim: Sim, count: int) -> Sim:
    more = np.zeros(count, state.PACKET)
    world = sim.world
    first = len(sim.packets)
    more["next"] = np.append(np.arange(first + 1, first + count), world["free_head"])
    world["free_head"] = first
    world["free_count"] += count
    return sim._replace(packets=np.concatenate([sim.packets, more], dtype=state.PACKET))


def _apply_faults(setup: Setup, sim: Sim, seconds: float) -> None:
    """Sets the ports to the links' state. A slow link's queue holds as much time as any other."""
    fabric = setup.fabric
    transport = setup.transport
    ports = sim.ports
    links = link_state(fabric, transport, setup.faults, seconds)
    ports["ns_per_byte"] = 8 / fabric.link_gbps / links.speed
    ports["loss"] = links.loss
    queue_bytes, ports["ecn_min"], ports["ecn_max"] = np.outer(
        transport.queue_sizes(fabric), links.speed
    )
    ports["queue_limit"] = np.maximum(queue_bytes, 2 * transport.packet_bytes)
    if (ports["withdrawn"] != links.withdrawn).any():
        sim.world["route_epoch"] += 1
    ports["withdrawn"] = links.withdrawn
    planes = np.arange(fabric.planes)[:, None]
    lit = ~links.dark[fabric.host_uplink(planes, np.arange(fabric.hosts))]
    sim.hosts["live_planes"] = (lit << planes).sum(axis=0)
