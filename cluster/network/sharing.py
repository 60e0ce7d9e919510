"""A job's flows in flight, sharing links max-min fairly as faults come and go.

All pieces of a flow advance in step, so a flow has one rate, and stalls if any piece does. Flows
that meet on a full link get equal shares of the time of their own busiest links.
"""

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from byways.cluster.config.schema import Config
from byways.cluster.faults import FABRIC_KINDS, Fault
from byways.cluster.network.fluid import fair_speeds
from byways.cluster.network.impairments import change_times
from byways.cluster.network.links import Links, Load, Traffic
from byways.cluster.network.replay import PacketReplay

NewFlows = Mapping[int, tuple[Traffic, ...]]


@dataclass(frozen=True)
class Completion:
    """The next flows to end, if nothing new starts before then. Some of them may have `failed`."""

    time_ns: int
    flows: tuple[int, ...]
    failed: tuple[int, ...] = ()


@dataclass(frozen=True)
class _Sending:
    """A flow that has bytes left to send."""

    left: float = 1  # the share that is still to send
    stalled_ns: float | None = None  # since when
    retry_ns: float = 0


@dataclass(frozen=True)
class _State:
    """All flows at one moment."""

    time_ns: float
    sending: Mapping[int, _Sending]
    ends: Mapping[int, tuple[int, bool]]  # when each other flow ends, and whether it fails


class SharedNetwork:
    """Owns the links' state and the flows in flight, and forecasts when each flow ends."""

    def __init__(self, config: Config) -> None:
        self._links = Links(config.hardware, config.network, seed=config.seed)
        self._packets = PacketReplay() if config.network.level == "packet" else None
        setup = self._links.dcn.setup
        self._retries_ns = [1e9 * s for s in setup.transport.retry_seconds(setup.fabric)]
        self._changes_ns: list[float] = []
        self._traffic: dict[int, tuple[Traffic, ...]] = {}
        self._loads: dict[int, dict[int, Load]] = {}  # by flow, and by the changes so far
        self._state = _State(0, {}, {})
        self._forecast: Completion | None = None

    def advance(
        self, time_ns: int, new_flows: NewFlows, new_faults: Sequence[Fault] = ()
    ) -> Completion | None:
        """Moves to `time_ns`, starts what is new, and forecasts the next completion.

        The flows of the previous forecast are forgotten if its time has come, and no others.
        """
        state = self._state
        forecast = self._forecast
        due = forecast.flows if forecast and forecast.time_ns <= time_ns else ()
        while state.sending and state.time_ns < time_ns:
            state = self._step(state, time_ns)
        for flow in due:
            del self._traffic[flow], self._loads[flow]
        if new_faults:
            self._add_faults(new_faults)
        if self._packets is not None:
            self._packets.add(self._links, time_ns, new_flows, idle=not self._traffic)
        self._traffic |= new_flows
        self._loads |= {flow: {} for flow in new_flows}
        sending = {flow: own for flow, own in state.sending.items() if flow not in due}
        ends = {flow: end for flow, end in state.ends.items() if flow not in due}
        self._state = _State(time_ns, sending | dict.fromkeys(new_flows, _Sending()), ends)
        self._forecast = self._next_completion(self._state)
        return self._forecast

    def _add_faults(self, faults: Iterable[Fault]) -> None:
        """An ICI fault that is told again, with another length, replaces its earlier self."""
        known = list(self._links.faults)
        for fault in faults:
            if fault.kind not in FABRIC_KINDS:
                known = [f for f in known if replace(f, for_seconds=fault.for_seconds) != fault]
            known.append(fault)
        self._links = links = replace(self._links, faults=tuple(known))
        ici = (f for f in links.faults if f.kind not in FABRIC_KINDS)
        edges = [edge for fault in ici for edge in (fault.at_seconds, fault.end_seconds)]
        edges += change_times(links.dcn.faults, links.dcn.setup.transport)
        self._changes_ns = sorted(1e9 * seconds for seconds in edges)
        self._loads = {flow: {} for flow in self._loads}

    def _next_completion(self, state: _State) -> Completion | None:
        now_ns = int(state.time_ns)
        while True:
            ends = state.ends
            if self._packets is not None:
                ends = {flow: max(end, self._packets.end_of(flow)) for flow, end in ends.items()}
            first_ns = min((end_ns for end_ns, _ in ends.values()), default=math.inf)
            if not state.sending or state.time_ns >= first_ns:
                break
            state = self._step(state, first_ns)
        if not ends:
            return None
        time_ns = max(now_ns, int(first_ns))
        flows = tuple(flow for flow, (end_ns, _) in ends.items() if end_ns <= time_ns)
        return Completion(time_ns, flows, tuple(flow for flow in flows if ends[flow][1]))

    def _step(self, state: _State, limit_ns: float) -> _State:
        """Runs until a flow is all sent, retries or fails, a link changes, or the limit."""
        now_ns = state.time_ns
        epoch = bisect.bisect_right(self._changes_ns, now_ns)
        sending = dict(state.sending)
        ends = dict(state.ends)
        moving = {}
        until_ns = min([limit_ns, *self._changes_ns[epoch : epoch + 1]])
        for flow, own in state.sending.items():
            load = self._load(flow, epoch, now_ns)
            stalled_ns = now_ns if own.stalled_ns is None else own.stalled_ns
            tries = bisect.bisect_right(self._retries_ns, now_ns - stalled_ns + 1)
            if own.retry_ns > now_ns:
                until_ns = min(until_ns, own.retry_ns)
            elif own.stalled_ns is not None and tries == len(self._retries_ns):
                ends[flow] = (round(now_ns), True)
                until_ns = now_ns
                del sending[flow]
            elif load.blocked:
                sending[flow] = _Sending(own.left, stalled_ns, stalled_ns + self._retries_ns[tries])
                until_ns = min(until_ns, sending[flow].retry_ns)
            else:
                moving[flow] = load
        needs_ns = dict(zip(moving, _whole_times_ns(list(moving.values())), strict=True))
        until_ns = min([until_ns, *(now_ns + sending[f].left * ns for f, ns in needs_ns.items())])
        for flow, need_ns in needs_ns.items():
            if now_ns + sending[flow].left * need_ns <= until_ns + 0.5:
                ends[flow] = round(until_ns + moving[flow].latency_seconds * 1e9), False
                del sending[flow]
            else:
                sending[flow] = _Sending(sending[flow].left - (until_ns - now_ns) / need_ns)
        return _State(until_ns, sending, ends)

    def _load(self, flow: int, epoch: int, time_ns: float) -> Load:
        if epoch not in (loads := self._loads[flow]):
            loads[epoch] = self._links.load(
                *self._traffic[flow], seconds=time_ns / 1e9, with_fabric=self._packets is None
            )
        return loads[epoch]


def _whole_times_ns(loads: list[Load]) -> list[float]:
    """How long each whole flow would take at its present rate."""
    alone = np.array([load.busy_seconds.max(initial=0) for load in loads]) * 1e9
    if np.count_nonzero(alone) > 1:
        flows = np.repeat(np.arange(len(loads)), [len(load.links) for load in loads])
        _, links = np.unique(np.concatenate([load.links for load in loads]), return_inverse=True)
        demands = np.concatenate([load.busy_seconds for load in loads]) * 1e9 / alone[flows]
        alone /= np.maximum(fair_speeds(flows, links, demands, len(loads)), 1e-30)
    times_ns: list[float] = alone.tolist()
    return times_ns
