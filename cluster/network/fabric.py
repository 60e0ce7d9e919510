"""A multi-plane Clos fabric. Each port of a host's NIC joins a plane of its own."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from byways.cluster.errors import ConfigError
from byways.cluster.topology import Ints

MAX_PLANES = 8
MAX_HOPS = 6  # links on a path through all three tiers
_SKIPPED_UP_TO = (0, 2, 4, 4, 2, 0)  # each is left out of paths with at most this many links


@dataclass(frozen=True)
class Fabric:
    """The switches and links between hosts.

    Counts are for one plane. With `pods` above 1 there is a third tier.

    A leaf has a link to each of its pod's `spines`. Spine s of every pod has a link to each of the
    `cores` switches of core group s. Links are numbered by plane, and within one as in the methods
    below; each is one direction, and link i ^ 1 is the other.
    """

    hosts: int
    hosts_per_leaf: int
    spines: int
    planes: int = 1
    pods: int = 1
    cores: int = 0
    link_gbps: float = 100
    link_latency_us: float = 1
    switch_latency_us: float = 0

    @property
    def leaves(self) -> int:
        return math.ceil(self.hosts / self.hosts_per_leaf)

    @property
    def leaves_per_pod(self) -> int:
        return math.ceil(self.leaves / self.pods)

    @property
    def switches(self) -> int:
        return self.planes * (self.leaves + (self.pods + self.cores) * self.spines)

    @property
    def optics(self) -> int:
        """Transceivers at the NIC's whole rate, two to a cable. Each carries every plane."""
        return self.links_per_plane

    @property
    def most_switch_hops(self) -> int:
        if self.pods > 1:
            return 5
        return 3 if self.leaves > 1 else 1

    @property
    def paths_per_plane(self) -> int:
        return self.spines * max(self.cores, 1)

    @property
    def links_per_plane(self) -> int:
        return 2 * (self.hosts + self.spines * (self.leaves + self.pods * self.cores))

    @property
    def links(self) -> int:
        return self.planes * self.links_per_plane

    def host_uplink(self, plane: Ints | int, host: Ints | int) -> Ints:
        return np.asarray(plane * self.links_per_plane + 2 * host)

    def leaf_uplink(self, plane: Ints | int, leaf: Ints | int, spine: Ints | int) -> Ints:
        return self.host_uplink(plane, self.hosts + leaf * self.spines + spine)

    def spine_uplink(self, plane: Ints | int, pod: Ints, spine: Ints, core: Ints | int) -> Ints:
        number: Any = (pod * self.spines + spine) * self.cores + core
        return self.leaf_uplink(plane, self.leaves, number)

    def link_hops(self, sources: Ints, targets: Ints) -> Ints:
        """How many links each path has: 2 within a leaf, 4 within a pod, and otherwise 6."""
        source_leaf = sources // self.hosts_per_leaf
        target_leaf = targets // self.hosts_per_leaf
        same_pod = source_leaf // self.leaves_per_pod == target_leaf // self.leaves_per_pod
        return np.select([source_leaf == target_leaf, same_pod], [2, 4], default=MAX_HOPS)

    def path_links(self, sources: Ints, targets: Ints, planes: Ints, paths: Ints) -> Ints:
        """Six links for each path in order, with -1 for those that a shorter one leaves out."""
        core, spine = np.divmod(paths, self.spines)

        def climb(host: Ints) -> list[Ints]:
            leaf = host // self.hosts_per_leaf
            return [
                self.host_uplink(planes, host),
                self.leaf_uplink(planes, leaf, spine),
                self.spine_uplink(planes, leaf // self.leaves_per_pod, spine, core),
            ]

        descent = [link ^ 1 for link in reversed(climb(targets))]
        links = np.stack(np.broadcast_arrays(*climb(sources), *descent), axis=-1)
        return np.where(self.link_hops(sources, targets)[..., None] > _SKIPPED_UP_TO, links, -1)

    def describe(self) -> str:
        return (
            f"{self.hosts:,} NICs of {self.planes} x {self.link_gbps:g} Gb/s; {self.switches:,} "
            f"switches, {self.optics:,} optics, at most {self.most_switch_hops} switches on a path"
        )


def clos(radix: int, tiers: int, oversubscription: float, hosts: int | None) -> Fabric:
    """One plane of switches with `radix` ports. If `hosts` is None, it has as many as fit."""
    spines = radix / (1 + oversubscription)
    if abs(spines - round(spines)) > 1e-6 or not 1 <= round(spines) < radix:
        nearest = min(max(round(spines), 1), radix - 1)
        raise ConfigError(
            f"radix {radix} cannot be split {oversubscription:g} to 1 between hosts and spines; "
            f"valid is oversubscription {(radix - nearest) / nearest:.7g}"
        )
    hosts_per_leaf = radix - round(spines)
    leaves_per_pod = radix if tiers == 2 else radix // 2
    most = hosts_per_leaf * leaves_per_pod * (1 if tiers == 2 else radix)
    if hosts is not None and hosts > most:
        raise ConfigError(
            f"hosts is {hosts:,}, but {tiers} tiers of radix {radix} reach at most {most:,}; "
            f"raise the radix{' or use 3 tiers' if tiers == 2 else ''}"
        )
    pods = math.ceil((hosts or most) / hosts_per_leaf / leaves_per_pod)
    return Fabric(
        hosts=hosts or most,
        hosts_per_leaf=hosts_per_leaf,
        spines=round(spines),
        pods=pods,
        cores=leaves_per_pod if pods > 1 else 0,
    )
