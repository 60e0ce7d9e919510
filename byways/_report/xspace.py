"""Turns a capture of the timeline into an `XSpace`, the format that XProf reads.

The names of planes, lines and stats are those of a real TPU's profile, since XProf's tools go by
them. Its times are picoseconds.
"""

import bisect
import json
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from google.protobuf.wrappers_pb2 import UInt64Value

from byways._report.steps import Step, find_steps
from byways.programs.cost.schedule import Operation
from byways.programs.cost.unroll import Bar, bar_count, unroll
from byways.programs.profile_messages import Capture, ProfiledDevice
from byways.programs.protocol.messages import Message, described_type
from byways.programs.timeline.events import Event

MOST_BARS = 100_000  # of operations, on all devices together

_XPLANE_PROTO = "tsl/profiler/protobuf/xplane.proto"
_PS_PER_NS = 1000
_MOST_PS = 2**62
_SCOPE_DEPTH = 8
_CATEGORIES = {  # XProf's names, where they are not an operation's kind
    "matmul": "convolution fusion",
    "convolution": "convolution fusion",
    "pallas": "custom-call",
    "elementwise": "loop fusion",
    "reduction": "input fusion",
    "data movement": "data formatting",
}
_HOST_LINES = {"span": "Annotations", "fault": "Faults", "restart": "Faults"}

Stats = Mapping[str, int | float | str | bytes]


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

    space = described_type((_XPLANE_PROTO,), "tensorflow.profiler.XSpace")()
    space.hostnames.append("byways")
    space.warnings.extend(f"Byways left out {omission}" for omission in omissions)
    for device in capture.devices:
        plane = _Plane(space, f"/device:TPU:{device.id}", origin_ns)
        own = [event for event in events if device.id in event.device_ids]
        _DeviceWriter(plane, capture, steps, bars_in_a_run).write(device, own)
    _write_host(_Plane(space, "/host:CPU", origin_ns), events)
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


class _Plane:
    """Adds lines and events to one plane, and numbers their names."""

    def __init__(self, space: Message, name: str, origin_ns: int) -> None:
        self._plane = space.planes.add(id=len(space.planes), name=name)
        self._origin_ns = origin_ns
        self._lines: dict[str, Message] = {}
        self._stat_ids: dict[str, int] = {}
        self._named: dict[str, int] = {}
        self._stat_id("group_id")  # a plane that lacks it makes XProf look for steps itself

    def describe(self, stats: Stats) -> None:
        self._add_stats(self._plane, stats)

    def new_metadata(self, name: str, display_name: str, stats: Stats) -> int:
        number = len(self._plane.event_metadata) + 1
        metadata = self._plane.event_metadata[number]
        metadata.id = number
        metadata.name = _encodable(name)
        metadata.display_name = _encodable(display_name)
        self._add_stats(metadata, stats)
        return number

    def named(self, name: str) -> int:
        if name not in self._named:
            self._named[name] = self.new_metadata(name, "", {})
        return self._named[name]

    def add(self, line: str, metadata: int, start_ps: int, end_ps: int, stats: Stats) -> None:
        if line not in self._lines:
            number = len(self._lines) + 1
            self._lines[line] = self._plane.lines.add(id=number, display_id=number, name=line)
        events = self._lines[line].events
        event = events.add(metadata_id=metadata, offset_ps=start_ps, duration_ps=end_ps - start_ps)
        self._add_stats(event, stats)

    def add_named(self, line: str, name: str, start_ns: int, end_ns: int, stats: Stats) -> None:
        self.add(line, self.named(name), self.ps(start_ns), self.ps(end_ns), stats)

    def ps(self, time_ns: int) -> int:
        """What began before the profile is cut off at its start."""
        return min(max(time_ns - self._origin_ns, 0) * _PS_PER_NS, _MOST_PS)

    def _stat_id(self, name: str) -> int:
        if name not in self._stat_ids:
            number = self._stat_ids[name] = len(self._stat_ids) + 1
            self._plane.stat_metadata[number].id = number
            self._plane.stat_metadata[number].name = _encodable(name)
        return self._stat_ids[name]

    def _add_stats(self, owner: Message, stats: Stats) -> None:
        for name, value in stats.items():
            stat = owner.stats.add(metadata_id=self._stat_id(name))
            match value:
                case int():
                    stat.int64_value = min(value, 2**63 - 1)
                case float():
                    stat.double_value = value
                case bytes():
                    stat.bytes_value = value
                case str():
                    stat.str_value = _encodable(value)


class _DeviceWriter:
    """Fills one device's plane with steps, programs and their operations."""

    def __init__(
        self, plane: _Plane, capture: Capture, steps: _Steps, bars_in_a_run: Mapping[str, int]
    ) -> None:
        self._plane = plane
        self._schedules = capture.schedules
        self._steps = steps
        self._bars_in_a_run = bars_in_a_run
        self._metadata: dict[tuple[str, str, bool], int] = {}  # by program, name and line

    def write(self, device: ProfiledDevice, events: Sequence[Event]) -> None:
        plane = self._plane
        plane.describe(
            {
                "device_type_string": device.kind,
                "peak_teraflops_per_second": device.peak_flops_per_second / 1e12,
                "peak_hbm_bw_gigabytes_per_second": device.peak_hbm_bytes_per_second / 1e9,
                "devices_alike": device.alike,
                **self._utilization(device, events),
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
        for event in events:
            if not event.program and event.kind in ("transfer", "upload"):
                size = {"bytes": event.size_bytes}
                plane.add_named("Transfers", event.name, event.start_ns, event.end_ns, size)

    def _utilization(self, device: ProfiledDevice, events: Sequence[Event]) -> Stats:
        """What a TPU's counters would tell, from the first program to the last."""
        runs = [e for e in events if e.kind == "compute" and e.program in self._schedules]
        if not runs:
            return {}
        seconds = (max(run.end_ns for run in runs) - runs[0].start_ns) / 1e9
        mxu_seconds = 0.0
        hbm_bytes = 0.0
        for program, count in Counter(run.program for run in runs).items():
            for op in self._schedules[program].leaves():
                mxu_seconds += op.split.mxu_seconds * op.count * count
                hbm_bytes += op.hbm_bytes * op.count * count
        return {
            "matrix_unit_utilization_percent": 100 * mxu_seconds / seconds,
            "hbm_utilization_percent": 100 * hbm_bytes / device.peak_hbm_bytes_per_second / seconds,
        }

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
            return plane.ps(run.start_ns) + round(offset_ns * _PS_PER_NS)

        for bar in bars:
            line = "XLA Ops" if bar.is_on_core else "Async XLA Ops"
            plane.add(line, self._metadata_of(run, bar), ps(bar.start_ns), ps(bar.end_ns), group)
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
    function = run.name.replace("jit_", "jit(", 1) + ")" if run.name[:4] == "jit_" else run.name
    stats: dict[str, int | float | str | bytes] = {
        "program_id": _program_number(run),
        "symbol_id": zlib.crc32(bar.name.encode()) + 1,
        "hlo_category": _category(op),
        "tf_op": "/".join(filter(None, (function, op.scope, op.kind))) + ":",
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


def _write_host(plane: _Plane, events: Sequence[Event]) -> None:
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


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
