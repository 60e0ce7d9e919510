"""Routes bytes between devices, giving the time for which they would hold each link."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from byways.cluster.config.schema import NetworkConfig
from byways.cluster.faults import FABRIC_KINDS, Fault
from byways.cluster.network.dcn import Dcn
from byways.cluster.network.torus import Torus
from byways.cluster.topology import Fleet, Floats, Ints

BYTES_PER_SECOND_PER_GBPS = 1e9 / 8


@dataclass(frozen=True)
class Traffic:
    """Bytes that move together. Entry i of each array describes one device-to-device piece."""

    sources: Ints
    destinations: Ints
    size_bytes: Floats
    from_host_memory: bool = False
    to_host_memory: bool = False


def merge_traffic(parts: Iterable[Traffic]) -> tuple[Traffic, ...]:
    """Adds up the pieces that have the same ends."""
    kinds = defaultdict(list)
    for part in parts:
        kinds[part.from_host_memory, part.to_host_memory].append(part)
    merged = []
    for memories, alike in kinds.items():
        ends = np.concatenate([part.sources << 32 | part.destinations for part in alike])
        pairs, position = np.unique(ends, return_inverse=True)
        sizes = np.bincount(position, np.concatenate([part.size_bytes for part in alike]))
        merged.append(Traffic(pairs >> 32, pairs & 0xFFFFFFFF, sizes.astype(np.float64), *memories))
    return tuple(merged)


@dataclass(frozen=True)
class Load:
    """What a flow asks of the network: it needs `links[i]` to itself for `busy_seconds[i]`."""

    links: Ints
    busy_seconds: Floats
    latency_seconds: float
    blocked: bool = False  # some piece has no working path

    def without_fabric(self) -> "Load":
        kept = self.links % (max(_Port) + 1) != _Port.FABRIC
        return replace(self, links=self.links[kept], busy_seconds=self.busy_seconds[kept])


class _Port(IntEnum):
    """The kinds of directed link. A link's id is its kind and its device, chip or fabric link."""

    ICI = 0  # and the next five: two directions on three axes
    DIE = 6
    HBM = 7
    PCIE_UP = 8
    PCIE_DOWN = 9
    FABRIC = 10


