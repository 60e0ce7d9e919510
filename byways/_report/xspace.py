"""Turns a capture of the timeline into an `XSpace`, the format that XProf reads.

The names of planes, lines and stats are those of a real TPU's profile, since XProf's tools go by
them. Its times are picoseconds.
"""

import bisect
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from google.protobuf.wrappers_pb2 import UInt64Value

from byways._report.event_files import Lanes
from byways._report.steps import Step, find_steps
from byways._report.xplanes import PS_PER_NS, Plane, Stats, new_space
from byways.programs.cost.schedule import Operation
from byways.programs.cost.unroll import Bar, bar_count, unroll
from byways.programs.profile_messages import Capture, ProfiledDevice
from byways.programs.protocol.messages import Message, described_type
from byways.programs.timeline.events import Event

MOST_BARS = 100_000  # of operations, on all devices together

_SCOPE_DEPTH = 8
_LAST_LANE = 7  # any further transfers overlap on it
_CATEGORIES = {  # XProf's names, where they are not an operation's kind
    "matmul": "convolution fusion",
    "convolution": "convolution fusion",
    "pallas": "custom-call",
    "elementwise": "loop fusion",
    "reduction": "input fusion",
    "data movement": "data formatting",
}
# Without this, XProf's FLOPS utilization counts a loop's time twice: as its own, and its body's.
_ENCLOSING = {"Time Scale Multiplier": 0.0}
_HOST_LINES = {"span": "Annotations", "fault": "Faults", "restart": "Faults"}


@dataclass(frozen=True)
class Profile:
    """An `XSpace`, and what had to be left out of it."""

    space: Message
    omissions: tuple[str, ...]


def build_profile(capture: Capture) -> Profile:
    runs = sorted((e for e in capture.events if e.program), key=lambda run: run.start_ns)
    bars_in_a_run = _bars_in_a_run(capture, runs)
    end_ns, omissions = _end_of_room(capture, runs, bars_in_a_run)
    events = [event for event in capture.events if event.end_ns <= end_ns]
    events.sort(key=lambda event: (event.start_ns, -event.end_ns))
    origin_ns = min((run.start_ns for run in runs[:1]), default=capture.start_ns)
    origin_ns = min(origin_ns, capture.start_ns)
    found = find_steps(events)
    steps = _Steps(found.steps if found else ())

    space = new_space()
    space.warnings.extend(f"Byways left out {omission}" for omission in omissions)
    for device in capture.devices:
        plane = Plane(space, f"/device:TPU:{device.id}", origin_ns)
        own = [event for event in events if device.id in event.device_ids]
        _DeviceWriter(plane, capture, steps, bars_in_a_run).write(device, own)
    host = Plane(space, "/host:CPU", origin_ns)
    _write_host(host, events)
    host.describe(_utilization(capture, events))
    _write_programs(Plane(space, "/host:metadata", origin_ns), capture, events)
    return Profile(space, omissions)


def _bars_in_a_run(capture: Capture, runs: Sequence[Event]) -> dict[str, int]:
    """The limit for each program. The longest loops are folded first, and no operation is lost."""
    drawn: Counter[str] = Counter()
    for run in runs:
        if run.program in capture.schedules:
            drawn[run.program] += len(run.device_ids)
    fewest = {id_: bar_count(capture.schedules[id_].operations, unrolled=0) for id_ in drawn}
    most = {id_: bar_count(capture.schedules[id_].operations) for id_ in drawn}

    def limits(common: int) -> dict[str, int]:
        return {id_: max(min(common, most[id_]), fewest[id_]) for id_ in drawn}

    def total(common: int) -> int:
        return sum(limit * drawn[id_] for id_, limit in limits(common).items())

    return limits(bisect.bisect_right(range(MOST_BARS), MOST_BARS, key=total) - 1)


def _end_of_room(
    capture: Capture, runs: Sequence[Event], bars_in_a_run: Mapping[str, int]
) -> tuple[int, tuple[str, ...]]:
    """A profile that is still too large ends early, as one does when a TPU's buffer is full."""
    bars = 0
    for index, run in enumerate(runs):
        bars += bars_in_a_run.get(run.program, 0) * len(run.device_ids)
        if bars > MOST_BARS:
            omission = f"all but the first {index:,} of {len(runs):,} program runs"
            return run.start_ns, (*capture.omissions, omission)
    return capture.end_ns, capture.omissions


