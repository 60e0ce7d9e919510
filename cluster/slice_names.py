"""Turns a slice's name, in any usual spelling, into a chip and a topology."""

import itertools
import math
import re
from functools import cache

from byways.cluster.chips import CHIPS, Chip
from byways.cluster.errors import ConfigError
from byways.cluster.topology import SliceShape

Topology = tuple[int, ...]

# Keys are lower case, with separators and any leading "tpu" removed.
_GENERATIONS = {
    "v4": "v4",
    "v4podslice": "v4",
    "v5e": "v5e",
    "v5lite": "v5e",
    "v5litepod": "v5e",
    "v5litepodslice": "v5e",
    "v5": "v5p",
    "v5p": "v5p",
    "v5pslice": "v5p",
    "v6e": "v6e",
    "v6lite": "v6e",
    "v6eslice": "v6e",
    "trillium": "v6e",
    "7x": "tpu7x",
    "v7": "tpu7x",
    "v7x": "tpu7x",
    "ironwood": "tpu7x",
}
_NAME = re.compile(r"(?P<generation>.+?)[-:_\s]+(?P<size>\d{1,6}(?:x\d{1,6})*)")

_FLAT = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_SUB_CUBE = ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4))


def chip_named(name: str) -> Chip | None:
    """The TPU for `v6e`, `TPU v6e`, `Trillium` and the like, or None."""
    generation = _GENERATIONS.get(re.sub(r"[-:_\s]", "", name.lower()).removeprefix("tpu"))
    return None if generation is None else CHIPS[generation]


def parse_slice(name: str) -> SliceShape:
    """Reads `v5e-16`, `v5litepod-16`, `tpuv5e:4x4`, `tpu7x-4x4x4` and the like."""
    match = _NAME.fullmatch(name.strip().lower().replace("\N{MULTIPLICATION SIGN}", "x"))
    chip = chip_named(match["generation"] if match else name)
    if chip is None:
        raise ConfigError(
            f"expected one of {', '.join(CHIPS)} and a size, as in v5e-16, v5p-128 or tpu7x-4x4x4"
        )
    if match is None:
        raise ConfigError(f"the size is missing; {_sizes_text(chip, near=0)}")
    numbers = tuple(int(side) for side in match["size"].split("x"))
    if len(numbers) > 1:
        return SliceShape(chip, _checked_topology(chip, numbers))
    if numbers[0] not in default_topologies(chip):
        raise ConfigError(f"there is no such slice; {_sizes_text(chip, near=numbers[0])}")
    return SliceShape(chip, default_topologies(chip)[numbers[0]])


@cache
def default_topologies(chip: Chip) -> dict[int, Topology]:
    """The topology for each number in a slice name, which counts TensorCores."""
    shapes = _listed_topologies(chip)
    if chip.torus_rank == 3:
        sides = itertools.combinations_with_replacement(range(4, chip.pod_chips // 16 + 1, 4), 2)
        cubes = [(x, y, z) for x, y in sides for z in range(y, chip.pod_chips // (x * y) + 1, 4)]
        # Of the shapes with one chip count, the default is the nearest to a cube.
        shapes += tuple(sorted(cubes, key=lambda shape: (sum(shape), shape[2]), reverse=True))
    return dict(sorted({math.prod(shape) * chip.cores: shape for shape in shapes}.items()))


def _listed_topologies(chip: Chip) -> tuple[Topology, ...]:
    if chip.torus_rank == 2:
        return _FLAT
    return ((1, 1, 1), *_SUB_CUBE) if chip.devices > 1 else _SUB_CUBE


def _checked_topology(chip: Chip, sides: Topology) -> Topology:
    listed = _listed_topologies(chip)
    valid = ", ".join("x".join(map(str, shape)) for shape in listed)
    if chip.torus_rank == 2:
        sides = sides[:2] if sides[2:] == (1,) else sides
        if tuple(sorted(sides)) in listed:
            return sides
    else:
        whole_cubes = len(sides) == 3 and all(side and side % 4 == 0 for side in sides)
        if sides in listed or (whole_cubes and math.prod(sides) <= chip.pod_chips):
            return sides
        valid += f", or AxBxC with each side a multiple of 4, up to {chip.pod_chips} chips"
    raise ConfigError(f"{chip.name} has no such topology; valid ones are {valid}")


def _sizes_text(chip: Chip, near: int) -> str:
    by_distance = sorted(default_topologies(chip), key=lambda size: abs(size - near))
    sizes = sorted(by_distance[:8])
    counts = "chips" if chip.cores == 1 else "TensorCores, two per chip"
    names = ", ".join(f"{chip.name}-{size}" for size in sizes)
    return f"the nearest valid ones are {names} (the number counts {counts})"
