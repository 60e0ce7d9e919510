"""Reads workloads from YAML files and from tables."""

import difflib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from byways._estimate.custom_chip import make_fleet
from byways._estimate.workload import Task, Workload
from byways.cluster.config.loader import read_yaml, validated
from byways.cluster.config.schema import Section
from byways.cluster.config.tables import read_records
from byways.cluster.errors import ConfigError
from byways.programs.models.architecture import AXES, PRESETS, Architecture, Recipe, TensorName

_Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
_Names = Annotated[
    tuple[TensorName, ...],
    BeforeValidator(lambda v: v.lower().replace(",", " ").split() if isinstance(v, str) else v),
]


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


_COLUMNS = {*_Job.model_fields, "chip", "topology", "measured_step_s"}
_COLUMNS |= {f"{level}_{axis}" for level in ("ici", "dcn") for axis in AXES}


@dataclass(frozen=True)
class Row:
    id: str
    workload: Workload
    measured_seconds: float | None


def preset(name: object) -> Architecture:
    if not isinstance(name, str) or name.lower() not in PRESETS:
        raise ConfigError(f"there is no model {name!r}; valid are {', '.join(PRESETS)}")
    return PRESETS[name.lower()]


def make_workload(settings: Mapping[str, Any], folder: Path = Path()) -> Workload:
    """`folder` is where the path of a chip's file starts."""
    given = {key: value for key, value in settings.items() if value is not None}
    name = given.get("model") and str(given["model"]).lower()
    base = asdict(preset(name)) if str(name) in PRESETS or "layers" not in given else {}
    job = validated(_Job, base | given)
    fleet = make_fleet(job.tpu, job.slices, folder)
    values = job.model_dump()
    values["weight_dtype"] = job.weight_dtype or ("f32" if job.task == "train" else "bf16")
    arch, recipe = ({f.name: values[f.name] for f in fields(c)} for c in (Architecture, Recipe))
    _check(job)
    batch = job.batch or (job.batch_per_device or 1) * fleet.devices
    if abs(batch - round(batch)) > 1e-6 or batch < 1:
        raise ConfigError(
            f"batch_per_device is {job.batch_per_device}, which on {fleet.devices} devices is "
            f"{batch:g} sequences; valid is {max(round(batch), 1) / fleet.devices:g}"
        )
    ici = {"fsdp" if job.task == "train" else "tp": -1} if job.ici is None else job.ici
    dcn = {"dp": -1} if job.dcn is None else job.dcn
    workload = Workload(
        fleet, Architecture(**arch), Recipe(**recipe), ici, dcn, round(batch), job.seq_len, job.task
    )
    workload.check(workload.mesh())
    return workload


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
    try:
        return make_workload(settings, path.parent)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def read_table(path: Path) -> list[Row]:
    rows = []
    for line, cells in read_records(path):
        try:
            rows.append(_row(cells, line))
        except ConfigError as error:
            raise ConfigError(f"{path}, line {line}: {error}") from None
    return rows


def _row(cells: dict[str, str], line: int) -> Row:
    for column in cells.keys() - _COLUMNS:  # others are ignored, but a slip must not be
        if near := difflib.get_close_matches(column, _COLUMNS, 1, cutoff=0.85):
            raise ConfigError(f"there is no column {column}; did you mean {near[0]}?")
    settings: dict[str, Any] = {key: cells[key] for key in cells.keys() & _Job.model_fields.keys()}
    if "tpu" not in cells:
        if not {"chip", "topology"} <= cells.keys():
            raise ConfigError("expected the columns chip and topology, or tpu")
        settings["tpu"] = f"{cells['chip']}-{cells['topology']}"
    for level in ("ici", "dcn"):
        sizes = {a: cells[f"{level}_{a}"] for a in AXES if f"{level}_{a}" in cells}
        settings[level] = sizes or None
    if "experts" in cells and "capacity_factor" not in cells:
        settings["model"] = (
            None  # an empty cell means that no token is dropped, whatever the preset
        )
    if cells.get("model", "").lower().startswith("maxtext-"):
        settings.setdefault("parallel_block", True)
    try:
        measured_seconds = float(cells["measured_step_s"]) if "measured_step_s" in cells else None
    except ValueError:
        measured_seconds = 0
    if measured_seconds is not None and not 0 < measured_seconds < float("inf"):
        raise ConfigError(
            f"measured_step_s is {cells['measured_step_s']!r}; valid are seconds above 0"
        )
    return Row(cells.get("id", f"line {line}"), make_workload(settings), measured_seconds)
