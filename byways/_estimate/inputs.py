"""Reads workloads from YAML files and from tables."""

import difflib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from byways._estimate.custom_chip import make_fleet
from byways._estimate.workload import Task, Workload
from byways.cluster.config.loader import read_yaml
from byways.cluster.config.section import Section, validated
from byways.cluster.config.tables import Record, read_records, settings_in, warn_of_ignored_columns
from byways.cluster.errors import ConfigError, located
from byways.cluster.units import IN_SECONDS
from byways.programs.models.architecture import AXES, PRESETS, Architecture, Recipe, TensorName

_DIMENSIONS = ("layers", "d_model", "heads", "kv_heads", "head_dim", "d_ff", "vocab")
_SURELY_A_TYPO = 0.85  # how alike an unknown column and a known one must be, from 0 to 1


def _split_names(value: Any) -> Any:
    """Names may also share one string, as in `q k v` or `q, k, v`."""
    if not isinstance(value, list):
        return value
    return " ".join(map(str, value)).replace(",", " ").split()


_Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
_Names = Annotated[tuple[TensorName, ...], BeforeValidator(_split_names)]


class _Job(Section):
    """The keys of a workload file. Dimensions that it leaves out are those of `model`."""

    version: Literal[1] = 1
    task: Task = "train"
    tpu: str
    slices: int = 1
    ici: dict[str, int] | None = None
    dcn: dict[str, int] | None = None
    seq_len: _Count
    batch: _Count | None = None
    batch_per_device: Annotated[float, Field(gt=0, le=1e6)] | None = None
    model: str | None = None
    layers: _Count
    d_model: _Count
    heads: _Count
    kv_heads: _Count
    head_dim: Annotated[_Count, Field(multiple_of=2)]
    d_ff: _Count
    vocab: _Count
    mlp_gated: bool = True
    tied_embeddings: bool = False
    parallel_block: bool = False
    experts: Annotated[int, Field(ge=0)] = 0
    experts_per_token: Annotated[int, Field(ge=0)] = 0
    capacity_factor: Annotated[float, Field(gt=0)] | None = None
    attention: Literal["flash", "dense"] = "flash"
    remat: Literal["none", "minimal", "full", "custom"] = "full"
    remat_keep: _Names = ()
    remat_offload: _Names = ()
    precision: Literal["f32", "bf16", "int8", "fp8"] = "bf16"
    weight_dtype: Literal["f32", "bf16", "int8"] | None = None
    vocab_tiling: _Count = 1
    scan_layers: bool = True


class _Measurement(Section):
    """What a table's row may say about a real run of its workload."""

    measured_step_s: Annotated[float, IN_SECONDS, Field(gt=0)] | None = None


_JOB_COLUMNS = [key for key in _Job.model_fields if key not in ("ici", "dcn")]
_AXIS_COLUMNS = [f"{level}_{axis}" for level in ("ici", "dcn") for axis in AXES]
_COLUMNS = ["id", "chip", "topology", *_JOB_COLUMNS, *_AXIS_COLUMNS, *_Measurement.model_fields]


@dataclass(frozen=True)
class Row:
    """One workload of a table, and its measured step time if the table gives one."""

    id: str
    workload: Workload
    measured_seconds: float | None


def preset(name: object) -> Architecture:
    key = str(name).strip().lower()
    if key not in PRESETS:
        raise ConfigError(f"there is no model {name!r}; valid are {', '.join(PRESETS)}")
    return PRESETS[key]


def make_workload(settings: Mapping[str, Any], folder: Path = Path()) -> Workload:
    """`folder` is where the path of a chip's file starts."""
    given = {key: value for key, value in settings.items() if value is not None}
    job = validated(_Job, _preset_settings(given) | given)
    fleet = make_fleet(job.tpu, job.slices, folder)
    _check(job)
    is_training = job.task == "train"
    values = job.model_dump()
    values["weight_dtype"] = job.weight_dtype or ("f32" if is_training else "bf16")
    default_ici = {"fsdp": -1} if is_training else {"tp": -1}
    workload = Workload(
        fleet=fleet,
        arch=Architecture(**{field.name: values[field.name] for field in fields(Architecture)}),
        recipe=Recipe(**{field.name: values[field.name] for field in fields(Recipe)}),
        ici=default_ici if job.ici is None else job.ici,
        dcn={"dp": -1} if job.dcn is None else job.dcn,
        batch=_batch(job, fleet.devices),
        seq_len=job.seq_len,
        task=job.task,
    )
    workload.check(workload.mesh())
    return workload


