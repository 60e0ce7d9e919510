"""ICI scenarios: an all-to-all on each of some slices, against the bisection bound."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from byways._net.scenario import Bytes
from byways.cluster.config.loader import validated
from byways.cluster.config.schema import Section
from byways.cluster.errors import ConfigError
from byways.cluster.network.torus import Torus, all_to_all_load
from byways.cluster.slice_names import parse_slice

_MAX_CHIPS = 1024


class _Slice(Section):
    tpu: str
    twisted: bool = False
    failed_links: list[tuple[int, Literal["x", "y", "z"]]] = Field(default_factory=list)


class _File(Section):
    version: Literal[1] = 1
    tori: Annotated[list[_Slice], Field(min_length=1)]
    bytes_per_chip: Bytes


def all_to_all_rows(settings: dict[str, Any]) -> list[dict[str, Any]]:
    file = validated(_File, settings)
    return [_row(torus, file.bytes_per_chip) for torus in file.tori]


def _row(spec: _Slice, bytes_per_chip: int) -> dict[str, Any]:
    try:
        shape = parse_slice(spec.tpu)
    except ConfigError as error:
        raise ConfigError(f"tpu is {spec.tpu!r}: {error}") from None
    if (
        not 1
        < shape.chips
        <= (math.inf if all(shape.wraps) and not spec.failed_links else _MAX_CHIPS)
    ):
        raise ConfigError(
            f"{spec.tpu} has {shape.chips:,} chips; valid are from 2, and to {_MAX_CHIPS:,} with "
            "failed links"
        )
    whole, failed = Torus(shape.sides, shape.wraps, spec.twisted), set()
    for chip, axis in spec.failed_links:
        node = int(np.ravel_multi_index(shape.chip_coords[chip % shape.chips], shape.sides))
        if not 0 <= chip < shape.chips or whole.neighbours[node, 2 * "xyz".index(axis)] < 0:
            raise ConfigError(
                f"{spec.tpu} has no link from chip {chip} up axis {axis}; its shape is "
                f"{shape.topology_text}"
            )
        failed.add((node, "xyz".index(axis)))
    torus = Torus(shape.sides, shape.wraps, spec.twisted, frozenset(failed))
    pair_us = 1e6 * bytes_per_chip / shape.chips / shape.chip.ici_link_bytes_per_second
    return {
        "slice": f"{shape.name} {shape.topology_text}{' twisted' * spec.twisted}",
        "failed_links": len(failed),
        "bisection_links": torus.bisection_links(),
        "bound_us": pair_us * (shape.chips / 2) ** 2 / torus.bisection_links(),
        "time_us": pair_us * all_to_all_load(torus),
    }
