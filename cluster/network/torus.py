"""An ICI torus as a graph, for what the closed forms cannot cover: twists and failed links."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from byways.cluster.errors import ConfigError
from byways.cluster.topology import Floats, Ints

_PORTS = 6  # port 2a leads up axis a, and port 2a + 1 down it
_TARGETS_AT_ONCE = 128


@dataclass(frozen=True)
class Torus:
    """A slice's chips and links. Chips are numbered by coordinates, with z varying fastest."""

    sides: tuple[int, ...]
    wraps: tuple[bool, ...]
    twisted: bool = False
    failed: frozenset[tuple[int, int]] = frozenset()  # a chip, and the axis up which its link leads

    def __post_init__(self) -> None:
        short = min(self.sides)
        if self.twisted and not (all(self.wraps) and set(self.sides) == {short, 2 * short}):
            shape = "x".join(map(str, self.sides))
            raise ConfigError(
                f"{shape} cannot be twisted; valid are AxAx2A and Ax2Ax2A, such as 4x4x8"
            )

    @property
    def chips(self) -> int:
        return math.prod(self.sides)

    @cached_property
    def neighbours(self) -> Ints:
        """By chip and port; -1 where there is no link."""
        sides = np.array(self.sides)
        chips = np.arange(self.chips)
        result = np.full((self.chips, _PORTS), -1)
        for axis, side in enumerate(self.sides):
            there = np.stack(np.unravel_index(chips, self.sides), axis=1)
            there[:, axis] += 1
            wrapped = there[:, axis] == side
            if self.twisted and side == sides.min():  # it comes back half way round the long axes
                there[wrapped] += np.where(sides > side, side, 0)
            linked = ~wrapped | self.wraps[axis]
            linked[[chip for chip, up in self.failed if up == axis]] = False
            above = np.ravel_multi_index(tuple((there % sides).T), self.sides)[linked]
            result[chips[linked], 2 * axis] = above
            result[above, 2 * axis + 1] = chips[linked]
        return result

    def loads(self, sources: Ints, targets: Ints, size_bytes: Floats) -> tuple[Floats, int]:
        """The bytes on each chip's ports, and the most hops.

        At each chip, traffic splits equally among the links that lead nearer its target.
        """
        total = np.zeros((self.chips, _PORTS))
        most_hops = 0
        ends = np.unique(targets)
        for start in range(0, len(ends), _TARGETS_AT_ONCE):
            chosen = ends[start : start + _TARGETS_AT_ONCE]
            hops = self._hops_to(chosen)
            mine = np.isin(targets, chosen)
            waiting = np.zeros((self.chips + 1, len(chosen)))
            np.add.at(
                waiting, (sources[mine], np.searchsorted(chosen, targets[mine])), size_bytes[mine]
            )
            if (hops[waiting > 0] < 0).any():
                raise ConfigError("the failed ICI links cut a chip off; leave each chip a link")
            nearer = hops[self.neighbours] == hops[:-1, None] - 1
            nearer &= (self.neighbours >= 0)[..., None]
            farthest = int(hops[waiting > 0].max(initial=0))
            most_hops = max(most_hops, farthest)
            ways = np.maximum(nearer.sum(axis=1), 1)
            for distance in range(farthest, 0, -1):
                leaving = waiting[:-1] * (hops[:-1] == distance) / ways
                for port in range(_PORTS):
                    moved = leaving * nearer[:, port]
                    waiting[self.neighbours[:, port]] += moved
                    total[:, port] += moved.sum(axis=1)
        return total, most_hops

    @property
    def is_connected(self) -> bool:
        return not self.failed or bool((self._hops_to(np.array([0]))[:-1] >= 0).all())

    def _hops_to(self, targets: Ints) -> Ints:
        """By chip and target; -1 if cut off. The extra last row is where missing links lead."""
        from scipy import sparse  # slow to import, and whole tori never need it

        chips, ports = np.nonzero(self.neighbours >= 0)
        edges = (np.ones(len(chips)), (chips, self.neighbours[chips, ports]))
        graph = sparse.csr_array(edges, shape=(self.chips + 1, self.chips + 1))
        hops = sparse.csgraph.shortest_path(graph, indices=targets, unweighted=True).T
        return np.where(np.isfinite(hops), hops, -1).astype(np.int64)

    def bisection_links(self) -> int:
        """The fewest links that a plane through the middle of an axis cuts."""
        coords = np.unravel_index(np.arange(self.chips), self.sides)
        halves = (c < side // 2 for c, side in zip(coords, self.sides, strict=True) if side > 1)
        linked = self.neighbours >= 0
        return min(int((half[:, None] & ~half[self.neighbours] & linked).sum()) for half in halves)


@lru_cache(maxsize=64)
def all_to_all_load(torus: Torus) -> float:
    """The bytes on the busiest link when each chip sends one byte to every chip."""
    chips = np.arange(torus.chips)
    if all(torus.wraps) and not torus.failed:  # every chip is like every other
        return float(torus.loads(chips, 0 * chips, np.ones(torus.chips))[0].sum(axis=0).max())
    sources, targets = np.repeat(chips, torus.chips), np.tile(chips, torus.chips)
    return float(torus.loads(sources, targets, np.ones(len(sources)))[0].max())


@lru_cache(maxsize=64)
def ring_slowdown(torus: Torus) -> float:
    """How much longer ring collectives take, once the failed links' traffic has gone round them."""
    whole = Torus(torus.sides, torus.wraps, torus.twisted).neighbours
    chips, ports = np.nonzero(whole != torus.neighbours)
    detours = torus.loads(chips, whole[chips, ports], np.ones(len(chips)))[0]
    return 1 + float(detours.max())
