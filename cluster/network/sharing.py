"""The network as a job's timeline sees it: flows start, and it says which end next."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from byways.cluster.config.schema import Config
from byways.cluster.faults import FABRIC_KINDS, Fault
from byways.cluster.network.in_flight import InFlight
from byways.cluster.network.links import Links, Traffic
from byways.cluster.network.replay import PacketReplay

NewFlows = Mapping[int, tuple[Traffic, ...]]  # by number; a flow that is given no traffic stops

_MOST_FORECASTS = 4096


@dataclass(frozen=True)
class Completion:
    """The next flows to end, if nothing new starts before then. Some of them may have `failed`."""

    time_ns: int
    flows: tuple[int, ...]
    failed: tuple[int, ...] = ()

    def shifted(self, delay_ns: int, numbers: int) -> "Completion":
        return Completion(
            time_ns=self.time_ns + delay_ns,
            flows=tuple(flow + numbers for flow in self.flows),
            failed=tuple(flow + numbers for flow in self.failed),
        )


@dataclass(frozen=True)
class _Change:
    """The flows that end or are cancelled at one moment, and those that start."""

    time_ns: int
    ended: frozenset[int]
    started: NewFlows


@dataclass
class _Burst:
    """What has happened since the network was last idle."""

    start_ns: int = 0
    first_flow: int = 0
    flows: set[int] = field(default_factory=set)  # that have not ended
    unplayed: list[_Change] = field(default_factory=list)  # that the engine has yet to hear of
    history: bytes = b""  # a hash of the changes, with times and numbers counted from its own

    def add(self, change: _Change) -> None:
        self.flows -= change.ended
        self.flows |= change.started.keys()
        self.unplayed.append(change)
        ended = sorted(flow - self.first_flow for flow in change.ended)
        digest = hashlib.sha256(
            self.history + repr((change.time_ns - self.start_ns, ended)).encode()
        )
        for flow, parts in change.started.items():
            for part in parts:
                memories = (part.from_host_memory, part.to_host_memory)
                digest.update(repr((flow - self.first_flow, memories, len(part.sources))).encode())
                for column in (part.sources, part.destinations, part.size_bytes):
                    digest.update(column.tobytes())
        self.history = digest.digest()


class SharedNetwork:
    """Owns the links' state and the flows in flight, and forecasts when each flow ends.

    A job's loop sends the same at the same moments of every step. So while the links stay as they
    are, a forecast is kept under its burst's history, and the engine runs only for a new history.
    """

    def __init__(self, config: Config) -> None:
        self._links = Links(config.hardware, config.network, seed=config.seed)
        self._packets = PacketReplay() if config.network.level == "packet" else None
        self._in_flight = InFlight(self._links, with_fabric=self._packets is None)
        self._burst = _Burst()
        self._known_forecasts: dict[tuple[int, bytes], Completion] = {}
        self._forecast: Completion | None = None

    def advance(
        self, time_ns: int, new_flows: NewFlows, new_faults: Sequence[Fault] = ()
    ) -> Completion | None:
        """Moves to `time_ns`, starts or stops what is new, and forecasts the next completion.

        The flows of the previous forecast are forgotten if its time has come, and no others.
        """
        forecast = self._forecast
        due = forecast.flows if forecast and forecast.time_ns <= time_ns else ()
        started = {flow: traffic for flow, traffic in new_flows.items() if traffic}
        ended = frozenset(due) | (new_flows.keys() - started.keys())
        is_idle = self._burst.flows <= ended
        if is_idle:
            self._in_flight.clear()
            self._burst = _Burst(start_ns=time_ns, first_flow=min(started, default=0))
            ended = frozenset()
        self._burst.add(_Change(time_ns=time_ns, ended=frozenset(ended), started=started))
        if new_faults:
            self._add_faults(new_faults)
        if self._packets is not None:
            self._packets.add(self._links, time_ns, new_flows, idle=is_idle)
        self._forecast = self._recall_or_forecast(time_ns) if self._burst.flows else None
        return self._forecast

    def _add_faults(self, faults: Iterable[Fault]) -> None:
        """An ICI fault that is told again, with another length, replaces its earlier self."""
        self._catch_up()
        known = list(self._links.faults)
        for fault in faults:
            if fault.kind not in FABRIC_KINDS:
                known = [f for f in known if replace(f, for_seconds=fault.for_seconds) != fault]
            known.append(fault)
        self._links = replace(self._links, faults=tuple(known))
        self._in_flight.use(self._links)
        self._known_forecasts.clear()

    def _catch_up(self) -> None:
        for change in self._burst.unplayed:
            self._in_flight.change(change.time_ns / 1e9, change.ended, change.started)
        self._burst.unplayed.clear()

    def _recall_or_forecast(self, now_ns: int) -> Completion:
        burst = self._burst
        link_changes = self._in_flight.changes_by(burst.start_ns / 1e9)
        key = (link_changes, burst.history)

        def links_hold_until(completion: Completion) -> bool:
            return self._in_flight.changes_by(completion.time_ns / 1e9) == link_changes

        if known := self._known_forecasts.get(key):
            recalled = known.shifted(burst.start_ns, burst.first_flow)
            if links_hold_until(recalled):
                return recalled
        completion = self._next_completion(now_ns)
        if self._packets is None and links_hold_until(completion):
            if len(self._known_forecasts) == _MOST_FORECASTS:
                self._known_forecasts.clear()
            self._known_forecasts[key] = completion.shifted(-burst.start_ns, -burst.first_flow)
        return completion

    def _next_completion(self, now_ns: int) -> Completion:
        self._catch_up()
        for seconds, ends in self._in_flight.forecast():
            if self._packets is not None:
                ends = {flow: max(end, self._packets.end_of(flow)) for flow, end in ends.items()}
            first_ns = min((end.time_ns for end in ends.values()), default=math.inf)
            if 1e9 * seconds >= first_ns:
                break
        time_ns = max(now_ns, int(first_ns))
        flows = tuple(sorted(flow for flow, end in ends.items() if end.time_ns <= time_ns))
        return Completion(time_ns, flows, tuple(flow for flow in flows if ends[flow].failed))
