"""The short table that ends a run."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from byways.cluster.topology import counted

_MAX_ROWS = 6
_MAX_NOTES = 4


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:,.2f} {unit}"
    return f"{seconds * 1e6:.1f} us"


def describe_run(summary: Mapping[str, Any]) -> Iterator[RenderableType]:
    if summary["computations"] or summary["transfers"]:
        yield _table(summary)
    busy = ", ".join(f"{part['busy_fraction']:.1%}" for part in summary["slices"])
    yield Text(
        f"Simulated {duration(summary['simulated_seconds'])} "
        f"in {duration(summary['wall_seconds'])} of wall time. Slices busy: {busy}."
    )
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


def _table(summary: Mapping[str, Any]) -> Table:
    table = Table("Simulated time in", box=box.SIMPLE_HEAD)
    for title in ("runs", "mean", "total", "ICI", "DCN"):
        table.add_column(title, justify="right", no_wrap=True)
    for key, prefix in (("computations", ""), ("transfers", ""), ("spans", "span ")):
        rows = summary[key]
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
            table.add_row(f"{len(rest)} other {key}", f"{runs:,}", "", duration(total))
    return table
