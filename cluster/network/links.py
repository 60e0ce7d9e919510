"""Routes bytes between devices, giving the time for which they would hold each link."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from byways.cluster.config import NetworkConfig
from byways.cluster.topology import Fleet, Ints

Floats = NDArray[np.float64]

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


class _Port(IntEnum):
    """The kinds of directed link. A link's id is its kind and its device, chip or host."""

    ICI = 0  # and the next five: two directions on three axes
    DIE = 6
    HBM = 7
    PCIE_UP = 8
    PCIE_DOWN = 9
    DCN_OUT = 10
    DCN_IN = 11


@dataclass(frozen=True)
class Links:
    """A fleet's links. DCN is limited by the hosts' NICs alone: its fabric never blocks."""

    fleet: Fleet
    config: NetworkConfig

    @property
    def ici_bytes_per_second(self) -> float:
        if self.config.ici_link_gbps is None:
            return self.fleet.chip.ici_link_bytes_per_second
        return self.config.ici_link_gbps * BYTES_PER_SECOND_PER_GBPS

    @property
    def ici_hop_seconds(self) -> float:
        return self.config.ici_hop_latency_us * 1e-6

    @property
    def dcn_host_bytes_per_second(self) -> float:
        gbps = self.config.dcn_gbps_per_chip or self.fleet.chip.dcn_gbps
        return gbps * self.fleet.shape.chips_per_host * BYTES_PER_SECOND_PER_GBPS

    @property
    def dcn_device_bytes_per_second(self) -> float:
        """When every device of a host sends at once, through PCIe and then the NIC."""
        shape = self.fleet.shape
        per_chip = self.dcn_host_bytes_per_second / shape.chips_per_host
        return min(per_chip, shape.chip.pcie_bytes_per_second) / shape.chip.devices

    @property
    def dcn_latency_seconds(self) -> float:
        return self.config.dcn_latency_us * 1e-6

    @property
    def client_bytes_per_second(self) -> float:
        return self.config.client_gbps * BYTES_PER_SECOND_PER_GBPS

    def load(self, *parts: Traffic) -> Load:
        """The load of `parts` when they move as one flow."""
        uses: list[tuple[Ints, Floats]] = []
        latency_seconds = max(self._route(traffic, uses) for traffic in parts)
        links, position = np.unique(np.concatenate([ids for ids, _ in uses]), return_inverse=True)
        busy_seconds = np.bincount(position, np.concatenate([seconds for _, seconds in uses]))
        used = busy_seconds > 0
        return Load(links[used], busy_seconds[used].astype(np.float64), latency_seconds)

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

    def _route(self, traffic: Traffic, uses: list[tuple[Ints, Floats]]) -> float:
        """Adds (link ids, busy seconds) to `uses`, and returns the latency in seconds."""
        fleet, chip = self.fleet, self.fleet.chip
        source, target, size = traffic.sources, traffic.destinations, traffic.size_bytes

        def use(port: _Port, owners: Ints, where: NDArray[np.bool_], rate: float) -> None:
            uses.append((_link_ids(port, owners[where]), size[where] / rate))

        over_dcn = self._over_dcn(traffic)
        through_host = over_dcn | (traffic.from_host_memory or traffic.to_host_memory)
        use(_Port.DCN_OUT, fleet.host_of(source), over_dcn, self.dcn_host_bytes_per_second)
        use(_Port.DCN_IN, fleet.host_of(target), over_dcn, self.dcn_host_bytes_per_second)
        if not traffic.from_host_memory:
            use(_Port.PCIE_UP, fleet.chip_of(source), through_host, chip.pcie_bytes_per_second)
        if not traffic.to_host_memory:
            use(_Port.PCIE_DOWN, fleet.chip_of(target), through_host, chip.pcie_bytes_per_second)

        same_chip = ~through_host & (fleet.chip_of(source) == fleet.chip_of(target))
        copy_bytes_per_second = chip.hbm_bytes_per_second / chip.devices / 2  # read, then written
        use(_Port.HBM, source, same_chip & (source == target), copy_bytes_per_second)
        use(_Port.DIE, source, same_chip & (source != target), chip.die_link_bytes_per_second)

        over_ici = ~through_host & ~same_chip
        hops = self._route_ici(source[over_ici], target[over_ici], size[over_ici], uses)
        return max(hops * self.ici_hop_seconds, self.dcn_latency_seconds * bool(over_dcn.any()))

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
