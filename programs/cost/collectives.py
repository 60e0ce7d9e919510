"""Prices collectives from where their devices sit on the torus and across slices."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from byways.cluster.network.links import Links, Traffic
from byways.cluster.network.torus import all_to_all_load
from byways.cluster.topology import Devices, Fleet, Ints
from byways.programs.cost.ir import Op, groups_along
from byways.programs.tiling import plan_pieces


@dataclass(frozen=True)
class Communication:
    """Time on ICI, and what each device sends over DCN in how many rounds."""

    ici_seconds: float = 0
    dcn_bytes: float = 0
    dcn_rounds: float = 0


@dataclass(frozen=True)
class _Line:
    """A group's extent along one axis of the torus."""

    axis: int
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
    for axis, coords in enumerate(fleet.coords_of(near).T):
        if (count := len(np.unique(coords))) > 1 and not shape.chip.torus_rank:
            lines.append(_Line(axis, 2, 1, False))  # through a switch, every chip is a neighbour
        elif count > 1:
            spacing = float(np.ptp(coords)) / (count - 1)
            ring = shape.wraps[axis] and count * spacing >= shape.sides[axis]
            lines.append(_Line(axis, count, spacing, ring))
    chips = len(np.unique(fleet.chip_of(near)))
    return Footprint(int(slices[widest]), len(near), chips, tuple(lines))


def price_collective(kind: str, size_bytes: float, where: Footprint, links: Links) -> Communication:
    """`size_bytes` is the larger of one device's input and output.

    Across slices it is done in levels: each device sends over DCN only its own part of the data.
    """
    chip, tuning = links.fleet.chip, links.fleet.chip.tuning
    devices_per_chip = where.devices_per_slice / where.chips_per_slice
    # A group that has only one of a chip's two devices shares its links with another group.
    link_bytes_per_second = links.ici_bytes_per_second * devices_per_chip / chip.devices
    link_bytes_per_second *= tuning.ici_efficiency
    die_seconds = size_bytes * (1 - 1 / devices_per_chip) / chip.die_link_bytes_per_second
    start_seconds = tuning.collective_start_seconds * (where.devices_per_slice > 1)
    latency_seconds = sum(line.hops for line in where.lines) * links.ici_hop_seconds
    away = 1 - 1 / where.slices
    if kind == "halo":  # from the neighbour on one side
        spacing = max((line.spacing for line in where.lines), default=0)
        wire_seconds = (size_bytes / link_bytes_per_second + links.ici_hop_seconds) * spacing
        dcn_bytes = size_bytes / where.devices_per_slice * (where.slices > 1)
        return Communication(start_seconds + wire_seconds, dcn_bytes, where.slices > 1)
    if kind.endswith("all_to_all"):
        # The middle of each line carries a quarter of all that the line's chips hold.
        shares = [line.chips / 4 / line.links for line in where.lines] if chip.torus_rank else [1]
        wire_seconds = (
            size_bytes * devices_per_chip * max(shares, default=0) / link_bytes_per_second
        )
        if links.config.twisted_ici and where.chips_per_slice == links.fleet.shape.chips:
            busiest = all_to_all_load(links.torus()) / where.chips_per_slice
            wire_seconds = size_bytes * devices_per_chip * busiest / link_bytes_per_second
        ici_seconds = start_seconds + max(wire_seconds, die_seconds) + latency_seconds
        return Communication(ici_seconds, size_bytes * away, min(where.slices - 1, 1))
    passes = 2 if kind == "all_reduce" else 1
    slowdown = {
        "all_reduce": 1 + 1 / tuning.reduce_efficiency,
        "reduce_scatter": 1 / tuning.reduce_efficiency,
    }
    received_bytes = size_bytes * (1 - 1 / where.chips_per_slice) * slowdown.get(kind, 1)
    bytes_per_second = sum(line.links for line in where.lines) * link_bytes_per_second
    wire_seconds = received_bytes / bytes_per_second if where.lines else 0
    return Communication(
        start_seconds + max(wire_seconds, passes * die_seconds) + passes * latency_seconds,
        passes * size_bytes / where.devices_per_slice * away,
        passes * math.ceil(math.log2(where.slices)),
    )


def price_permute(traffic: Traffic, links: Links) -> Communication:
    """Prices point-to-point sends by the load on the busiest link."""
    fleet, tuning = links.fleet, links.fleet.chip.tuning
    far = fleet.slice_of(traffic.sources) != fleet.slice_of(traffic.destinations)
    near = ~far & (traffic.sources != traffic.destinations)
    load = links.load(
        Traffic(traffic.sources[near], traffic.destinations[near], traffic.size_bytes[near])
    )
    host_bytes = np.bincount(fleet.host_of(traffic.sources[far]), traffic.size_bytes[far])
    return Communication(
        float(load.busy_seconds.max(initial=0)) / tuning.ici_efficiency
        + load.latency_seconds
        + tuning.collective_start_seconds * bool(near.any()),
        float(host_bytes.max(initial=0)) / (fleet.shape.devices // fleet.shape.hosts),
        int(far.any()),
    )


class Collectives:
    """Prices the collectives of programs on these devices, remembering where each group lies."""

    def __init__(self, devices: Devices, fleet: Fleet) -> None:
        self.devices, self._ids, self._fleet = devices, np.array(devices), fleet
        self._footprints: dict[Hashable, Footprint] = {}

    def price(self, op: Op, links: Links) -> tuple[Communication, Hashable]:
        """Also returns the axes of the torus that it uses. Those on the same axes take turns."""
        if op.kind == "collective_permute":
            return price_permute(self._permute_traffic(op), links), "permute"
        found = op.attributes
        key = (
            found["axes"]
            if "axes" in found
            else found["groups"].tobytes() + bytes(len(found["groups"]))
        )
        if key not in self._footprints:
            groups = found["groups"] if "groups" in found else groups_along(key, len(self.devices))
            self._footprints[key] = footprint(self._fleet, self._ids[groups])
        sides = (op.inputs[:1],) if op.kind == "ragged_all_to_all" else (op.inputs, op.outputs)
        size_bytes = found.get("size_bytes") or max(sum(t.size_bytes for t in s) for s in sides)
        where = self._footprints[key]
        route = tuple(line.axis for line in where.lines)
        return price_collective(op.kind, size_bytes, where, links), ("ici", route)

    def _permute_traffic(self, op: Op) -> Traffic:
        if "pairs" in op.attributes:
            sources, targets = op.attributes["pairs"].T
        else:
            before, after = (t.tiling(len(self.devices)) for t in (op.inputs[0], op.outputs[0]))
            pieces = plan_pieces(self._fleet, before, self.devices, after, self.devices)
            sources, targets = pieces.sources, pieces.targets
        size_bytes = np.full(len(sources), float(op.inputs[0].size_bytes))
        return Traffic(self._ids[sources], self._ids[targets], size_bytes)