def _preset_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """The dimensions of `model`. Beside a full set of dimensions, any other name is a label."""
    if not given:
        raise ConfigError("the workload is empty; give at least tpu, model and seq_len")
    missing = [key for key in _DIMENSIONS if key not in given]
    if "model" not in given:
        if missing:
            raise ConfigError(
                f"model is missing; give one of {', '.join(PRESETS)}, or else {', '.join(missing)}"
            )
        return {}
    if not missing and str(given["model"]).lower() not in PRESETS:
        return {}
    return asdict(preset(given["model"]))


def _batch(job: _Job, devices: int) -> int:
    batch = job.batch or (job.batch_per_device or 1) * devices
    if abs(batch - round(batch)) > 1e-6 or batch < 1:
        raise ConfigError(
            f"batch_per_device is {job.batch_per_device}, which on {devices} devices is "
            f"{batch:g} sequences; valid is {max(round(batch), 1) / devices:g}"
        )
    return round(batch)


def _check(job: _Job) -> None:
    if job.batch and job.batch_per_device:
        raise ConfigError("both batch and batch_per_device are given; remove one")
    if job.heads % job.kv_heads:
        raise ConfigError(
            f"heads is {job.heads}, which kv_heads = {job.kv_heads} does not divide; valid is "
            f"kv_heads = {job.heads}"
        )
    if job.experts and not 1 <= job.experts_per_token <= job.experts:
        raise ConfigError(
            f"experts_per_token is {job.experts_per_token}; valid are 1 to {job.experts}"
        )
    if (job.remat_keep or job.remat_offload) and job.remat != "custom":
        raise ConfigError(
            f"remat is {job.remat}, but remat_keep and remat_offload need remat: custom"
        )
    if both := set(job.remat_keep) & set(job.remat_offload):
        raise ConfigError(
            f"{min(both)} is in both remat_keep and remat_offload; remove it from one"
        )


def read_workload(path: Path) -> Workload:
    settings = read_yaml(path)
    with located(path):
        return make_workload(settings, path.parent)


def read_table(path: Path) -> list[Row]:
    records = read_records(path)
    warn_of_ignored_columns(path, records, _COLUMNS)
    rows = []
    for record in records:
        with located(f"{path}, line {record.line}"):
            rows.append(_row(record))
    return rows


def _row(record: Record) -> Row:
    cells = record.cells
    for column in sorted(cells.keys() - _COLUMNS):
        if near := difflib.get_close_matches(column, _COLUMNS, n=1, cutoff=_SURELY_A_TYPO):
            raise ConfigError(f"there is no column {column}; did you mean {near[0]}?")
    measurement = validated(_Measurement, settings_in(cells, _Measurement.model_fields))
    return Row(
        id=cells.get("id", f"line {record.line}"),
        workload=make_workload(_row_settings(cells)),
        measured_seconds=measurement.measured_step_s,
    )


def _row_settings(cells: Mapping[str, str]) -> dict[str, Any]:
    """A row, as the keys of a workload file."""
    settings = settings_in(cells, _JOB_COLUMNS)
    if "tpu" not in cells:
        if "chip" not in cells or "topology" not in cells:
            raise ConfigError("expected the columns chip and topology, or tpu")
        settings["tpu"] = f"{cells['chip']}-{cells['topology']}"
    for column, size in settings_in(cells, _AXIS_COLUMNS).items():
        level, _, axis = column.partition("_")
        settings.setdefault(level, {})[axis] = size
    if cells.keys() >= {*_DIMENSIONS, "experts"} and "capacity_factor" not in cells:
        # The row spells out its own model, so the empty cell means that no token is dropped.
        settings.pop("model", None)
    if cells.get("model", "").lower().startswith("maxtext-"):
        settings.setdefault("parallel_block", True)
    return settings
