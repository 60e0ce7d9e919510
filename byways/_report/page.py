"""Writes `report.html` from a run's `summary.json` and `events.parquet`."""

import importlib.util
import json
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import jinja2
import pyarrow as pa
import pyarrow.parquet as pq

from byways._report.event_files import COLUMNS
from byways._report.folder import describe_write_error, find_result, write_result
from byways._report.page_data import page_data
from byways._report.summary import SCHEMA
from byways._report.text import duration
from byways.cluster.errors import ConfigError
from byways.cluster.units import size_text

_ASSETS = Path(__file__).parent / "assets"
_LISTED_OPS = 12


def write_page(folder: Path) -> Path:
    """Builds the page of the run in `folder` again, and returns its path."""
    summary, events = _read(folder)
    try:
        return write_result(folder, "report.html", _render(summary, events))
    except OSError as error:
        raise ConfigError(describe_write_error(folder, ["report.html"], error)) from None


def render_page(
    summary: Mapping[str, Any], events_parquet: IO[bytes], programs_file: IO[bytes] | None = None
) -> bytes:
    return _render(summary, pq.ParquetFile(events_parquet).read(COLUMNS))


def _render(summary: Mapping[str, Any], events: pa.Table) -> bytes:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"duration": duration, "size": size_text}
    page = environment.from_string((_ASSETS / "report.html").read_text("utf-8")).render(
        run=summary,
        hbm_peak_bytes=max(part["hbm_peak_bytes"] for part in summary["slices"]),
        ops=_costliest_ops(summary),
        data=page_data(summary, events),
        plotly=_plotly_source(),
        script=(_ASSETS / "report.js").read_text("utf-8"),
    )
    return page.encode(errors="backslashreplace")


def _read(folder: Path) -> tuple[dict[str, Any], pa.Table]:
    try:
        summary = json.loads(find_result(folder, "summary.json").read_bytes())
        if (version := summary["schema"]) != SCHEMA:
            raise ConfigError(
                f"{folder} has format {version}, and this Byways reads {SCHEMA}; upgrade it"
            )
        file = pq.ParquetFile(find_result(folder, "events.parquet"))
        return summary, file.read(COLUMNS)
    except ConfigError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"{folder} holds no whole run ({error}); valid is the --out folder of one that has "
            "ended"
        ) from None


def _costliest_ops(summary: Mapping[str, Any]) -> list[dict[str, Any]]:
    ops = [
        {**op, "program": row["name"], "total_seconds": op["seconds"] * row["runs"]}
        for row in summary["computations"]
        for op in summary["programs"].get(row["name"], {}).get("costliest_ops", ())
    ]
    return sorted(ops, key=lambda op: -op["total_seconds"])[:_LISTED_OPS]


def _plotly_source() -> str:
    """Read as a file, since importing plotly takes longer than all the rest."""
    spec = importlib.util.find_spec("plotly")
    assert spec is not None
    return (
        Path(spec.origin or "")
        .with_name("package_data")
        .joinpath("plotly.min.js")
        .read_text("utf-8")
    )
