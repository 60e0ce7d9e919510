"""Writes `report.html` from a run's summary, events and programs.

The page is one file. Jinja fills in its figures, and the modules in `assets/` draw the rest.
"""

import base64
import importlib.util
import json
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import jinja2
import pyarrow as pa
import pyarrow.parquet as pq

from byways._report.folder import describe_write_error, find_result, write_result
from byways._report.page_data import packed, timeline_data
from byways._report.page_programs import program_data
from byways._report.program_file import ProgramRecord, parse_programs, read_programs
from byways._report.summary import SCHEMA
from byways._report.text import duration, rough_duration
from byways.cluster.errors import ConfigError
from byways.cluster.slice_names import parse_slice
from byways.cluster.units import size_text

_ASSETS = Path(__file__).parent / "assets"


def write_page(folder: Path) -> Path:
    """Builds the page of the run in `folder` again, and returns its path."""
    summary, events = _read(folder)
    page = _render(summary, events, read_programs(folder))
    try:
        return write_result(folder, "report.html", page)
    except OSError as error:
        raise ConfigError(describe_write_error(folder, ["report.html"], error)) from None


def render_page(
    summary: Mapping[str, Any], events_parquet: IO[bytes], programs_file: IO[bytes] | None
) -> bytes:
    events = pq.ParquetFile(events_parquet).read()
    programs = parse_programs(programs_file) if programs_file else {}
    return _render(summary, events, programs)


def _render(
    summary: Mapping[str, Any], events: pa.Table, programs: Mapping[str, ProgramRecord]
) -> bytes:
    data = {
        "device": _device(summary),
        "goodput": summary["goodput"],
        **timeline_data(summary, events),
        **program_data(summary, events, programs),
    }
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"duration": duration, "rough": rough_duration, "size": size_text}
    page = environment.from_string((_ASSETS / "report.html").read_text("utf-8")).render(
        run=summary,
        hbm_peak_bytes=max(part["hbm_peak_bytes"] for part in summary["slices"]),
        overflow=next((view for view in data["hbm_views"] if view["overflows"]), None),
        style=(_ASSETS / "report.css").read_text("utf-8"),
        data=packed(json.dumps(data).encode()),
        plotly=_plotly_source(),
        modules={path.name: _data_url(path) for path in sorted(_ASSETS.glob("*.js"))},
    )
    return page.encode(errors="backslashreplace")


def _read(folder: Path) -> tuple[dict[str, Any], pa.Table]:
    try:
        summary = json.loads(find_result(folder, "summary.json").read_bytes())
        if (version := summary["schema"]) != SCHEMA:
            raise ConfigError(
                f"{folder} has format {version}, and this Byways reads {SCHEMA}; upgrade it"
            )
        return summary, pq.ParquetFile(find_result(folder, "events.parquet")).read()
    except ConfigError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"{folder} holds no whole run ({error}); valid is the --out folder of one that has "
            "ended"
        ) from None


def _device(summary: Mapping[str, Any]) -> dict[str, Any]:
    """One device's published limits."""
    shape = parse_slice(summary["config"]["fleet"]["tpu"])
    chip = shape.chip
    return {
        "per_slice": shape.devices,
        "bf16_flops_per_second": chip.matmul_flops_per_second("bfloat16"),
        "int8_flops_per_second": chip.matmul_flops_per_second("int8"),
        "hbm_bytes_per_second": chip.hbm_bytes_per_second / chip.devices,
        "hbm_bytes": summary["hbm_capacity_bytes"],
    }


def _data_url(module: Path) -> str:
    return f"data:text/javascript;base64,{base64.b64encode(module.read_bytes()).decode()}"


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