@dataclass(frozen=True)
class Links:
    """A fleet's links. The faults are timed ones of ICI and the fabric."""

    fleet: Fleet
    config: NetworkConfig
    faults: tuple[Fault, ...] = ()
    seed: int = 0

    @cached_property
    def dcn(self) -> Dcn:
        faults = (fault for fault in self.faults if fault.kind in FABRIC_KINDS)
        return Dcn(self.fleet, self.config, seed=self.seed).with_faults(faults)

    def torus(self, slice_index: int = 0, seconds: float = 0) -> Torus:
        shape = self.fleet.shape
        failed = frozenset(
            (int(np.ravel_multi_index(shape.chip_coords[fault.chip], shape.sides)), fault.axis)
            for fault in self.faults
            if fault.axis is not None and fault.slice == slice_index
            if fault.at_seconds <= seconds + 1e-10 < fault.end_seconds
        )
        return Torus(shape.sides, shape.wraps, self.config.twisted_ici, failed)

    @property
    def ici_bytes_per_second(self) -> float:
        """What one link achieves one way, for collectives and transfers alike."""
        chip = self.fleet.chip
        rate = chip.ici_link_bytes_per_second
        if self.config.ici_link_gbps is not None:
            rate = self.config.ici_link_gbps * BYTES_PER_SECOND_PER_GBPS
        return rate * chip.tuning.ici_efficiency

    @property
    def pcie_bytes_per_second(self) -> float:
        return self.fleet.chip.achieved_pcie_bytes_per_second

    @property
    def ici_hop_seconds(self) -> float:
        return self.config.ici_hop_latency_us * 1e-6

    @cached_property
    def dcn_device_bytes_per_second(self) -> float:
        """When every device of a slice sends to its counterpart on another."""
        devices = np.arange(self.fleet.shape.devices)
        size_bytes = 2.0**30
        traffic = Traffic(devices, devices + len(devices), np.full(len(devices), size_bytes))
        pair = Links(Fleet(self.fleet.shape, 2), self.config)
        return size_bytes / float(pair.load(traffic).busy_seconds.max())

    @property
    def dcn_latency_seconds(self) -> float:
        return self.config.dcn_latency_us * 1e-6

    @property
    def client_bytes_per_second(self) -> float:
        return self.config.client_gbps * BYTES_PER_SECOND_PER_GBPS

    def load(self, *parts: Traffic, seconds: float = 0, with_fabric: bool = True) -> Load:
        """The load of `parts` when they move as one flow at that simulated time."""
        uses: list[tuple[Ints, Floats]] = []
        latency_seconds = max(self._route(traffic, uses, seconds) for traffic in parts)
        blocked = False
        far = self.dcn_pieces(*parts)
        if with_fabric and len(far[0]):
            routes = self.dcn.routes(*far, seconds)
            uses.append((_link_ids(_Port.FABRIC, routes.links), routes.busy_seconds))
            blocked = bool(routes.blocked.any())
        links, position = np.unique(np.concatenate([ids for ids, _ in uses]), return_inverse=True)
        busy_seconds = np.bincount(position, np.concatenate([seconds for _, seconds in uses]))
        used = busy_seconds > 0
        return Load(links[used], busy_seconds[used].astype(np.float64), latency_seconds, blocked)

    def dcn_pieces(self, *parts: Traffic) -> tuple[Ints, Ints, Floats]:
        """The sources, destinations and bytes of the pieces that cross the fabric."""
        far = np.concatenate([self._over_dcn(part) & (part.size_bytes > 0) for part in parts])
        sources, targets, size_bytes = (
            np.concatenate([getattr(part, name) for part in parts])[far]
            for name in ("sources", "destinations", "size_bytes")
        )
        return sources, targets, size_bytes

    def medium(self, *parts: Traffic) -> str:
        """The farthest-reaching kind of link that `parts` use: DCN, PCIe, ICI or HBM."""
        if any(self._over_dcn(part).any() for part in parts):
            return "DCN"
        if any(part.from_host_memory or part.to_host_memory for part in parts):
            return "PCIe"
        return "ICI" if any((p.sources != p.destinations).any() for p in parts) else "HBM"

    def _over_dcn(self, traffic: Traffic) -> NDArray[np.bool_]:
        """ICI joins only the HBM of one slice. All else that leaves a host goes over DCN."""
        in_host_memory = traffic.from_host_memory or traffic.to_host_memory
        place_of = self.fleet.host_of if in_host_memory else self.fleet.slice_of
        return np.not_equal(place_of(traffic.sources), place_of(traffic.destinations))

    def _route(self, traffic: Traffic, uses: list[tuple[Ints, Floats]], seconds: float) -> float:
        """Adds (link ids, busy seconds) to `uses` for all but the fabric. Returns the latency."""
        fleet = self.fleet
        chip = fleet.chip
        source, target = traffic.sources, traffic.destinations
        size = traffic.size_bytes

        def use(port: _Port, owners: Ints, where: NDArray[np.bool_], rate: float) -> None:
            uses.append((_link_ids(port, owners[where]), size[where] / rate))

        over_dcn = self._over_dcn(traffic)
        through_host = over_dcn | (traffic.from_host_memory or traffic.to_host_memory)
        if not traffic.from_host_memory:
            use(_Port.PCIE_UP, fleet.chip_of(source), through_host, self.pcie_bytes_per_second)
        if not traffic.to_host_memory:
            use(_Port.PCIE_DOWN, fleet.chip_of(target), through_host, self.pcie_bytes_per_second)

        same_chip = ~through_host & (fleet.chip_of(source) == fleet.chip_of(target))
        copy_bytes_per_second = chip.hbm_bytes_per_second / chip.devices / 2  # read, then written
        use(_Port.HBM, source, same_chip & (source == target), copy_bytes_per_second)
        use(_Port.DIE, source, same_chip & (source != target), chip.die_link_bytes_per_second)

        over_ici = ~through_host & ~same_chip
        hops = 0
        for index in np.unique(fleet.slice_of(source[over_ici])).tolist():
            torus = self.torus(index, seconds)
            # A slice that is cut apart is lost, so its only flows are those of failed jobs.
            if (torus.twisted or torus.failed) and torus.is_connected:
                mine = over_ici & (fleet.slice_of(source) == index)
                hops = max(
                    hops, self._route_graph(torus, source[mine], target[mine], size[mine], uses)
                )
                over_ici &= ~mine
        hops = max(hops, self._route_ici(source[over_ici], target[over_ici], size[over_ici], uses))
        dcn_seconds = self.dcn_latency_seconds if over_dcn.any() else 0
        return max(hops * self.ici_hop_seconds, dcn_seconds)

    def _route_graph(
        self,
        torus: Torus,
        source: Ints,
        target: Ints,
        size: Floats,
        uses: list[tuple[Ints, Floats]],
    ) -> int:
        ends = (tuple(self.fleet.coords_of(devices).T) for devices in (source, target))
        here, goal = (np.ravel_multi_index(coords, torus.sides) for coords in ends)
        loads, hops = torus.loads(here, goal, size)
        chips, ports = np.nonzero(loads)
        ids = _link_ids(_Port.ICI + ports, self.fleet.slice_of(source[0]) * torus.chips + chips)
        uses.append((ids, loads[chips, ports] / self.ici_bytes_per_second))
        return hops

    def _route_ici(
        self, source: Ints, target: Ints, size: Floats, uses: list[tuple[Ints, Floats]]
    ) -> int:
        """Routes along x, then y, then z, the short way round a ring. Returns the most hops."""
        shape = self.fleet.shape
        here, goal = self.fleet.coords_of(source), self.fleet.coords_of(target)
        first_chip = self.fleet.slice_of(source) * shape.chips
        hops = np.zeros_like(source)
        for axis, (side, wraps) in enumerate(zip(shape.sides, shape.wraps, strict=True)):
            distance = goal[:, axis] - here[:, axis]
            if wraps:
                distance = (distance + side // 2) % side - side // 2
                # Half way round, both ways are as short: odd and even chips take one each.
                distance[(distance == -side // 2) & (here[:, axis] % 2 == 0)] = side // 2
            hops += abs(distance)
            for hop in range(int(abs(distance).max(initial=0))):
                moving = abs(distance) > hop
                chips = first_chip[moving] + np.ravel_multi_index(
                    tuple(here[moving].T), shape.sides
                )
                ports = _Port.ICI + 2 * axis + (distance[moving] < 0)
                uses.append((_link_ids(ports, chips), size[moving] / self.ici_bytes_per_second))
                here[moving, axis] = (here[moving, axis] + np.sign(distance[moving])) % side
        return int(hops.max(initial=0))


def _link_ids(port: int | Ints, owners: Ints) -> Ints:
    return owners * (max(_Port) + 1) + port
