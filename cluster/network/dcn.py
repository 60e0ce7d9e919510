"""The fabric that joins a fleet's slices."""

import bisect
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from byways.cluster.config.schema import NetworkConfig
from byways.cluster.faults import Fault
from byways.cluster.network.fabric import MAX_PLANES, Fabric
from byways.cluster.network.fluid_routes import Routes, route
from byways.cluster.network.impairments import LinkState, change_times, link_state
from byways.cluster.network.transports import TRANSPORTS, configured
from byways.cluster.network.workload import Setup
from byways.cluster.topology import Fleet, Floats, Ints


@dataclass(frozen=True)
class Dcn:
    """Lays a fleet out on a fabric of two tiers, and routes its devices' traffic over it.

    Each slice has leaves of its own, so traffic between slices crosses the spines.
    """

    fleet: Fleet
    config: NetworkConfig
    faults: tuple[Fault, ...] = ()  # timed, and naming the fabric's own hosts
    seed: int = 0

    @cached_property
    def setup(self) -> Setup:
        config = self.config
        shape = self.fleet.shape
        sprays = TRANSPORTS[config.transport].evs_per_flow > 1
        planes = config.planes or (MAX_PLANES if sprays else 1)
        nic_gbps = (config.dcn_gbps_per_chip or shape.chip.dcn_gbps) * shape.chips_per_host
        fabric = Fabric(
            hosts=self.fleet.slices * self._places_per_slice,
            hosts_per_leaf=min(config.hosts_per_leaf, shape.hosts),
            spines=config.spines,
            planes=planes,
            link_gbps=nic_gbps / planes,
            link_latency_us=config.dcn_latency_us / 4,  # a path between slices has four links
        )
        transport = configured(
            config.transport,
            reconvergence_seconds=config.reconvergence_seconds,
            roce_timeout_seconds=config.roce_timeout_seconds,
        )
        return Setup(fabric, transport, self.faults, self.seed)

    @cached_property
    def _places_per_slice(self) -> int:
        """Its hosts, rounded up to whole leaves."""
        hosts = self.fleet.shape.hosts
        per_leaf = self.config.hosts_per_leaf
        return hosts if hosts <= per_leaf else math.ceil(hosts / per_leaf) * per_leaf

    def place_of(self, hosts: Ints) -> Ints:
        """From the fleet's numbers for hosts to the fabric's."""
        slices, own = np.divmod(hosts, self.fleet.shape.hosts)
        return np.asarray(slices * self._places_per_slice + own)

    def with_faults(self, faults: Iterable[Fault]) -> "Dcn":
        def placed(fault: Fault) -> Fault:
            if fault.kind.startswith("dcn") and fault.slice is not None:
                count = self._places_per_slice // self.setup.fabric.hosts_per_leaf
                return replace(fault, leaves=range(fault.slice * count, (fault.slice + 1) * count))
            if fault.host is None:
                return fault
            host = (fault.slice or 0) * self.fleet.shape.hosts + fault.host
            return replace(fault, host=int(self.place_of(np.array(host))))

        return replace(self, faults=(*self.faults, *map(placed, faults)))

    def host_pairs(
        self, sources: Ints, targets: Ints, size_bytes: Floats
    ) -> tuple[Ints, Ints, Floats]:
        """Adds up what devices send, into one flow for each pair of hosts."""
        source_hosts = self.place_of(self.fleet.host_of(sources))
        target_hosts = self.place_of(self.fleet.host_of(targets))
        pairs, position = np.unique(source_hosts << 32 | target_hosts, return_inverse=True)
        return pairs >> 32, pairs & 0xFFFFFFFF, np.bincount(position, size_bytes).astype(np.float64)

    def routes(self, sources: Ints, targets: Ints, size_bytes: Floats, seconds: float) -> Routes:
        return route(
            self.setup, self.state(seconds), *self.host_pairs(sources, targets, size_bytes)
        )

    def state(self, seconds: float) -> LinkState:
        past = bisect.bisect_right(self.change_seconds, seconds + 1e-10)
        return _link_state(self.setup, self.change_seconds[past - 1] if past else 0)

    @cached_property
    def change_seconds(self) -> list[float]:
        return change_times(self.faults, self.setup.transport)


@lru_cache(maxsize=16)
def _link_state(setup: Setup, seconds: float) -> LinkState:
    return link_state(setup.fabric, setup.transport, setup.faults, seconds)
