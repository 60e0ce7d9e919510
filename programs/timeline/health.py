"""The slices' health in simulated time: what each fault does, and how a slice comes back."""

import bisect
import json
import math
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import simpy

from byways.cluster.config.schema import Config
from byways.cluster.faults import FABRIC_KINDS, Fault
from byways.cluster.network.impairments import SLOWING_KINDS
from byways.cluster.network.links import BYTES_PER_SECOND_PER_GBPS, Links
from byways.cluster.network.torus import Torus, ring_slowdown
from byways.cluster.slice_map import SliceMap
from byways.cluster.topology import Devices
from byways.programs import graph
from byways.programs.graph import Failure
from byways.programs.timeline.corruption import Corruption
from byways.programs.timeline.events import Event, nanoseconds

HOW_TO_BRING_BACK = "give its fault a for=, or set recovery.spare_slices"
CUT_OFF_FOR_GOOD = Failure(
    "FAILED_PRECONDITION",
    "the script keeps retrying, but a network fault that never ends leaves its transfers no path; "
    "give that fault a for=",
)
_NOTABLE_WAIT_SECONDS = 0.2

_Steps = Generator[simpy.Event, Any, None]


@dataclass(frozen=True)
class Resources:
    """What the controller owns that faults act on."""

    slice_map: SliceMap
    memory: "SliceMemory"


class SliceMemory(Protocol):
    """The arrays that each slice holds."""

    def held_bytes(self, slice_index: int) -> int: ...

    def lose_slice(self, slice_index: int) -> None: ...


@dataclass
class _SliceHealth:
    """One virtual slice's outages."""

    outage_ends_ns: list[float] = field(default_factory=list)  # of those in force
    valid_from_epoch: int = 0
    last_cause: str = ""


@dataclass(frozen=True, eq=False)
class _Slowdown:
    """A fault that slows or stalls gangs. It stays with the hardware that it struck."""

    fault: Fault
    factor: float
    physical_slice: int


