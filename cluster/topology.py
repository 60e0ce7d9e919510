"""Slices and fleets: where each device sits, and which host it belongs to."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from byways.cluster.chips import Chip

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Devices = tuple[int, ...]
_Id = TypeVar("_Id", int, Ints)


@dataclass(frozen=True)
class SliceShape:
    """The chips of one slice, and how ICI joins them."""

    chip: Chip
    topology: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"{self.chip.name}-{self.chips * self.chip.cores}"

    @property
    def topology_text(self) -> str:
        return "x".join(map(str, self.topology))

    @cached_property
    def chips(self) -> int:
        return math.prod(self.topology)

    @cached_property
    def devices(self) -> int:
        return self.chips * self.chip.devices

    @property
    def sides(self) -> tuple[int, ...]:
        """The topology in three dimensions, as `coords` has it."""
        return (*self.topology, 1, 1)[:3]

    @cached_property
    def host_sides(self) -> tuple[int, ...]:
        """A host has 2x2 chips, except that a 2D slice of up to 8 chips is a single host."""
        if not self.chip.torus_rank:
            return (math.gcd(self.chips, 4), 1, 1)
        single_host = self.chips <= (8 if self.chip.torus_rank == 2 else 4)
        return self.sides if single_host else (2, 2, 1)

    @cached_property
    def chips_per_host(self) -> int:
        return math.prod(self.host_sides)

    @cached_property
    def hosts(self) -> int:
        return self.chips // self.chips_per_host

    @cached_property
    def wraps(self) -> tuple[bool, ...]:
        """Which axes are rings: those of 16 chips in 2D, and all in a 3D slice of whole cubes."""
        if self.chip.torus_rank == 2:
            return tuple(side == 16 for side in self.sides)
        return (all(side % 4 == 0 for side in self.sides),) * 3

    @cached_property
    def chip_coords(self) -> Ints:
        """Each chip's (x, y, z). Chips are numbered host by host, with x varying fastest."""
        grid = [side // step for side, step in zip(self.sides, self.host_sides, strict=True)]
        corners = _points(grid) * self.host_sides
        coords: Ints = (corners[:, None] + _points(list(self.host_sides))).reshape(-1, 3)
        return coords


def _points(sides: list[int]) -> Ints:
    return np.array(list(itertools.product(*map(range, reversed(sides)))))[:, ::-1]


@dataclass(frozen=True)
class Fleet:
    """Identical slices joined by DCN. Devices, chips and hosts are numbered across the fleet.

    The `*_of` methods take a device id or an array of them.
    """

    shape: SliceShape
    slices: int

    @property
    def chip(self) -> Chip:
        return self.shape.chip

    @property
    def devices(self) -> int:
        return self.slices * self.shape.devices

    @property
    def hosts(self) -> int:
        return self.slices * self.shape.hosts

    def slice_of(self, device: _Id) -> _Id:
        return device // self.shape.devices

    def chip_of(self, device: _Id) -> _Id:
        return device // self.chip.devices

    def host_of(self, device: _Id) -> _Id:
        return device // (self.shape.chips_per_host * self.chip.devices)

    def coords_of(self, device: int | Ints) -> Ints:
        coords: Ints = self.shape.chip_coords[device % self.shape.devices // self.chip.devices]
        return coords

    def slices_of(self, devices: Devices) -> tuple[int, ...]:
        return tuple(sorted({self.slice_of(device) for device in devices}))

    def describe(self) -> str:
        shape = self.shape
        return (
            f"{counted(self.slices, 'slice')} of {shape.name} ({shape.topology_text}): "
            f"{counted(self.hosts, 'host')}, {counted(self.slices * shape.chips, 'chip')}, "
            f"{counted(self.devices, 'device')}"
        )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@dataclass(frozen=True)
class HostMap:
    """Which real host process stands for which TPU hosts. A process never spans slices."""

    fleet: Fleet
    process_budget: int

    @cached_property
    def per_slice(self) -> int:
        return max(1, min(self.fleet.shape.hosts, self.process_budget // self.fleet.slices))

    @property
    def processes(self) -> int:
        return self.per_slice * self.fleet.slices

    def process_of(self, device: int) -> int:
        return self.fleet.host_of(device) * self.per_slice // self.fleet.shape.hosts

    def processes_of_slice(self, slice_index: int) -> range:
        return range(slice_index * self.per_slice, (slice_index + 1) * self.per_slice)

    def spread(self, nodes: list[str]) -> list[list[str]]:
        """The node for each process of each slice. A slice takes several only if some are spare."""
        slices = self.fleet.slices
        placed = []
        for index in range(slices):
            own = nodes[index::slices] or [nodes[index % len(nodes)]]
            placed.append([own[process % len(own)] for process in range(self.per_slice)])
        return placed
