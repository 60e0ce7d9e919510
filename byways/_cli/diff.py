"""`byways diff`."""

import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from byways._report.text import duration, print_table, rough_duration
from byways.cluster.errors import ConfigError
from byways.cluster.units import size_text

if TYPE_CHECKING:
    from byways._report.diff import Run

_MOST_ROWS = 10
_PERCENT = re.compile(r"\s*\+?(\d+\.?\d*|\.\d+)\s*%\s*|\s*0\s*")
_ROUNDING = 1e-9


def _percent_text(share: float) -> str:
    return f"{share:.1%}"


_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "step_seconds": ("step", duration),
    "steady_mfu": ("MFU", _percent_text),
    "hbm_peak_bytes": ("peak HBM", size_text),
    "goodput": ("goodput", _percent_text),
    "compile_seconds": ("compiling", rough_duration),
    "simulated_seconds": ("whole run", duration),
}
_SHARES = ("steady_mfu", "goodput")  # their changes are in points


@dataclass(frozen=True)
class _Threshold:
    """How much worse one figure may get."""

    option: str
    figure: str
    most: float

    def breach(self, before: "Run", after: "Run") -> str | None:
        title = _FIGURES[self.figure][0]
        old, new = before.figures[self.figure], after.figures[self.figure]
        if not old:
            raise ConfigError(f"{self.option}: {before.folder} has no {title} to compare with")
        if new is None:
            return f"{after.folder} has no {title}"
        worse = old - new if self.figure in _SHARES else new / old - 1
        if worse <= self.most + _ROUNDING:
            return None
        change = _change(self.figure, old, new)
        return f"{title} changed by {change}, and {self.option} is {100 * self.most:g}%"


def diff(
    before: Annotated[Path, typer.Argument(metavar="BEFORE", help="A run's --out folder.")],
    after: Annotated[Path, typer.Argument(metavar="AFTER", help="Another's.")],
    max_step_increase: Annotated[
        str | None, typer.Option(metavar="N%", help="Exit 1 if the step is slower by more.")
    ] = None,
    max_hbm_increase: Annotated[
        str | None, typer.Option(metavar="N%", help="Exit 1 if peak HBM is larger by more.")
    ] = None,
    max_goodput_drop: Annotated[
        str | None, typer.Option(metavar="N%", help="Exit 1 if goodput falls by more points.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every change as JSON.")] = False,
) -> None:
    """Say what changed between two runs, and which operations account for it."""
    given = [
        ("--max-step-increase", "step_seconds", max_step_increase),
        ("--max-hbm-increase", "hbm_peak_bytes", max_hbm_increase),
        ("--max-goodput-drop", "goodput", max_goodput_drop),
    ]
    thresholds = [
        _Threshold(option, figure, most=_share(option, text))
        for option, figure, text in given
        if text is not None
    ]
    from byways._report.diff import diff_runs, read_run

    old, new = read_run(before), read_run(after)
    breaches = [text for threshold in thresholds if (text := threshold.breach(old, new))]
    if thresholds and new.ending:  # a run that overflows HBM may well have the smaller figures
        breaches.append(f"{after} did not end well: {new.ending}")
    changes = diff_runs(old, new)
    if as_json:
        print(json.dumps(changes | {"breaches": breaches}, indent=2))
    else:
        _print(changes)
    for breach in breaches:
        print(f"byways: {breach}", file=sys.stderr)
    if breaches:
        raise typer.Exit(1)


def _share(option: str, text: str) -> float:
    """A bare 2 might mean 2% or twice, so the sign is required."""
    if (match := _PERCENT.fullmatch(text)) is None:
        raise ConfigError(f"{option} {text}: valid is a percentage with its sign, such as 2%")
    return float(match[1] or 0) / 100


def _print(changes: Mapping[str, Any]) -> None:
    for row in changes["settings"]:
        print(f"{row['key']}: {json.dumps(row['before'])} -> {json.dumps(row['after'])}")
    if changes["settings"]:
        print()
    tables = {
        "": _figure_rows(changes["figures"]),
        "Program, in a step": _program_rows(changes),
        "Operation, in a step": _operation_rows(changes),
        "HBM, at the peak": _hbm_rows(changes),
        "Badput, in the run": _badput_rows(changes),
    }
    for title, found in tables.items():
        if rows := list(found):
            print_table([title, "before", "after", "change"], rows)
            print()
    for note in changes["notes"]:
        print(note)


def _program_rows(changes: Mapping[str, Any]) -> Iterator[list[str]]:
    for row in changes["programs"][:_MOST_ROWS]:
        yield _row(row["name"], row["before"], row["after"])


def _hbm_rows(changes: Mapping[str, Any]) -> Iterator[list[str]]:
    for row in changes["hbm_bytes"][:_MOST_ROWS]:
        yield _row(row["buffers"], row["before"], row["after"], as_text=size_text)


def _badput_rows(changes: Mapping[str, Any]) -> Iterator[list[str]]:
    least_seconds = 0.01 * max(changes["figures"]["simulated_seconds"].values())
    for row in changes["goodput_seconds"]:
        if row["kind"] != "GOODPUT" and abs(row["after"] - row["before"]) >= least_seconds:
            yield _row(row["kind"], row["before"], row["after"])


def _figure_rows(figures: Mapping[str, Any]) -> Iterator[list[str]]:
    for name, (title, as_text) in _FIGURES.items():
        old, new = figures[name]["before"], figures[name]["after"]
        cells = ["none" if value is None else as_text(value) for value in (old, new)]
        yield [title, *cells, "" if None in (old, new) else _change(name, old, new)]


def _change(figure: str, old: float, new: float) -> str:
    if abs(new - old) <= _ROUNDING * old:
        return "none"
    if figure in _SHARES:
        return f"{100 * (new - old):+.2f} points"
    return f"{new / old - 1:+.2%}" if old else ""


def _operation_rows(changes: Mapping[str, Any]) -> Iterator[list[str]]:
    operations = changes["operations"]
    for row in operations[:_MOST_ROWS]:
        yield _row(_describe(row), row["before"]["seconds"], row["after"]["seconds"])
    if rest := operations[_MOST_ROWS:]:
        yield [f"{len(rest)} more", "", "", _signed(sum(row["change_seconds"] for row in rest))]
    if abs(changes["unexplained_seconds"] or 0) >= 1e-7:
        title = "other: the script, transfers, faults, overlap"
        yield [title, "", "", _signed(changes["unexplained_seconds"])]


def _describe(row: Mapping[str, Any]) -> str:
    sources = row["after"]["sources"] or row["before"]["sources"]
    text = f"{row['program']}: {row['kind']}"
    if row["phase"] in ("backward", "recomputed"):
        text += f" ({row['phase']})"
    if row["scope"]:
        text += f" in {row['scope']}"
    if sources:
        text += f" at {sources[0]}" + (f" and {len(sources) - 1} more" if sources[1:] else "")
    return text


def _row(
    title: str, old: float, new: float, as_text: Callable[[float], str] = duration
) -> list[str]:
    cells = [as_text(amount) if amount else "none" for amount in (old, new)]
    return [title, *cells, _signed(new - old, as_text)]


def _signed(amount: float, as_text: Callable[[float], str] = duration) -> str:
    return ("-" if amount < 0 else "+") + as_text(abs(amount))
