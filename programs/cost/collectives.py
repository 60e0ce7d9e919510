"""Prices collectives from where their devices sit on the torus and across slices."""

import math
from dataclasses import dataclass

import numpy as np

from byways.cluster.network.links import Links, Traffic
from byways.cluster.topology import Fleet, Ints


@dataclass(frozen=True)
class Communication:
    """Time on ICI, and what each device sends over DCN in how many rounds."""

    ici_seconds: float = 0
    dcn_bytes: float = 0
    dcn_rounds: float = 0


@dataclass(frozen=True)
class _Line:
    """A group's extent along one axis of the torus."""

    chips: int
    spacing: float  # this many groups interleave, and so share each link
    ring: bool

    @property
    def links(self) -> float:
        """How many links' worth of bandwidth a chip has along this axis."""
        return (2 if self.ring else 1) / self.spacing

    @property
    def hops(self) -> float:
        return (self.chips // 2 if self.ring else self.chips - 1) * self.spacing


@dataclass(frozen=True)
class Footprint:
    """Where the most widely spread of a collective's groups lies."""

    slices: int
    devices_per_slice: int
    chips_per_slice: int
    lines: tuple[_Line, ...]


def footprint(fleet: Fleet, groups: Ints) -> Footprint:
    """`groups` has one row of device ids for each group."""
    slices = (np.diff(np.sort(fleet.slice_of(groups)), axis=1) > 0).sum(axis=1) + 1
    extent = np.ptp(fleet.coords_of(groups), axis=1).sum(axis=1)
    widest = np.lexsort((extent, slices))[-1]
    group = groups[widest]
    near = group[fleet.slice_of(group) == np.bincount(fleet.slice_of(group)).argmax()]
    lines = []
    shape = fleet.shape
    for coords, side, wraps in zip(fleet.coords_of(near).T, shape.sides, shape.wraps, strict=True):
        if (count := len(np.unique(coords))) > 1:
            spacing = float(np.ptp(coords)) / (count - 1)
            lines.append(_Line(count, spacing, wraps and count * spacing >= side))
    chips = len(np.unique(fleet.chip_of(near)))
    return Footprint(int(slices[widest]), len(near), chips, tuple(lines))


def price_collective(kind: str, size_bytes: int, where: Footprint, links: Links) -> Communication:
    """`size_bytes` is the larger of one device's input and output.

    Across slices it is done in levels: each device sends over DCN only its own part of the data.
    """
    chip = links.fleet.chip
    devices_per_chip = where.devices_per_slice / where.chips_per_slice
    # A group that has only one of a chip's two devices shares its links with another group.
    link_bytes_per_second = links.ici_bytes_per_second * devices_per_chip / chip.devices
    die_seconds = size_bytes * (1 - 1 / devices_per_chip) / chip.die_link_bytes_per_second
    latency_seconds = sum(line.hops for line in where.lines) * links.ici_hop_seconds
    away = 1 - 1 / where.slices
    if kind == "all_to_all":
        # The middle of each line carries a quarter of all that the line's chips hold.
        chip_bytes = size_bytes * devices_per_chip
        crossing = max(
            (chip_bytes * line.chips / 4 / line.links for line in where.lines), default=0
        )
        ici_seconds = max(crossing / link_bytes_per_second, die_seconds) + latency_seconds
        return Communication(ici_seconds, size_bytes * away, min(where.slices - 1, 1))
    passes = 2 if kind == "all_reduce" else 1
    received_bytes = size_bytes * (1 - 1 / where.chips_per_slice)
    bytes_per_second = sum(line.links for line in where.lines) * link_bytes_per_second
    wire_seconds = received_bytes / bytes_per_second if where.lines else 0
    return Communication(
        passes * (max(wire_seconds, die_seconds) + latency_seconds),
        passes * size_bytes / where.devices_per_slice * away,
        passes * math.ceil(math.log2(where.slices)),
    )


def price_permute(traffic: Traffic, links: Links) -> Communication:
    """Prices point-to-point sends by the load on the busiest link."""
    fleet = links.fleet
    far = fleet.slice_of(traffic.sources) != fleet.slice_of(traffic.destinations)
    near = ~far & (traffic.sources != traffic.destinations)
    load = links.load(
        Traffic(traffic.sources[near], traffic.destinations[near], traffic.size_bytes[near])
    )
    host_bytes = np.bincount(fleet.host_of(traffic.sources[far]), traffic.size_bytes[far])
    return Communication(
        float(load.busy_seconds.max(initial=0)) + load.latency_seconds,
        float(host_bytes.max(initial=0)) / (fleet.shape.devices // fleet.shape.hosts),
        int(far.any()),
    )