class _Steps:
    """The profile's steps. XProf ties an event to one by the stat `group_id`."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self.all = [step for step in steps if not step.failed]

    def group_of(self, event: Event) -> Stats:
        index = bisect.bisect_left(self.all, event.end_ns, key=lambda step: step.end_ns)
        if index < len(self.all) and self.all[index].start_ns < event.end_ns:
            return {"group_id": index}
        return {}


class _DeviceWriter:
    """Fills one device's plane with steps, programs and their operations."""

    def __init__(
        self, plane: Plane, capture: Capture, steps: _Steps, bars_in_a_run: Mapping[str, int]
    ) -> None:
        self._plane = plane
        self._schedules = capture.schedules
        self._steps = steps
        self._bars_in_a_run = bars_in_a_run
        self._metadata: dict[tuple[str, str, bool], int] = {}  # by program, name and line
        self._lanes = Lanes()  # of transfers within programs

    def write(self, device: ProfiledDevice, events: Sequence[Event]) -> None:
        plane = self._plane
        plane.describe(
            {
                "device_type_string": device.kind,
                "peak_teraflops_per_second": device.peak_flops_per_second / 1e12,
                "peak_hbm_bw_gigabytes_per_second": device.peak_hbm_bytes_per_second / 1e9,
                "devices_alike": device.alike,
            }
        )
        groups = {self._steps.group_of(e).get("group_id") for e in events if e.kind == "compute"}
        for index, step in enumerate(self._steps.all):
            if index in groups:
                stats: Stats = {"group_id": index, "step_name": str(step.number)}
                plane.add_named("Steps", str(step.number), step.start_ns, step.end_ns, stats)
        for event in events:
            if event.program:
                self._write_run(event)
        self._write_transfers([event for event in events if event.kind in ("transfer", "upload")])

    def _write_transfers(self, events: Sequence[Event]) -> None:
        """A tree of arrays moves as hundreds of transfers at once, so those become one bar."""
        batches: list[list[Event]] = []
        end_ns = -1
        for event in events:
            if event.start_ns > end_ns:
                batches.append([])
            batches[-1].append(event)
            end_ns = max(end_ns, event.end_ns)
        for batch in batches:
            name = ", ".join(dict.fromkeys(event.name for event in batch))
            stats = {"count": len(batch), "bytes": sum(event.size_bytes for event in batch)}
            end_ns = max(event.end_ns for event in batch)
            self._plane.add_named("Transfers", name, batch[0].start_ns, end_ns, stats)

    def _write_run(self, run: Event) -> None:
        plane = self._plane
        group = self._steps.group_of(run)
        name = f"{run.name}({_program_number(run)})"
        if run.kind == "aborted":
            plane.add_named("XLA Modules", f"aborted {name}", run.start_ns, run.end_ns, {})
            return
        plane.add_named("XLA Modules", name, run.start_ns, run.end_ns, group)
        if run.program not in self._schedules:
            return
        limit = self._bars_in_a_run[run.program]
        duration_ns = run.end_ns - run.start_ns
        bars = unroll(self._schedules[run.program], limit, duration_ns, run.ici_ns, run.dcn_ns)
        bars.sort(key=lambda bar: bar.start_ns)

        def ps(offset_ns: float) -> int:
            return plane.ps(run.start_ns) + round(offset_ns * PS_PER_NS)

        for bar in bars:
            line = "XLA Ops" if bar.is_on_core else "Async XLA Ops"
            start_ps, end_ps = ps(bar.start_ns), ps(bar.end_ns)
            lane = 0 if bar.is_on_core else min(self._lanes.take(start_ps, end_ps), _LAST_LANE)
            stats = {**group, **_ENCLOSING} if bar.operation.body else group
            plane.add(line, self._metadata_of(run, bar), start_ps, end_ps, stats, lane)
        for scope in _scopes(bars):
            metadata = plane.named(scope.name)
            plane.add("Framework Name Scope", metadata, ps(scope.start_ns), ps(scope.end_ns), group)

    def _metadata_of(self, run: Event, bar: Bar) -> int:
        key = (run.program, bar.name, bar.is_on_core)
        if key not in self._metadata:
            stats = _operation_stats(run, bar)
            text = f"%{bar.name} = {bar.operation.shapes}".removesuffix(" = ")
            self._metadata[key] = self._plane.new_metadata(text, bar.name, stats)
        return self._metadata[key]


@dataclass
class _Scope:
    """A stretch in which the core's operations share one name, and all the names around it."""

    name: str
    start_ns: float
    end_ns: float


def _scopes(bars: Sequence[Bar]) -> list[_Scope]:
    """XProf draws these itself only in a profile whose steps it has had to find."""
    leaves = [bar for bar in bars if bar.is_on_core and not bar.operation.body]
    has_phases = any(bar.operation.phase != "forward" for bar in leaves)
    scopes: list[_Scope] = []
    stack: list[_Scope] = []
    for bar in leaves:
        names = bar.operation.module_path[:_SCOPE_DEPTH]
        if has_phases and names:
            names = (bar.operation.phase, *names)
        for depth, name in enumerate(names):
            if depth >= len(stack) or stack[depth].name != name:
                stack[depth:] = [_Scope(name, bar.start_ns, bar.end_ns)]
                scopes.append(stack[depth])
            stack[depth].end_ns = bar.end_ns
        del stack[len(names) :]
    return scopes


