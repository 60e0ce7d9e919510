"""Prices collectives from where their devices sit on the torus and across slices."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from byways.cluster.network.links import Links, Traffic
from byways.cluster.network.torus import all_to_all_load
from byways.cluster.topology import Devices, Fleet, Ints
from byways.programs.cost.ir import Op, groups_along
from byways.programs.tiling import plan_pieces


@dataclass(frozen=True, kw_only=True)
class Communication:
    """A collective's cost: time on ICI, and what each device sends over DCN in how many rounds."""

    ici_latency_seconds: float = 0  # to start and to cross the hops, which holds no link
    ici_wire_seconds: float = 0
    dcn_bytes: float = 0
    dcn_rounds: int = 0
    slices: int = 1  # that wait for one another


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
        """Between its farthest chips."""
        return (self.chips // 2 if self.ring else self.chips - 1) * self.spacing


@dataclass(frozen=True)
class Footprint:
    """Where the most widely spread of a collective's groups lies."""

    slices: int
    devices_per_slice: int
    chips_per_slice: int
    lines: tuple[_Line, ...]

    @property
    def devices_per_chip(self) -> float:
        return self.devices_per_slice / self.chips_per_slice


def footprint(fleet: Fleet, groups: Ints) -> Footprint:
    """`groups` has one row of device ids for each group."""
    slices = 1 + np.count_nonzero(np.diff(np.sort(fleet.slice_of(groups)), axis=1), axis=1)
    extent = np.ptp(fleet.coords_of(groups), axis=1).sum(axis=1)
    widest = np.lexsort((extent, slices))[-1]
    group = groups[widest]
    fullest_slice = np.bincount(fleet.slice_of(group)).argmax()
    local = group[fleet.slice_of(group) == fullest_slice]
    return Footprint(
        slices=int(slices[widest]),
        devices_per_slice=len(local),
        chips_per_slice=len(np.unique(fleet.chip_of(local))),
        lines=tuple(_lines(fleet, local)),
    )


def _lines(fleet: Fleet, devices: Ints) -> Iterator[_Line]:
    shape = fleet.shape
    for axis, coords in enumerate(fleet.coords_of(devices).T):
        chips = len(np.unique(coords))
        if chips == 1:
            continue
        if shape.chip.torus_rank == 0:  # through a switch, every chip is a neighbour
            yield _Line(axis=axis, chips=2, spacing=1, ring=False)
        else:
            spacing = float(np.ptp(coords)) / (chips - 1)
            ring = shape.wraps[axis] and chips * spacing >= shape.sides[axis]
            yield _Line(axis=axis, chips=chips, spacing=spacing, ring=ring)


@dataclass(frozen=True)
class _Collective:
    """One collective among one group, with a formula for each pattern of traffic.

    Across slices it is done in levels: each device sends over DCN only its own part of the data.
    """

    kind: str
    size_bytes: float  # the larger of one device's input and output
    group: Footprint
    links: Links

    def price(self) -> Communication:
        if self.kind == "halo":
            return self._halo()
        if self.kind in ("all_to_all", "ragged_all_to_all"):
            return self._all_to_all()
        return self._ring()

    def _halo(self) -> Communication:
        """Each device receives from its neighbour on one side."""
        spacing = max((line.spacing for line in self.group.lines), default=0)
        within = Communication(
            ici_latency_seconds=self._start_seconds + self.links.ici_hop_seconds * spacing,
            ici_wire_seconds=self.size_bytes / self._link_bytes_per_second * spacing,
        )
        if self.group.slices == 1:
            return within
        dcn_bytes = self.size_bytes / self.group.devices_per_slice
        return replace(within, dcn_bytes=dcn_bytes, dcn_rounds=1, slices=2)

    def _all_to_all(self) -> Communication:
        chip_bytes = self.size_bytes * self.group.devices_per_chip
        wire_seconds = chip_bytes * self._busiest_link_load() / self._link_bytes_per_second
        return Communication(
            ici_latency_seconds=self._start_seconds + self._latency_seconds,
            ici_wire_seconds=max(wire_seconds, self._die_seconds),
            dcn_bytes=self.size_bytes * self._share_on_other_slices,
            dcn_rounds=1 if self.group.slices > 1 else 0,
            slices=self.group.slices,
        )

    def _busiest_link_load(self) -> float:
        """What it carries in an all-to-all, in units of what one chip holds."""
        fleet = self.links.fleet
        if self.links.config.twisted_ici and self.group.chips_per_slice == fleet.shape.chips:
            return all_to_all_load(self.links.torus()) / self.group.chips_per_slice
        if fleet.chip.torus_rank == 0:
            return 1
        # The middle of each line carries a quarter of all that the line's chips hold.
        return max((line.chips / 4 / line.links for line in self.group.lines), default=0)

    def _ring(self) -> Communication:
        """A gather or a reduce-scatter is one pass round the rings, and an all-reduce is both."""
        group = self.group
        passes = 2 if self.kind == "all_reduce" else 1
        wire_seconds = 0.0
        if group.lines:
            received_bytes = self.size_bytes * (1 - 1 / group.chips_per_slice)
            bytes_per_second = sum(line.links for line in group.lines) * self._link_bytes_per_second
            wire_seconds = received_bytes * self._time_over_a_gather() / bytes_per_second
        dcn_bytes = passes * self.size_bytes / group.devices_per_slice * self._share_on_other_slices
        return Communication(
            ici_latency_seconds=self._start_seconds + passes * self._latency_seconds,
            ici_wire_seconds=max(wire_seconds, passes * self._die_seconds),
            dcn_bytes=dcn_bytes,
            dcn_rounds=passes * math.ceil(math.log2(group.slices)),
            slices=group.slices,
        )

    def _time_over_a_gather(self) -> float:
        """A pass that adds is slower than one that only copies."""
        reduce_scatter = 1 / self.links.fleet.chip.tuning.reduce_efficiency
        return {"reduce_scatter": reduce_scatter, "all_reduce": 1 + reduce_scatter}.get(
            self.kind, 1
        )

    @property
    def _link_bytes_per_second(self) -> float:
        """A group that has only one of a chip's two devices shares its links with another."""
        share = self.group.devices_per_chip / self.links.fleet.chip.devices
        return self.links.ici_bytes_per_second * share

    @property
    def _die_seconds(self) -> float:
        """For one pass between the devices of one chip."""
        crossing_bytes = self.size_bytes * (1 - 1 / self.group.devices_per_chip)
        return crossing_bytes / self.links.fleet.chip.die_link_bytes_per_second

    @property
    def _start_seconds(self) -> float:
        if self.group.devices_per_slice == 1:
            return 0
        return self.links.fleet.chip.tuning.collective_start_seconds

    @property
    def _latency_seconds(self) -> float:
        return sum(line.hops for line in self.group.lines) * self.links.ici_hop_seconds

    @property
    def _share_on_other_slices(self) -> float:
        return 1 - 1 / self.group.slices


def _price_permute(traffic: Traffic, links: Links) -> Communication:
    """Prices point-to-point sends by the load on the busiest link."""
    fleet = links.fleet
    far = fleet.slice_of(traffic.sources) != fleet.slice_of(traffic.destinations)
    near = ~far & (traffic.sources != traffic.destinations)
    load = links.load(
        Traffic(traffic.sources[near], traffic.destinations[near], traffic.size_bytes[near])
    )
    host_bytes = np.bincount(fleet.host_of(traffic.sources[far]), traffic.size_bytes[far])
    start_seconds = fleet.chip.tuning.collective_start_seconds if near.any() else 0
    devices_per_host = fleet.shape.devices // fleet.shape.hosts
    return Communication(
        ici_latency_seconds=start_seconds + load.latency_seconds,
        ici_wire_seconds=float(load.busy_seconds.max(initial=0)),
        dcn_bytes=float(host_bytes.max(initial=0)) / devices_per_host,
        dcn_rounds=1 if far.any() else 0,
        slices=2 if far.any() else 1,
    )


class Collectives:
    """Prices the collectives of programs on these devices, remembering where each group lies."""

    def __init__(self, devices: Devices, fleet: Fleet) -> None:
        self.devices = devices
        self._ids = np.array(devices)
        self._fleet = fleet
        self._footprints: dict[Hashable, Footprint] = {}

    def price(self, op: Op, links: Links) -> tuple[Communication, Hashable]:
        """The cost of `op`, and its route on the torus. Collectives on one route take turns."""
        if op.kind == "collective_permute":
            return _price_permute(self._permute_traffic(op), links), "permute"
        group = self._footprint(op)
        route = ("ici", tuple(line.axis for line in group.lines))
        return _Collective(op.kind, moved_bytes(op), group, links).price(), route

    def _footprint(self, op: Op) -> Footprint:
        """Shardy's collectives name mesh axes, and those in `shard_map` list their groups."""
        axes = op.attributes.get("axes")
        groups = op.attributes.get("groups")
        key = axes if groups is None else (groups.shape, groups.tobytes())
        if key not in self._footprints:
            if groups is None:
                groups = groups_along(op.attributes["axes"], len(self.devices))
            self._footprints[key] = footprint(self._fleet, self._ids[groups])
        return self._footprints[key]

    def _permute_traffic(self, op: Op) -> Traffic:
        if "pairs" in op.attributes:
            sources, targets = op.attributes["pairs"].T
        else:
            before, after = (t.tiling(len(self.devices)) for t in (op.inputs[0], op.outputs[0]))
            pieces = plan_pieces(self._fleet, before, self.devices, after, self.devices)
            sources, targets = pieces.sources, pieces.targets
        size_bytes = np.full(len(sources), float(op.inputs[0].size_bytes))
        return Traffic(self._ids[sources], self._ids[targets], size_bytes)


def moved_bytes(op: Op) -> float:
    """The larger of one device's input and output."""
    if op.kind == "halo":
        return float(op.attributes["size_bytes"])
    if op.kind == "ragged_all_to_all":  # its other operands are room for the result, and offsets
        return op.inputs[0].size_bytes
    return max(sum(tensor.size_bytes for tensor in side) for side in (op.inputs, op.outputs))