class Health:
    """Applies faults to the fleet, and says what they have slowed or destroyed.

    The `epoch` rises whenever a slice returns. A job is stamped with it when it is dispatched, so
    its results are lost if one of their slices is down, or has returned since.
    """

    def __init__(
        self,
        env: simpy.Environment,
        config: Config,
        resources: Resources,
        tell_network: Callable[[Fault], None],
        record: Callable[[Event], None],
    ) -> None:
        self._env = env
        self._config = config
        self._fleet = config.hardware
        self._slice_map = resources.slice_map
        self._memory = resources.memory
        self._tell_network = tell_network
        self._record = record
        self._spare_cubes = config.recovery.spare_cubes
        self._slices = [_SliceHealth() for _ in range(self._fleet.slices)]
        self._slowdowns: list[_Slowdown] = []
        self._ici_faults: list[Fault] = []
        self._fabric_heals_seconds = 0.0  # when the last outage that ends does so
        self.flows_cut_off_for_good = 0
        self.corruption = Corruption(env, config, record)
        self.in_force: list[Event] = []
        self.epoch = 0
        self.changed = env.event()  # fires, and is replaced, whenever anything here changes

    def loss(self, slices: Iterable[int], epoch: int) -> Failure | None:
        for index in slices:
            health = self._slices[index]
            if health.outage_ends_ns or epoch < health.valid_from_epoch:
                reason = f"slice {index} was lost to the simulated fault {health.last_cause}"
                return Failure("DATA_LOSS", reason)
        return None

    def failure_of(self, inputs: graph.Inputs) -> Failure | None:
        for job, slices in inputs:
            if failure := job.failure or self.loss(slices, job.epoch):
                return failure
        return None

    def slowdown(self, devices: Devices) -> float:
        """How many times slower a gang runs: it keeps pace with its slowest device."""
        return max((s.factor for s in self._slowdowns if self._hits(s, devices)), default=1)

    def ici_slowdown(self, slices: Iterable[int]) -> float:
        if not self._ici_faults:
            return 1
        tori = (self._torus(index, self._now_seconds) for index in slices)
        return max(ring_slowdown(torus) if torus.failed else 1 for torus in tori)

    def back_ns(self) -> list[float]:
        """When each slice is next up: 0 if it is up now, and infinity if nothing will fix it."""
        return [max(health.outage_ends_ns, default=0) for health in self._slices]

    def strike(self, fault: Fault) -> None:
        """`fault` names one slice, if it needs one, and its time is now."""
        if fault.kind in FABRIC_KINDS:
            self._strike_fabric(fault)
        elif fault.kind == "ici-link-down":
            self._cut_ici_link(fault)
        elif fault.kind in ("straggler", "hot-chip"):
            self._slow(fault, fault.kind, fault.factor, fault.for_seconds)
        elif fault.kind == "corrupt":
            self.corruption.add(fault)
        elif fault.kind == "host-stall":
            self._env.process(self._stall(fault))
        elif fault.kind == "preempt":
            self._env.process(self._preempt(fault))
        else:
            self._lose(fault, self._recover(fault, fault.for_seconds))

    def note_no_path(self) -> None:
        """A flow has run out of retries. If no outage is still to end, the next would too."""
        if self._fabric_heals_seconds < self._now_seconds:
            self.flows_cut_off_for_good += 1

    def _strike_fabric(self, fault: Fault) -> None:
        if fault.kind not in SLOWING_KINDS and fault.end_seconds < math.inf:
            self._fabric_heals_seconds = max(self._fabric_heals_seconds, fault.end_seconds)
        self._tell_network(fault)
        self._note(fault, fault.kind, fault.for_seconds, self._retry_detail(fault))

    def _retry_detail(self, fault: Fault) -> str | None:
        """Explains a stall that is much longer than the outage, or that ends in failure."""
        setup = Links(self._fleet, self._config.network).dcn.setup
        is_on_all_planes = fault.plane is None or setup.fabric.planes == 1
        if fault.kind not in ("nic-down", "dcn-partition") or not is_on_all_planes:
            return None
        *retries, give_up = setup.transport.retry_seconds(setup.fabric)
        opening = f"under {setup.transport.name}, a transfer that it stalls from the start"
        if (index := bisect.bisect_left(retries, fault.for_seconds)) == len(retries):
            return f"{opening} runs out of retries after {give_up:.3g} s, and fails"
        if retries[index] > fault.for_seconds + _NOTABLE_WAIT_SECONDS:
            return f"{opening} waits for its next retry, and resumes after {retries[index]:.3g} s"
        return None

    def _cut_ici_link(self, fault: Fault) -> None:
        """A slice in which some chip cannot reach the others is lost until it can again."""
        index = fault.slice or 0
        self._ici_faults = [f for f in self._ici_faults if f.end_seconds > self._now_seconds]
        self._ici_faults.append(fault)
        self._tell_network(fault)
        self._note(fault, fault.kind, fault.for_seconds)
        if self._torus(index, self._now_seconds).is_connected:
            return
        ends_seconds = sorted(other.end_seconds for other in self._ici_faults)
        healed_seconds = next(end for end in ends_seconds if self._torus(index, end).is_connected)
        self._lose(fault, self._recover(fault, healed_seconds - self._now_seconds))

    def _stall(self, fault: Fault) -> _Steps:
        """Nothing notices a stall until its heartbeats time out, and then the slice is given up."""
        timeout_seconds = self._config.recovery.stall_timeout_seconds
        self._slow(fault, fault.kind, math.inf, min(fault.for_seconds, timeout_seconds))
        if fault.for_seconds > timeout_seconds:
            yield self._env.timeout(max(nanoseconds(timeout_seconds) - 1, 0))
            self._lose(fault, self._recover(fault, fault.for_seconds - timeout_seconds))

    def _preempt(self, fault: Fault) -> _Steps:
        """Suspend-resume: HBM goes to storage within the notice, and comes back with the slice."""
        rate = self._config.network.storage_gbps * BYTES_PER_SECOND_PER_GBPS
        save_seconds = self._memory.held_bytes(fault.slice or 0) / rate
        away_seconds = self._recover(fault, fault.for_seconds)
        if save_seconds <= fault.notice_seconds and away_seconds < math.inf:
            suspended_seconds = fault.notice_seconds + away_seconds + save_seconds
            self._slow(fault, "suspended", math.inf, suspended_seconds)
        else:
            yield self._env.timeout(nanoseconds(fault.notice_seconds))
            self._lose(fault, away_seconds)

    def _recover(self, fault: Fault, repair_seconds: float) -> float:
        """Takes a spare if that is quicker than the repair. Returns how long the slice is away."""
        recovery = self._config.recovery
        slice_seconds = cube_seconds = math.inf
        if self._slice_map.has_spare:
            slice_seconds = max(recovery.provision_seconds, recovery.recompile_seconds)
        if self._spare_cubes and fault.kind == "cube-down":
            cube_seconds = recovery.cube_swap_seconds
        if repair_seconds <= min(slice_seconds, cube_seconds):
            return repair_seconds
        if cube_seconds < slice_seconds:
            self._spare_cubes -= 1
            self._later(repair_seconds, self._restock_cube)
            return cube_seconds
        broken = self._slice_map.move_to_spare(fault.slice or 0)
        self._later(repair_seconds, lambda: self._slice_map.restock(broken))
        self._end_ici_faults(fault.slice or 0)
        return slice_seconds

    def _restock_cube(self) -> None:
        self._spare_cubes += 1

    def _end_ici_faults(self, index: int) -> None:
        """The failed links stay behind with the physical slice."""
        for fault in [fault for fault in self._ici_faults if fault.slice == index]:
            self._ici_faults.remove(fault)
            lasted_seconds = min(fault.for_seconds, self._now_seconds - fault.at_seconds)
            self._tell_network(replace(fault, for_seconds=lasted_seconds))

    def _lose(self, fault: Fault, seconds: float) -> None:
        index = fault.slice or 0
        health = self._slices[index]
        end_ns = self._env.now + (nanoseconds(seconds) if seconds < math.inf else math.inf)
        health.outage_ends_ns.append(end_ns)
        health.last_cause = f"'{fault.text}' at {self._now_seconds:.6g} s"
        self._memory.lose_slice(index)

        def bring_back() -> None:
            health.outage_ends_ns.remove(end_ns)
            self.epoch += 1
            health.valid_from_epoch = self.epoch
            self._memory.lose_slice(index)  # what was dispatched to it meanwhile

        self._later(seconds, bring_back)
        self._note(fault, "slice lost", seconds)

    def _slow(self, fault: Fault, effect: str, factor: float, seconds: float) -> None:
        physical_slice = self._slice_map.physical(fault.slice or 0)
        slowdown = _Slowdown(fault=fault, factor=factor, physical_slice=physical_slice)
        self._slowdowns.append(slowdown)
        self._later(seconds, lambda: self._slowdowns.remove(slowdown))
        self._note(fault, effect, seconds)

    def _hits(self, slowdown: _Slowdown, devices: Devices) -> bool:
        fleet = self._fleet
        fault = slowdown.fault
        index = fault.slice or 0
        if self._slice_map.physical(index) != slowdown.physical_slice:
            return False
        if fault.kind == "preempt":
            return index in map(fleet.slice_of, devices)
        if fault.chip is not None:
            return index * fleet.shape.chips + fault.chip in map(fleet.chip_of, devices)
        return index * fleet.shape.hosts + (fault.host or 0) in map(fleet.host_of, devices)

    def _torus(self, index: int, seconds: float) -> Torus:
        links = Links(self._fleet, self._config.network, faults=tuple(self._ici_faults))
        return links.torus(index, seconds)

    @property
    def _now_seconds(self) -> float:
        return self._env.now / 1e9

    def _later(self, seconds: float, action: Callable[[], None]) -> None:
        def act(_: simpy.Event) -> None:
            action()
            self._announce()

        if seconds < math.inf:
            self._env.timeout(nanoseconds(seconds)).callbacks.append(act)

    def _note(self, fault: Fault, effect: str, seconds: float, detail: str | None = None) -> None:
        """A fault that never ends is recorded as an instant."""
        now_ns = int(self._env.now)
        ends = seconds < math.inf
        labels = {"fault": fault.text, "ends": ends}
        if detail:
            labels["detail"] = detail
        event = Event(
            kind="fault",
            name=effect,
            start_ns=now_ns,
            end_ns=now_ns + nanoseconds(seconds) if ends else now_ns,
            slices=() if fault.slice is None else (fault.slice,),
            labels=json.dumps(labels),
        )
        self._record(event)
        self.in_force.append(event)
        if ends:
            expiry = self._env.timeout(event.end_ns - now_ns)
            expiry.callbacks.append(lambda _: self.in_force.remove(event))
        self._announce()

    def _announce(self) -> None:
        changed = self.changed
        self.changed = self._env.event()
        changed.succeed()
