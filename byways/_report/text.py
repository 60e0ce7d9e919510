"""Text for the terminal: durations, tables, and the short account that ends a run."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from byways.cluster.topology import counted
from byways.cluster.units import size_text

_MAX_ROWS = 6
_MAX_NOTES = 4
_FOUND_BY = {
    "annotation": "marked by StepTraceAnnotation",
    "span": "marked by spans",
    "pattern": "found in the order of programs",
}


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:,.2f} {unit}"
    return f"{seconds * 1e6:.1f} us"


def rough_duration(seconds: float) -> str:
    """To two digits, for a figure that is known only within a factor."""
    return f"{float(f'{seconds:.2g}'):,g} s"


def with_range(as_text: Callable[[float], str], figure: float, bounds: Sequence[float]) -> str:
    low, high = map(as_text, bounds)
    return as_text(figure) if low == high else f"{as_text(figure)} ({low} to {high})"


def print_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """To stdout, and as wide as it needs: a cut-off figure would mislead."""
    table = Table(titles[0], box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in titles[1:]:
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=1000).print(table)


def describe_run(summary: Mapping[str, Any]) -> Iterator[RenderableType]:
    if summary["computations"] or summary["transfers"]:
        yield _table(summary)
    busy = ", ".join(f"{part['busy_fraction']:.1%}" for part in summary["slices"])
    yield Text(
        f"Simulated {duration(summary['simulated_seconds'])} "
        f"in {duration(summary['wall_seconds'])} of wall time. Slices busy: {busy}."
    )
    peak_bytes = max(part["hbm_peak_bytes"] for part in summary["slices"])
    if summary["step_seconds"]:
        yield Text(_step(summary))
    peak = with_range(size_text, peak_bytes, summary["hbm_peak_bytes_range"])
    yield Text(f"Peak HBM on a device: {peak}. {summary['bottleneck']}")
    for row in summary["computations"][:1]:
        if outside := summary["programs"].get(row["name"], {}).get("outside_measured_ground"):
            yield Text(f"Outside the measured ground, in {row['name']}: {', '.join(outside)}")
    for warning in summary["hbm_warnings"][:_MAX_NOTES]:
        yield Text(
            f"HBM {warning['verdict']}: {warning['reason'].partition('. ')[0]}", style="yellow"
        )
    yield from _differences_from_tpus(summary)
    yield Text(_compiles(summary))
    yield from _faults(summary)
    if summary["shapes_only"]:
        yield Text(
            f"Shapes only: {counted(summary['skipped_runs'], 'program run')} timed but not "
            f"computed; {counted(summary['zero_reads'], 'read')} returned zeros, not real values.",
            style="yellow",
        )
    for key, title in (("unpriced", "Not priced"), ("assumed", "Assumed")):
        for note in summary[key][:_MAX_NOTES]:
            yield Text(f"{title}: {note}", style="yellow")
        if (more := len(summary[key]) - _MAX_NOTES) > 0:
            yield Text(f"{title}: {more} more, listed in summary.json", style="yellow")


def _step(summary: Mapping[str, Any]) -> str:
    steps = summary["steps"]
    seconds = with_range(duration, summary["step_seconds"], summary["step_seconds_range"])
    found = f"{counted(steps['count'], 'step')} {_FOUND_BY[steps['found_by']]}"
    if steps["steady_count"]:
        text = f"Step: {seconds}, over {steps['steady_count']:,} steady of {found}."
    else:
        text = f"Step: {seconds}, from {found}, with no steady state."
    if summary["steady_mfu"]:
        text += (
            f" MFU: {summary['steady_mfu']:.1%} "
            f"({summary['mfu']:.1%} over the whole run, with recomputation)."
        )
    return text


def _compiles(summary: Mapping[str, Any]) -> str:
    cache = summary["cache"]
    predicted = summary["compile"]
    text = f"Programs compiled: {cache['misses']}; found in the cache: {cache['hits']}."
    if predicted["seconds"]:
        seconds = with_range(rough_duration, predicted["seconds"], predicted["seconds_range"])
        text += f" For TPUs they would take {seconds} to compile"
        text += ", by extrapolation." if predicted["extrapolated"] else "."
    return text


def _differences_from_tpus(summary: Mapping[str, Any]) -> Iterator[Text]:
    refusals = summary["would_fail_on_tpu"]
    for row in refusals[:_MAX_NOTES]:
        where = f"{row['program']} at {row['source']}" if row["source"] else row["program"]
        yield Text(f"Would fail on a TPU: {where}: {row['message'].splitlines()[0]}", style="red")
    if (more := len(refusals) - _MAX_NOTES) > 0:
        yield Text(f"Would fail on a TPU: {more} more, listed in summary.json", style="red")
    if lines := summary["f32_matmuls"]:
        yield Text(
            f"A TPU would multiply f32 in bf16 on {counted(len(lines), 'line')}, first {lines[0]}, "
            "which changes values from the third digit. --strict does so too."
        )
    if flags := summary["ignored_libtpu_flags"]:
        yield Text(f"These flags in LIBTPU_INIT_ARGS change no price: {' '.join(flags)}")


def _faults(summary: Mapping[str, Any]) -> Iterator[Text]:
    for row in summary["faults"][:_MAX_NOTES]:
        detail = f" ({row['detail']})" if "detail" in row else ""
        yield Text(f"At {duration(row['start_seconds'])}, {row['effect']}: {row['fault']}{detail}")
    if (more := len(summary["faults"]) - _MAX_NOTES) > 0:
        yield Text(f"{more} more faults struck; summary.json lists them.")
    for text in summary["unfired_faults"]:
        yield Text(f"This fault never fired: {text}", style="yellow")
    if (goodput := summary["goodput"]) and summary["faults"]:
        shares = {k: s / summary["simulated_seconds"] for k, s in goodput["seconds"].items()}
        yield Text(
            ", ".join(f"{kind} {share:.1%}" for kind, share in shares.items() if share >= 5e-4)
        )
    for reason in summary["unrepeatable_reasons"]:
        yield Text(f"This run will not repeat, since {reason}.", style="yellow")


def _table(summary: Mapping[str, Any]) -> Table:
    table = Table("Simulated time in", box=box.SIMPLE_HEAD)
    for title in ("runs", "mean", "total", "ICI", "DCN"):
        table.add_column(title, justify="right", no_wrap=True)
    for key, prefix in (("computations", ""), ("transfers", ""), ("spans", "span ")):
        # A step's span may time only its dispatch, so the step has a line of its own.
        rows = [row for row in summary[key] if (key, row["name"]) != ("spans", "step")]
        for row in rows[:_MAX_ROWS]:
            total = row["total_seconds"]
            shares = (row["ici_seconds"], row["dcn_seconds"])
            table.add_row(
                Text(prefix + row["name"]),
                f"{row['runs']:,}",
                duration(row["mean_seconds"]),
                duration(total),
                *(f"{seconds / total:.0%}" if seconds else "" for seconds in shares),
            )
        if rest := rows[_MAX_ROWS:]:
            runs, total = (sum(row[name] for row in rest) for name in ("runs", "total_seconds"))
            table.add_row(f"other {key} ({len(rest)})", f"{runs:,}", "", duration(total))
    return table
