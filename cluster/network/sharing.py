"""Flows in flight, sharing links max-min fairly.

All pieces of a flow advance in step, so a flow has one rate: the fraction of it that is done per
second. Flows that meet on a full link get equal shares of the time of their own busiest links.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from byways.cluster.network.links import Floats, Load


@dataclass(frozen=True)
class Completion:
    """The next flows to arrive whole, if no new flow starts before then."""

    time_ns: int
    flows: tuple[int, ...]


@dataclass(frozen=True)
class _Sending:
    load: Load
    work_left_ns: float  # with the network to itself


@dataclass(frozen=True)
class NetworkState:
    time_ns: float
    sending: Mapping[int, _Sending]
    arrivals_ns: Mapping[int, int]  # flows whose last byte has left
    forecast: Completion | None = None


IDLE = NetworkState(0, {}, {})


def advance(
    state: NetworkState, time_ns: int, new_flows: Mapping[int, Load]
) -> tuple[NetworkState, Completion | None]:
    """Moves to `time_ns`, starts `new_flows`, and forecasts the next completion.

    The flows of the previous forecast are forgotten if its time has come, and no others.
    """
    due = state.forecast.flows if state.forecast and state.forecast.time_ns <= time_ns else ()
    while state.sending and state.time_ns < time_ns:
        state = _step(state, time_ns)
    sending = {flow: left for flow, left in state.sending.items() if flow not in due}
    arrivals_ns = {flow: at for flow, at in state.arrivals_ns.items() if flow not in due}
    for flow, load in new_flows.items():
        if len(load.links):
            sending[flow] = _Sending(load, float(load.busy_seconds.max()) * 1e9)
        else:
            arrivals_ns[flow] = _arrival_ns(time_ns, load)
    state = NetworkState(time_ns, sending, arrivals_ns)
    forecast = _next_completion(state)
    return replace(state, forecast=forecast), forecast


def _next_completion(state: NetworkState) -> Completion | None:
    now_ns = int(state.time_ns)
    while state.sending:
        first_arrival_ns = min(state.arrivals_ns.values(), default=math.inf)
        if state.time_ns >= first_arrival_ns:
            break
        state = _step(state, first_arrival_ns)
    if not state.arrivals_ns:
        return None
    time_ns = max(now_ns, min(state.arrivals_ns.values()))
    return Completion(time_ns, tuple(f for f, at in state.arrivals_ns.items() if at <= time_ns))


def fair_speeds(loads: Sequence[Load]) -> Floats:
    """Each flow's speed, as a fraction of its speed when alone, by progressive filling."""
    flow = np.repeat(np.arange(len(loads)), [len(load.links) for load in loads])
    _, link = np.unique(np.concatenate([load.links for load in loads]), return_inverse=True)
    demand = np.concatenate([load.busy_seconds / load.busy_seconds.max() for load in loads])
    speeds = np.zeros(len(loads))
    spare = np.ones(link.max() + 1)
    growing = np.ones(len(loads), dtype=bool)
    while growing.any():
        pull = np.bincount(link, demand * growing[flow])
        room = np.divide(spare, pull, out=np.full_like(spare, np.inf), where=pull > 0)
        speeds[growing] += room.min()
        spare = np.maximum(spare - room.min() * pull, 0)
        growing[flow[(room <= room.min() * (1 + 1e-9))[link]]] = False
    return speeds


def _step(state: NetworkState, limit_ns: float) -> NetworkState:
    """Runs until a flow has sent its last byte, or until `limit_ns`."""
    speeds = fair_speeds([flow.load for flow in state.sending.values()])
    needed_ns = np.array([flow.work_left_ns for flow in state.sending.values()]) / speeds
    elapsed_ns = min(float(needed_ns.min()), limit_ns - state.time_ns)
    time_ns = min(state.time_ns + elapsed_ns, limit_ns)
    sending, arrivals_ns = {}, dict(state.arrivals_ns)
    for (name, flow), speed, need_ns in zip(state.sending.items(), speeds, needed_ns, strict=True):
        if need_ns <= elapsed_ns + 0.5:
            arrivals_ns[name] = _arrival_ns(time_ns, flow.load)
        else:
            sending[name] = replace(flow, work_left_ns=flow.work_left_ns - speed * elapsed_ns)
    return NetworkState(time_ns, sending, arrivals_ns)


def _arrival_ns(sent_ns: float, load: Load) -> int:
    return round(sent_ns + load.latency_seconds * 1e9)
