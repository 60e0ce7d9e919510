"""Compares two runs: their settings, their figures, and the operations behind the step time."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from byways._report.activity import Activity
from byways._report.folder import find_result
from byways._report.goodput import goodput_summary
from byways._report.program_file import ProgramRecord, read_programs
from byways._report.steps import steps_of
from byways._report.summary import SCHEMA, programs_per_step
from byways.cluster.errors import ConfigError
from byways.programs.timeline.events import Event

DIFF_SCHEMA = 1
_ROUNDING = 1e-9  # relative; a smaller difference is no change
_NO_EFFECT_ON_RESULTS = ("ray", "cache")  # sections of the configuration


@dataclass(frozen=True, kw_only=True)
class Run:
    """What `diff` needs of a run's folder."""

    folder: Path
    ending: str | None  # what went wrong, if anything did
    settings: Mapping[str, Any]  # by dotted key
    figures: Mapping[str, float | None]
    goodput_seconds: Mapping[str, float]
    hbm_buffers: Mapping[str, float]  # the bytes at the peak, by role and name
    step_programs: list[dict[str, Any]]  # as in the summary's `steps.programs`
    records: Mapping[str, ProgramRecord]
    costliest_ops: Mapping[str, list[dict[str, Any]]]  # by program name
    is_from_older_release: bool


@dataclass
class _Cost:
    """What some like operations cost the core in one step."""

    seconds: float = 0
    shapes: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class _OperationKey:
    """Matches operations across runs. Shapes may change, and an edit may move lines."""

    program: str
    kind: str
    scope: str
    phase: str


_Costs = dict[_OperationKey, dict[str, _Cost]]  # and then by source line


def read_run(folder: Path) -> Run:
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder; valid is the --out folder of a run")
    path = find_result(folder, "summary.json")
    if not path.exists():
        inner = sorted(folder.glob("*/summary.json"))
        advice = (
            f"did you mean {inner[0].parent}?"
            if inner
            else "valid is the --out folder of one that has ended"
        )
        raise ConfigError(f"{folder} holds no run, as it has no summary.json; {advice}")
    try:
        summary = json.loads(path.read_bytes())
        if (version := summary["schema"]) != SCHEMA:
            raise ConfigError(
                f"{folder} has format {version}, and this Byways reads {SCHEMA}; upgrade it"
            )
        return _run_of(folder, summary)
    except ConfigError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{folder} holds no whole run ({type(error).__name__}: {error}); valid is the --out "
            "folder of one that has ended"
        ) from None


def _run_of(folder: Path, summary: dict[str, Any]) -> Run:
    is_older = "steps" not in summary
    if is_older:
        summary = summary | _steps_found_again(folder, summary)
    goodput = summary["goodput"] or {}
    config = {
        key: part for key, part in summary["config"].items() if key not in _NO_EFFECT_ON_RESULTS
    }
    return Run(
        folder=folder,
        ending=_ending(summary),
        settings={**dict(_flatten(config)), "shapes_only": summary["shapes_only"]},
        figures={
            "step_seconds": summary["step_seconds"],
            "steady_mfu": summary.get("steady_mfu"),
            "hbm_peak_bytes": max(part["hbm_peak_bytes"] for part in summary["slices"]),
            "goodput": goodput.get("fraction"),
            "compile_seconds": summary.get("compile", {}).get("seconds"),
            "simulated_seconds": summary["simulated_seconds"],
        },
        goodput_seconds=goodput.get("seconds", {}),
        hbm_buffers=_hbm_buffers(summary),
        step_programs=summary["steps"]["programs"] if summary["steps"] else [],
        records=read_programs(folder),
        costliest_ops={name: row["costliest_ops"] for name, row in summary["programs"].items()},
        is_from_older_release=is_older,
    )


def _steps_found_again(folder: Path, summary: Mapping[str, Any]) -> dict[str, Any]:
    """An older summary's step time took in the start-up, and so cannot be compared with today's."""
    activity = Activity()
    table = pq.ParquetFile(find_result(folder, "events.parquet"))
    columns = [column.name for column in fields(Event) if column.name in table.schema_arrow.names]
    for batch in table.iter_batches(columns=columns):
        for row in batch.to_pylist():
            activity.add(Event(**row))
    steps = steps_of(activity)
    clock_ns = round(summary["simulated_seconds"] * 1e9)
    return {
        "step_seconds": steps.main.step_seconds if steps else None,
        "steps": {"programs": programs_per_step(steps.main)} if steps else None,
        "goodput": goodput_summary(activity, steps, len(summary["slices"]), clock_ns),
    }


def _hbm_buffers(summary: Mapping[str, Any]) -> dict[str, float]:
    """At the fullest moment, which is an overflow if there was one."""
    peaks = summary.get("hbm_peaks", ())
    sizes: dict[str, float] = defaultdict(int)
    for buffers in max(peaks, key=lambda peak: peak["needed_bytes"])["buffers"] if peaks else ():
        sizes[f"{buffers['role']} {buffers['name']}".strip()] += buffers["size_bytes"]
    return sizes


