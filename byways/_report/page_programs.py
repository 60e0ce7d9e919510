"""Turns a run's programs into the operations, bars and views of HBM that `report.html` draws."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from byways._report.program_file import ProgramRecord
from byways.programs.cost.capacity import peak_range, verdict
from byways.programs.cost.schedule import Operation, Schedule
from byways.programs.cost.unroll import unroll

_PARTS = ("mxu", "memory", "ici", "dcn", "host")  # in the order of `Split`
_MOST_PROGRAMS = 2000
_MOST_BARS_IN_A_PROGRAM = 20_000
_MOST_BARS = 150_000  # once the costliest programs have so many, the others get none
_MOST_PROGRAMS_IN_HBM_VIEW = 8


@dataclass(frozen=True, kw_only=True)
class _Use:
    """How much a program ran. Runs from before programs had ids go by their name."""

    id: str
    name: str
    runs: int
    total_seconds: float


def program_data(
    summary: Mapping[str, Any], events: pa.Table, records: Mapping[str, ProgramRecord]
) -> dict[str, Any]:
    programs = []
    bars = 0
    for use in _uses(events, records)[:_MOST_PROGRAMS]:
        if record := records.get(use.id):
            drawn = _operations(record.schedule) if bars < _MOST_BARS else {}
            bars += len(drawn.get("bars", ()))
            programs.append(asdict(use) | _priced(record) | drawn)
        elif use.name in summary["programs"]:
            programs.append(asdict(use) | _summarised(summary["programs"][use.name]))
    return {"programs": programs, "hbm_views": _hbm_views(summary, records)}


def _uses(events: pa.Table, records: Mapping[str, ProgramRecord]) -> list[_Use]:
    """The costliest first, and last those that were compiled and never ran."""
    runs = events.filter(pc.equal(events["kind"], "compute"))
    ids = runs["program"] if "program" in runs.column_names else pa.repeat("", len(runs))
    lengths_ns = pc.subtract(runs["end_ns"], runs["start_ns"])
    table = pa.table({"id": ids, "name": runs["name"], "ns": lengths_ns})
    totals = table.group_by(["id", "name"]).aggregate([("ns", "sum"), ("ns", "count")])
    uses = [
        _Use(
            id=row["id"], name=row["name"], runs=row["ns_count"], total_seconds=row["ns_sum"] / 1e9
        )
        for row in totals.to_pylist()
    ]
    uses.sort(key=lambda use: (-use.total_seconds, use.name, use.id))
    ran = {use.id for use in uses}
    unused = [record for record in records.values() if record.id not in ran]
    unused.sort(key=lambda record: -record.split.seconds)
    return uses + [_Use(id=each.id, name=each.name, runs=0, total_seconds=0) for each in unused]


def _priced(record: ProgramRecord) -> dict[str, Any]:
    return {
        "split": astuple(record.split),
        "seconds_range": record.seconds_range,
        "bottleneck": record.bottleneck,
        "assumed": record.assumed,
        "unpriced": record.unpriced,
        "outside_measured_ground": record.outside_measured_ground,
    }


def _summarised(program: Mapping[str, Any]) -> dict[str, Any]:
    """The little that `summary.json` knows of a program, for a folder with no more than that."""
    return {
        "split": [program[f"{part}_seconds"] for part in _PARTS],
        "bottleneck": program["bottleneck"],
        "outside_measured_ground": program.get("outside_measured_ground", ()),
        "costliest_ops": program["costliest_ops"],
    }


def _operations(schedule: Schedule) -> dict[str, Any]:
    """Each bar is a row of `bar_columns`, and names its operation by its place in `drawn`."""
    bars = unroll(schedule, _MOST_BARS_IN_A_PROGRAM)
    drawn = {id(bar.operation): bar.operation for bar in bars}
    places = {key: place for place, key in enumerate(drawn)}
    return {
        "operations": _alike_merged(schedule),
        "is_condensed": schedule.is_condensed,
        "drawn": [
            _described(op) | {"name": op.name, "is_loop": bool(op.body)} for op in drawn.values()
        ],
        "bar_columns": ("operation", "start_ns", "end_ns", "runs", "is_wait", "depth"),
        "bars": [
            (
                places[id(bar.operation)],
                round(bar.start_ns),
                round(bar.end_ns),
                bar.runs,
                bar.is_wait,
                bar.depth,
            )
            for bar in bars
        ],
    }


def _described(op: Operation) -> dict[str, Any]:
    """Its amounts are for one run."""
    return {
        "kind": op.kind,
        "category": op.category,
        "lane": op.lane,
        "bound": op.bound,
        "path": op.module_path,
        "phase": op.phase,
        "source": op.source,
        "shapes": op.shapes,
        "seconds": op.seconds,
        "split": astuple(op.split),
        "flops": op.flops,
        "hbm_bytes": op.hbm_bytes,
    }


def _alike_merged(schedule: Schedule) -> list[dict[str, Any]]:
    """The kernels and transfers, each with its `count`. Those of unrolled layers are often one."""
    counts: dict[tuple[tuple[str, Any], ...], float] = defaultdict(float)
    for op in schedule.leaves():
        counts[tuple(_described(op).items())] += op.count
    return [{**dict(fields), "count": count} for fields, count in counts.items() if count]


def _hbm_views(
    summary: Mapping[str, Any], records: Mapping[str, ProgramRecord]
) -> list[dict[str, Any]]:
    """Overflows come first, then the run's peak, and then the largest programs by themselves."""
    capacity_bytes = summary["hbm_capacity_bytes"]
    views = []
    for peak in summary.get("hbm_peaks", ()):
        record = records.get(peak["program"])
        curve = record.memory.profile.curve if record else ()
        views.append({**peak, "curve": list(map(asdict, curve))})
    shown = {view["program"] for view in views}
    others = (record for record in records.values() if record.id not in shown)
    largest = sorted(others, key=lambda record: -record.memory.peak_bytes)
    views += [_alone(record, capacity_bytes) for record in largest[:_MOST_PROGRAMS_IN_HBM_VIEW]]
    return sorted(views, key=lambda view: not view["overflows"])


def _alone(record: ProgramRecord, capacity_bytes: int) -> dict[str, Any]:
    """As an `HbmPeak` with no device. Only this shows a program that `--strict` refused."""
    memory = record.memory
    outcome = verdict(memory.peak_bytes, memory.temporary_bytes, capacity_bytes)
    return {
        "name": record.name,
        "device": None,
        "overflows": outcome == "overflows",
        "needed_bytes": memory.peak_bytes,
        "needed_bytes_range": peak_range(memory.peak_bytes, memory.temporary_bytes),
        **asdict(memory.profile),
    }
