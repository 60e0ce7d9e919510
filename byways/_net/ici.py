"""ICI scenarios: an all-to-all on each of some slices, against the bisection bound."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from byways._net.scenario import Bytes
from byways.cluster.config.section import Section, validated
from byways.cluster.errors import ConfigError, located
from byways.cluster.network.torus import Torus, all_to_all_load
from byways.cluster.slice_names import parse_slice
from byways.cluster.topology import SliceShape

_MAX_CHIPS = 1024


class _Slice(Section):
    """One torus of a scenario. A failed link is a chip, and the axis that it leads up."""

    tpu: str
    twisted: bool = False
    failed_links: list[tuple[int, Literal["x", "y", "z"]]] = Field(default_factory=list)


class _File(Section):
    """The keys of an ICI scenario's file."""

    version: Literal[1] = 1
    tori: Annotated[list[_Slice], Field(min_length=1)]
    bytes_per_chip: Bytes


def all_to_all_rows(settings: dict[str, Any]) -> list[dict[str, Any]]:
    file = validated(_File, settings)
    return [_row(torus, file.bytes_per_chip) for torus in file.tori]


def _row(spec: _Slice, bytes_per_chip: int) -> dict[str, Any]:
    with located(f"tpu is {spec.tpu!r}"):
        shape = parse_slice(spec.tpu)
    is_symmetric = all(shape.wraps) and not spec.failed_links
    if shape.chips < 2 or (shape.chips > _MAX_CHIPS and not is_symmetric):
        raise ConfigError(
            f"{spec.tpu} has {shape.chips:,} chips; valid are from 2, and to {_MAX_CHIPS:,} with "
            "failed links"
        )
    failed = _failed_links(spec, shape)
    torus = Torus(shape.sides, shape.wraps, twisted=spec.twisted, failed=failed)
    pair_us = 1e6 * bytes_per_chip / shape.chips / shape.chip.ici_link_bytes_per_second
    twist = " twisted" if spec.twisted else ""
    return {
        "slice": f"{shape.name} {shape.topology_text}{twist}",
        "failed_links": len(failed),
        "bisection_links": torus.bisection_links(),
        "bound_us": pair_us * (shape.chips / 2) ** 2 / torus.bisection_links(),
        "time_us": pair_us * all_to_all_load(torus),
    }


def _failed_links(spec: _Slice, shape: SliceShape) -> frozenset[tuple[int, int]]:
    """As `Torus` names them: by node and axis."""
    intact = Torus(shape.sides, shape.wraps, twisted=spec.twisted)
    failed = set()
    for chip, axis_name in spec.failed_links:
        axis = "xyz".index(axis_name)
        node = int(np.ravel_multi_index(shape.chip_coords[chip % shape.chips], shape.sides))
        if not 0 <= chip < shape.chips or intact.neighbours[node, 2 * axis] < 0:
            raise ConfigError(
                f"{spec.tpu} has no link from chip {chip} up axis {axis_name}; its shape is "
                f"{shape.topology_text}"
            )
        failed.add((node, axis))
    return frozenset(failed)