def _ending(summary: Mapping[str, Any]) -> str | None:
    if summary["fleet_error"]:
        return f"its fleet failed: {summary['fleet_error']}"
    return f"its script exited with {summary['exit_status']}" if summary["exit_status"] else None


def _flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def diff_runs(before: Run, after: Run) -> dict[str, Any]:
    """Plain data, as `--json` prints it. Times of programs and operations are for one step."""
    has_schedules = all(
        row["program"] in run.records for run in (before, after) for row in run.step_programs
    )
    has_buffers = before.hbm_buffers and after.hbm_buffers
    costs = _scheduled_costs if has_schedules else _listed_costs
    operations = _operation_changes(costs(before), costs(after))
    unexplained = None
    old_step, new_step = before.figures["step_seconds"], after.figures["step_seconds"]
    if old_step is not None and new_step is not None and has_schedules:
        unexplained = new_step - old_step - sum(row["change_seconds"] for row in operations)
    return {
        "schema": DIFF_SCHEMA,
        "before": str(before.folder),
        "after": str(after.folder),
        "settings": [
            {"key": key, "before": old, "after": after.settings[key]}
            for key, old in before.settings.items()
            if key in after.settings and old != after.settings[key]
        ],
        "figures": {
            name: {"before": old, "after": after.figures[name]}
            for name, old in before.figures.items()
        },
        "goodput_seconds": _changes("kind", before.goodput_seconds, after.goodput_seconds),
        "hbm_bytes": _changes("buffers", before.hbm_buffers, after.hbm_buffers)
        if has_buffers
        else [],
        "programs": _changes("name", _program_seconds(before), _program_seconds(after)),
        "operations": operations,
        "unexplained_seconds": unexplained,
        "notes": list(_notes(before, after, has_schedules=has_schedules)),
    }


def _notes(before: Run, after: Run, *, has_schedules: bool) -> Iterator[str]:
    for run in (before, after):
        if run.ending:
            yield f"{run.folder} did not end well: {run.ending}."
        if run.is_from_older_release:
            yield (
                f"{run.folder} is from an older Byways. Its steps were found again in its events, "
                "and its prices are that release's."
            )
    if not has_schedules:
        yield (
            "Only each program's costliest operations are compared, with any time that is hidden, "
            "since a run has no programs.jsonl.gz."
        )


def _differs(before: float, after: float) -> bool:
    return abs(after - before) > _ROUNDING * max(abs(before), abs(after))


def _changes(
    title: str, before: Mapping[str, float], after: Mapping[str, float]
) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [
        {title: name, "before": before.get(name, 0), "after": after.get(name, 0)}
        for name in {**before, **after}
        if _differs(before.get(name, 0), after.get(name, 0))
    ]
    return sorted(rows, key=lambda row: -abs(row["after"] - row["before"]))


def _program_seconds(run: Run) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for row in run.step_programs:
        seconds[row["name"]] += row["seconds"]
    return seconds


def _scheduled_costs(run: Run) -> _Costs:
    """A transfer counts for as long as the core waits for it, so that the rows add up."""
    costs: _Costs = defaultdict(lambda: defaultdict(_Cost))
    for row in run.step_programs:
        for op in run.records[row["program"]].schedule.leaves():
            key = _OperationKey(row["name"], op.kind, "/".join(op.module_path), op.phase)
            cost = costs[key][Path(op.source).name]
            cost.seconds += row["runs"] * op.count * op.exposed_seconds
            cost.shapes.add(op.shapes)
    return costs


def _listed_costs(run: Run) -> _Costs:
    costs: _Costs = defaultdict(lambda: defaultdict(_Cost))
    for row in run.step_programs:
        for op in run.costliest_ops.get(row["name"], ()):
            key = _OperationKey(row["name"], op["kind"], scope="", phase="")
            costs[key][Path(op["source"]).name].seconds += row["runs"] * op["seconds"]
    return costs


def _operation_changes(before: _Costs, after: _Costs) -> list[dict[str, Any]]:
    rows = []
    for key in {**before, **after}:
        old, new = before.get(key, {}), after.get(key, {})
        lines = list({**old, **new})
        have_moved = bool(old.keys() - new.keys()) and bool(new.keys() - old.keys())
        for group in [lines] if have_moved else [[line] for line in lines]:
            row = {**vars(key), "before": _total(old, group), "after": _total(new, group)}
            if _differs(row["before"]["seconds"], row["after"]["seconds"]):
                rows.append(
                    row | {"change_seconds": row["after"]["seconds"] - row["before"]["seconds"]}
                )
    return sorted(rows, key=lambda row: -abs(row["change_seconds"]))


def _total(costs: Mapping[str, _Cost], lines: list[str]) -> dict[str, Any]:
    chosen = {line: costs[line] for line in lines if line in costs}
    return {
        "seconds": sum(cost.seconds for cost in chosen.values()),
        "shapes": sorted({shapes for cost in chosen.values() for shapes in cost.shapes if shapes}),
        "sources": sorted(filter(None, chosen)),
    }