def _operation_stats(run: Event, bar: Bar) -> Stats:
    """XProf's tables drop an operation that has no `program_id`, or whose `symbol_id` is 0."""
    op = bar.operation
    hbm_bytes = round(op.hbm_bytes * bar.runs)
    stats: dict[str, int | float | str | bytes] = {
        "program_id": _program_number(run),
        "symbol_id": zlib.crc32(bar.name.encode()) + 1,
        "hlo_category": _category(op),
        "tf_op": f"{_full_name(run, op)}:",
        "flops": round(op.flops * bar.runs),
        "model_flops": round(op.flops * bar.runs),  # in XProf this has the recomputation too
        "bytes_accessed": hbm_bytes,
        "memory_access_breakdown": _hbm_reads(hbm_bytes),
        "bound_by": op.bound,
    }
    if op.source:
        stats["source"] = op.source
    if op.link_bytes:
        stats["link_bytes"] = round(op.link_bytes * bar.runs)
    return stats


def _full_name(run: Event, op: Operation) -> str:
    """As JAX gives it, as in `jit(f)/mlp/tanh`."""
    function = re.sub(r"^jit_(.*)", r"jit(\1)", run.name)
    return "/".join(filter(None, (function, op.scope, op.kind)))


def _category(op: Operation) -> str:
    if op.category in ("collective", "control flow"):
        return "collective-permute" if op.kind == "halo" else op.kind.replace("_", "-")
    return _CATEGORIES.get(op.category, op.category)


def _hbm_reads(size_bytes: int) -> bytes:
    """XProf's `MemoryAccessBreakdown`. A price does not tell reads from writes."""
    size = UInt64Value(value=min(size_bytes, 2**63)).SerializeToString()[1:] or b"\0"  # a varint
    access = b"\x08\x01" + b"\x10\x01" + b"\x18" + size  # a read, of HBM, of this size
    return b"\x0a" + bytes([len(access)]) + access


def _program_number(run: Event) -> int:
    return int(run.program, 16)


def _utilization(capture: Capture, events: Sequence[Event]) -> Stats:
    """What TPUs' counters would tell: the devices' mean, from the first program to the last."""
    runs = [e for e in events if e.kind == "compute" and e.program in capture.schedules]
    if not runs:
        return {}
    alike = {device.id: device.alike for device in capture.devices}
    device_runs: Counter[str] = Counter()
    for run in runs:
        device_runs[run.program] += sum(alike[device] for device in run.device_ids)
    mxu_seconds = 0.0
    hbm_bytes = 0.0
    for program, count in device_runs.items():
        for op in capture.schedules[program].leaves():
            mxu_seconds += op.split.mxu_seconds * op.count * count
            hbm_bytes += op.hbm_bytes * op.count * count
    hbm_seconds = hbm_bytes / capture.devices[0].peak_hbm_bytes_per_second
    seconds = (max(run.end_ns for run in runs) - runs[0].start_ns) / 1e9 * sum(alike.values())
    return {
        "matrix_unit_utilization_percent": 100 * mxu_seconds / seconds,
        "hbm_utilization_percent": 100 * hbm_seconds / seconds,
    }


def _write_programs(plane: Plane, capture: Capture, events: Sequence[Event]) -> None:
    """XProf takes a program's name from its HLO, and shows step times only if that has a gradient.

    So each gets a module of one instruction, named after one of its backward operations if any.
    """
    runs = {event.program: event for event in events if event.program in capture.schedules}
    for program, run in runs.items():
        backward = (op for op in capture.schedules[program].leaves() if op.phase == "backward")
        op_name = next((_full_name(run, op) for op in backward), "")
        token = {"element_type": "TOKEN"}
        only = {"id": 1, "name": "omitted", "opcode": "after-all", "shape": token}
        main = {"id": 1, "name": "main", "root_id": 1, "program_shape": {"result": token}}
        module = {
            "name": run.name,
            "entry_computation_id": 1,
            "host_program_shape": {"result": token},
            "computations": [
                {**main, "instructions": [{**only, "metadata": {"op_name": op_name}}]}
            ],
        }
        hlo = described_type(("xla/service/hlo.proto",), "xla.HloProto")(hlo_module=module)
        number = _program_number(run)
        stats = {"Hlo Proto": hlo.SerializeToString(), "program_id": number}
        plane.new_metadata(f"{run.name}({number})", "", stats, number)


def _write_host(plane: Plane, events: Sequence[Event]) -> None:
    for event in events:
        if event.device_ids or event.program or event.kind in ("metric", "transfer", "upload"):
            continue
        labels = {name: str(value) for name, value in json.loads(event.labels or "{}").items()}
        name = labels.pop("annotation", event.name)
        line = _HOST_LINES.get(event.kind, "Waits")
        plane.add_named(line, name, event.start_ns, event.end_ns, labels)
    dispatches = sorted((e.dispatch_ns, e.name) for e in events if e.dispatch_ns is not None)
    for time_ns, name in dispatches:
        plane.add_named("Dispatches", name, time_ns, time_ns, {})
