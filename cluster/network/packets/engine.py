"""The event loop."""

import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from byways.cluster.network.packets import events, paths, ports, receiver, sender
from byways.cluster.network.packets.state import (
    DATA,
    NONE,
    PAUSE,
    PORT_FREE,
    PROBE,
    TIMER,
    TRIMMED,
    Sim,
    compiled,
)

SPARE_PACKETS = 4 * paths.SWEEP_PROBES  # more than one event can allocate


@compiled
def _handle(sim: Sim, index: int) -> None:
    packet = sim.packets[index]
    kind = packet.kind
    link = packet.link
    if kind == TIMER:
        sender.on_timer(sim, index)
        return
    port = sim.ports[link]
    if kind == PORT_FREE:
        events.release(sim, index)
        port.waking = 0
        sent = ports.serve(sim, link)
        if port.host != NONE and (sent or sender.send_next(sim, link)):
            ports.wake(sim, link)
    elif kind >= PAUSE:
        events.release(sim, index)
        port.paused = kind == PAUSE
        ports.wake(sim, link)
    elif port.switch != NONE:
        ports.forward(sim, index, port.switch)
    elif kind in (DATA, TRIMMED, PROBE):
        receiver.receive(sim, index)
    else:
        sender.on_answer(sim, packet)
        events.release(sim, index)


@compiled
def _run_tick(sim: Sim) -> float:
    """Handles the events in this tick's place. Returns the first's time, even on a later lap."""
    world = sim.world[0]
    place = world.tick & (events.WHEEL_TICKS - 1)
    soonest = math.inf
    later = NONE  # the head of a list of those for later laps
    while sim.wheel[place, 0] != NONE and world.free_count >= SPARE_PACKETS:
        index = sim.wheel[place, 0]
        packet = sim.packets[index]
        sim.wheel[place, 0] = packet.next
        soonest = min(soonest, packet.time)
        if int(packet.time * world.ticks_per_ns) > world.tick:
            packet.next = later
            later = index
        else:
            world.now = packet.time
            _handle(sim, index)
    while later != NONE:
        index = later
        later = sim.packets[index].next
        events.schedule(sim, index, sim.packets[index].time)
    return soonest


def _compile(sources: str) -> Callable[[Sim, float], None]:
    """Numba's cache notices edits to this file alone, so the closure holds a hash of them all."""

    def run(sim: Sim, until: float) -> None:
        """Runs until then, or until all flows end or the pool of packets is nearly empty."""
        world = sim.world[0]
        last_tick = int(until * world.ticks_per_ns)
        lap_end = world.tick + events.WHEEL_TICKS
        soonest = math.inf
        while world.tick < last_tick and world.unfinished and len(sources):
            soonest = min(soonest, _run_tick(sim))
            if world.free_count < SPARE_PACKETS:
                return
            world.tick += 1
            if (
                world.tick == lap_end
            ):  # after a lap in which nothing was due, skip to the next event
                world.tick = max(world.tick, min(int(soonest * world.ticks_per_ns), last_tick))
                lap_end = world.tick + events.WHEEL_TICKS
                soonest = math.inf

    jit: Any = numba.njit
    result: Callable[[Sim, float], None] = jit(run, cache=True, nogil=True, error_model="numpy")
    return result


_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
run = _compile(hashlib.sha256(_SOURCES).hexdigest())
