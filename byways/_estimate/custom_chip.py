"""Chips that users define in a file. They are for estimates, and no measurement backs them."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from byways.cluster.calibration import Tuning
from byways.cluster.chips import GIB, MIB, Chip
from byways.cluster.config.loader import read_yaml
from byways.cluster.config.section import Section, validated
from byways.cluster.errors import ConfigError, located
from byways.cluster.slice_names import parse_slice
from byways.cluster.topology import Fleet, SliceShape
from byways.cluster.units import IN_DOLLARS, IN_GBPS

_MAX_SLICES = 4096
_EXAMPLES = {path.stem: path for path in (Path(__file__).parent / "chips").glob("*.yaml")}
_Positive = Annotated[float, Field(ge=1e-3, le=1e9)]
_Share = Annotated[float, Field(gt=0, le=1)]


class _ChipFile(Section):
    """The keys of a chip's file. `chips/gb200.yaml` explains them."""

    version: Literal[1] = 1
    name: str
    bf16_tflops: _Positive
    int8_tflops: _Positive | None = None
    fp8_tflops: _Positive | None = None
    vector_tflops: _Positive
    matmul_tile: Annotated[int, Field(ge=8, le=4096)] = 128
    matmul_efficiency: _Share = Tuning.mxu_efficiency
    hbm_gib: _Positive
    hbm_gb_per_second: _Positive
    on_chip_mib: Annotated[float, Field(ge=1, le=1e6)]
    domain_chips: Annotated[int, Field(ge=1, le=65_536)]
    switch_gb_per_second: _Positive
    pcie_gb_per_second: _Positive
    dcn_gbps: Annotated[_Positive, IN_GBPS]
    usd_per_hour: Annotated[_Positive, IN_DOLLARS]


def read_chip(name: str, folder: Path = Path()) -> Chip | None:
    """Reads a chip's file, or a shipped example by its name. None for any other name."""
    if name.lower() in _EXAMPLES:
        path = _EXAMPLES[name.lower()]
    elif name.lower().endswith((".yaml", ".yml")):
        path = folder / name
    else:
        return None
    settings = read_yaml(path)
    with located(path):
        return _chip(validated(_ChipFile, settings))


def _chip(spec: _ChipFile) -> Chip:
    return Chip(
        name=spec.name,
        device_kind=spec.name,
        cores=1,
        devices=1,
        torus_rank=0,
        pod_chips=spec.domain_chips,
        bf16_flops_per_second=spec.bf16_tflops * 1e12,
        int8_flops_per_second=(spec.int8_tflops or spec.bf16_tflops) * 1e12,
        fp8_flops_per_second=(spec.fp8_tflops or spec.bf16_tflops) * 1e12,
        hbm_bytes=round(spec.hbm_gib * GIB),
        hbm_bytes_per_second=spec.hbm_gb_per_second * 1e9,
        ici_link_bytes_per_second=spec.switch_gb_per_second * 1e9,
        pcie_bytes_per_second=spec.pcie_gb_per_second * 1e9,
        dcn_gbps=spec.dcn_gbps,
        mxu_size=spec.matmul_tile,
        vmem_bytes=round(spec.on_chip_mib * MIB),
        usable_hbm_bytes=round(spec.hbm_gib * GIB),
        usd_per_hour=spec.usd_per_hour,
        tuning=Tuning(
            mxu_efficiency=spec.matmul_efficiency, vector_ops_per_second=spec.vector_tflops * 1e12
        ),
    )


def make_fleet(tpu: str, slices: int, folder: Path = Path()) -> Fleet:
    if isinstance(slices, bool) or not isinstance(slices, int) or not 1 <= slices <= _MAX_SLICES:
        raise ConfigError(f"slices is {slices!r}; valid are whole numbers from 1 to {_MAX_SLICES}")
    return Fleet(_slice_shape(tpu, folder), slices)


def _slice_shape(name: str, folder: Path) -> SliceShape:
    """A TPU slice's name, or a defined chip and a count, as in `gb200-64` or `mine.yaml-8`."""
    stem, _, count = str(name).rpartition("-")
    if (chip := read_chip(stem, folder)) is None:
        with located(f"tpu is {name!r}"):
            return parse_slice(str(name))
    if not (count.isdecimal() and 1 <= int(count) <= chip.pod_chips):
        raise ConfigError(f"tpu is {name!r}; valid are {stem}-1 to {stem}-{chip.pod_chips}")
    return SliceShape(chip, (int(count),))
