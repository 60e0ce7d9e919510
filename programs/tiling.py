"""How an array is cut into shards, and which bytes move when the cut changes."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byways.cluster.topology import Devices, Fleet, Floats, Ints

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Tiling:
    """An array of `shape` cut into `grid` equal tiles, of which shard i holds `tiles[i]`.

    Tiles are numbered row-major. Shards that hold the same tile are replicas.
    """

    shape: Shape
    grid: Shape
    tiles: tuple[int, ...]

    @classmethod
    def replicated(cls, shape: Shape, shards: int) -> "Tiling":
        return cls(shape, (1,) * len(shape), (0,) * shards)

    @property
    def shard_shape(self) -> Shape:
        return tuple(-(-size // parts) for size, parts in zip(self.shape, self.grid, strict=True))

    def box(self, shard: int) -> tuple[range, ...]:
        """The indices of the whole array that `shard` holds."""
        if len(self.tiles) == 1 and math.prod(self.grid) == 1:
            return tuple(map(range, self.shape))
        tile = np.unravel_index(self.tiles[shard], self.grid)
        return tuple(
            range(int(index) * size, (int(index) + 1) * size)
            for index, size in zip(tile, self.shard_shape, strict=True)
        )

    def distinct_shards(self) -> tuple[int, ...]:
        """The first shard that holds each tile."""
        first = {tile: shard for shard, tile in reversed(list(enumerate(self.tiles)))}
        return tuple(first[tile] for tile in sorted(first))


@dataclass(frozen=True)
class Pieces:
    """Shard `targets[i]` of a result takes `elements[i]` elements from shard `sources[i]`."""

    sources: Ints
    targets: Ints
    elements: Floats


@lru_cache(maxsize=256)
def plan_pieces(
    fleet: Fleet, source: Tiling, source_devices: Devices, target: Tiling, target_devices: Devices
) -> Pieces:
    """Finds where each shard of `target` gets its elements, using the nearest replica."""
    if source == target and set(source_devices).isdisjoint(target_devices):
        return identity_pieces(source)
    targets, tiles, elements = _overlaps(source, target)
    holders = np.argsort(source.tiles, kind="stable").reshape(math.prod(source.grid), -1)
    replicas = holders.shape[1]
    sources = holders[tiles, targets % replicas]  # far copies take turns among the replicas
    here, there = np.array(source_devices), np.array(target_devices)[targets]
    places: list[Callable[[Ints], Ints]] = [fleet.slice_of, fleet.host_of, np.asarray]
    for place_of in places:
        held = place_of(here) * len(holders) + np.array(source.tiles)
        order = np.argsort(held, kind="stable")
        wanted = place_of(there) * len(holders) + tiles
        first, end = (np.searchsorted(held[order], wanted, side) for side in ("left", "right"))
        near = end > first
        sources[near] = order[first[near] + targets[near] % (end - first)[near]]
    return Pieces(sources, targets, elements)


def identity_pieces(tiling: Tiling) -> Pieces:
    """Shard i becomes shard i."""
    shards = np.arange(len(tiling.tiles))
    return Pieces(shards, shards, np.full(len(shards), float(math.prod(tiling.shard_shape))))


def _overlaps(source: Tiling, target: Tiling) -> tuple[Ints, Ints, Floats]:
    """(target shard, source tile, elements in common) for each pair that has any."""
    targets = np.arange(len(target.tiles))
    tiles, elements = np.zeros_like(targets), np.ones(len(targets))
    if 0 in source.shape or not source.shape:
        return targets, tiles, elements * math.prod(source.shape)
    indices = np.unravel_index(target.tiles, target.grid)
    for index, have, want, parts in zip(
        indices, source.shard_shape, target.shard_shape, source.grid, strict=True
    ):
        start = index[targets] * want
        counts = np.minimum((start + want - 1) // have, parts - 1) - start // have + 1
        row = np.repeat(np.arange(len(targets)), np.maximum(counts, 0))
        part = start[row] // have + np.arange(len(row)) - np.searchsorted(row, row)
        common = np.minimum(start[row] + want, (part + 1) * have)
        common -= np.maximum(start[row], part * have)
        targets, tiles, elements = targets[row], tiles[row] * parts + part, elements[row] * common
    return targets, tiles, elements


def cut_box(
    box: tuple[range, ...], source: Tiling, shards: Mapping[int, NDArray[Any]]
) -> NDArray[Any]:
    """Builds the part `box` of an array from `shards`, which must cover it."""
    boxes = {shard: source.box(shard) for shard in shards}
    for shard, held in boxes.items():
        if held == box:
            return shards[shard]
    result = np.empty(tuple(map(len, box)), next(iter(shards.values())).dtype)
    for shard, data in shards.items():
        held = boxes[shard]
        result[tuple(_within(box, held))] = data[tuple(_within(held, box))]
    return result


def join_shards(tiling: Tiling, shards: Mapping[int, NDArray[Any]]) -> NDArray[Any]:
    """The whole array, from one shard for each tile."""
    return cut_box(tuple(map(range, tiling.shape)), tiling, shards)


def _within(outer: tuple[range, ...], other: tuple[range, ...]) -> Iterator[slice]:
    for mine, theirs in zip(outer, other, strict=True):
        yield slice(max(theirs.start - mine.start, 0), max(theirs.stop - mine.start, 0))
