"""The table, verdict and plot of `byways compare`."""

import html
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from byways._report.folder import write_result
from byways._report.text import duration, print_table

_TIE = 0.02  # a smaller difference is far within the model's error
_RECOVERY = (
    "INFRASTRUCTURE_RECOVERY_FROM_DISRUPTION",
    "UNPRODUCTIVE_CHECKPOINT_RESTORE_TIME",
    "WASTED_PROGRESS_FROM_DISRUPTION",
    "ELASTIC_SLICE_DOWN",
    "ELASTIC_SCALE_UP",
    "ELASTIC_REINITIALIZATION",
)


@dataclass(frozen=True)
class Row:
    """One case of a comparison, as means over its seeds.

    Goodput and recovery are None unless the script marks steps.
    """

    case: str
    step_seconds: float
    step_range_seconds: float
    simulated_seconds: float
    waiting_fraction: float
    idle_fractions: list[float]
    recovery_seconds: float | None
    goodput: float | None
    usd: float


def row_of(case: str, summaries: Sequence[Mapping[str, Any]]) -> Row:
    steps = [summary["step_seconds"] or summary["simulated_seconds"] for summary in summaries]
    idle = [[1 - part["busy_fraction"] for part in summary["slices"]] for summary in summaries]
    goodputs = [summary["goodput"] for summary in summaries if summary["goodput"]]
    recoveries = [sum(goodput["seconds"][kind] for kind in _RECOVERY) for goodput in goodputs]

    def mean(key: str) -> float:
        return statistics.fmean(summary[key] for summary in summaries)

    return Row(
        case=case,
        step_seconds=statistics.fmean(steps),
        step_range_seconds=max(steps) - min(steps),
        simulated_seconds=mean("simulated_seconds"),
        waiting_fraction=mean("waiting_fraction"),
        idle_fractions=list(map(statistics.fmean, zip(*idle, strict=True))),
        recovery_seconds=statistics.fmean(recoveries) if goodputs else None,
        goodput=statistics.fmean(goodput["fraction"] for goodput in goodputs) if goodputs else None,
        usd=mean("usd"),
    )


def verdicts(rows: Sequence[Row]) -> list[str]:
    """Sets each case against the first."""
    return [_verdict(rows[0], row) for row in rows[1:]]


def _verdict(first: Row, row: Row) -> str:
    noise = max(_TIE * first.step_seconds, first.step_range_seconds, row.step_range_seconds)
    speedup = (first.step_seconds or 1e-9) / (row.step_seconds or 1e-9)
    if abs(row.step_seconds - first.step_seconds) <= noise:
        outcome = f"and {first.case} tie on step time"
    elif speedup > 1:
        outcome = f"steps {speedup:.2f} times as fast as {first.case}"
    else:
        outcome = f"steps {1 / speedup:.2f} times as slowly as {first.case}"
    whole = row.simulated_seconds / (first.simulated_seconds or 1e-9)
    return f"{row.case} {outcome}; its whole run takes {whole:.2f} times as long."


def print_rows(rows: Sequence[Row]) -> None:
    def cells(row: Row) -> list[str]:
        return [
            row.case,
            duration(row.step_seconds),
            f"{row.waiting_fraction:.1%}",
            " ".join(f"{idle:.0%}" for idle in row.idle_fractions),
            "" if row.recovery_seconds is None else f"{row.recovery_seconds:,.1f} s",
            "" if row.goodput is None else f"{row.goodput:.1%}",
            f"{row.usd:,.4g}" if row.usd < 1000 else f"{row.usd:,.0f}",
        ]

    titles = ["case", "step", "waiting on links", "idle by slice", "recovery", "goodput", "USD"]
    print_table(titles, map(cells, rows))
    print(*verdicts(rows), sep="\n")


def write_plot(rows: Sequence[Row], path: Path) -> None:
    """Writes `compare.html` to `path`, or beside it if the user has a file there."""
    from plotly.subplots import make_subplots

    slices = max(len(row.idle_fractions) for row in rows)
    panels: dict[str, list[list[Any]]] = {
        "Step time, s": [[row.step_seconds for row in rows]],
        "Share waiting on links": [[row.waiting_fraction for row in rows]],
        "Idle share of each slice": [
            [dict(enumerate(row.idle_fractions)).get(i) for row in rows] for i in range(slices)
        ],
        "Recovery, s": [[row.recovery_seconds for row in rows]],
        "Goodput": [[row.goodput for row in rows]],
        "Cost, USD": [[row.usd for row in rows]],
    }
    figure = make_subplots(2, 3, subplot_titles=list(panels), shared_yaxes=True)
    cases = [html.escape(row.case, quote=False) for row in rows]  # plotly reads tags in labels
    for index, series in enumerate(panels.values()):
        down, across = divmod(index, 3)
        for number, values in enumerate(series):
            name = f"slice {number}" if len(series) > 1 else ""
            figure.add_bar(
                x=values, y=cases, orientation="h", name=name, row=down + 1, col=across + 1
            )
    figure.update_layout(showlegend=False, template="plotly_white", title="Simulated results")
    figure.update_yaxes(type="category", autorange="reversed")
    figure.update_xaxes(rangemode="nonnegative")
    write_result(path.parent, path.name, figure.to_html().encode(errors="backslashreplace"))
