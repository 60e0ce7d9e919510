"""What faults do to a fabric's links over time. The packet and flow levels share it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from byways.cluster.faults import Fault
from byways.cluster.network.fabric import Fabric
from byways.cluster.network.transports import Transport
from byways.cluster.topology import Floats, Ints

SLOWING_KINDS = ("link-slow", "dcn-slow")
_SILENT_KINDS = (*SLOWING_KINDS, "link-lossy", "switch-drop", "dcn-partition")  # links stay up


@dataclass(frozen=True)
class LinkState:
    """The condition of a fabric's links at one moment. Each array has an entry a link."""

    speed: Floats  # as a share of the full rate
    loss: Floats  # 1 if nothing gets through
    dark: NDArray[np.bool_]  # both ends know that it is down
    withdrawn: NDArray[np.bool_]  # routing has converged on paths without it


def check_fault(fault: Fault, fabric: Fabric) -> None:
    fault.check_below("plane", fabric.planes)
    fault.check_below("leaf", fabric.leaves)
    fault.check_below("host", fabric.hosts)
    # With a leaf, the spine is one of its pod's. Alone, it is one of all.
    fault.check_below("spine", fabric.spines * fabric.pods if fault.leaf is None else fabric.spines)


def change_times(faults: Iterable[Fault], transport: Transport) -> list[float]:
    """The times at which `link_state` changes, in seconds and in order."""
    delays = (0.0,) if transport.is_mrc else (0.0, transport.reconvergence_seconds)
    edges = (edge for fault in faults for period in _periods(fault) for edge in period)
    return sorted({edge + delay for edge in edges if edge < math.inf for delay in delays})


def link_state(
    fabric: Fabric, transport: Transport, faults: Sequence[Fault], seconds: float
) -> LinkState:
    seconds += 1e-10  # so that rounding cannot leave a change of `change_times` still to come
    links = fabric.links
    state = LinkState(
        speed=np.ones(links),
        loss=np.zeros(links),
        dark=np.zeros(links, bool),
        withdrawn=np.zeros(links, bool),
    )
    delay = transport.reconvergence_seconds
    for fault in faults:
        periods = list(_periods(fault))
        active = any(start <= seconds < end for start, end in periods)
        is_detected = fault.kind not in _SILENT_KINDS
        rerouted = is_detected and any(
            start + delay <= seconds < end + delay and start + delay < end for start, end in periods
        )
        if not (active or rerouted):
            continue
        affected = _links(fabric, fault)
        state.withdrawn[affected] |= rerouted and not transport.is_mrc
        if active and fault.kind in SLOWING_KINDS:
            state.speed[affected] /= fault.factor
        elif active:
            state.loss[affected] = 1 - (1 - state.loss[affected]) * (1 - fault.loss)
            state.dark[affected] |= is_detected
    return state


def _periods(fault: Fault) -> Iterator[tuple[float, float]]:
    """A flapping link is down for the first half of each period."""
    if fault.kind != "link-flap":
        yield fault.at_seconds, fault.end_seconds
        return
    for flap in range(math.ceil(fault.for_seconds / fault.period_seconds - 1e-9)):
        start = fault.at_seconds + flap * fault.period_seconds
        yield start, min(start + fault.period_seconds / 2, fault.end_seconds)


def _links(fabric: Fabric, fault: Fault) -> Ints:
    """The links that a fault affects, in both directions."""

    def chosen(index: int | None, count: int) -> Ints:
        return np.arange(count) if index is None else np.array([index])

    planes = chosen(fault.plane, fabric.planes)[:, None, None]
    if fault.host is not None:
        up = fabric.host_uplink(planes, fault.host).ravel()
        return np.concatenate([up, up ^ 1])
    leaves = np.array(fault.leaves) if fault.leaves else chosen(fault.leaf, fabric.leaves)
    spines = chosen(fault.spine, fabric.spines)
    if fault.leaf is None and fault.spine is not None:
        leaves = leaves[leaves // fabric.leaves_per_pod == fault.spine // fabric.spines]
    up = fabric.leaf_uplink(planes, leaves[:, None], spines % fabric.spines).ravel()
    if fault.kind == "dcn-slow" or (fault.kind.startswith("switch") and fault.leaf is not None):
        hosts = np.flatnonzero(np.isin(np.arange(fabric.hosts) // fabric.hosts_per_leaf, leaves))
        up = np.concatenate([up, fabric.host_uplink(planes, hosts).ravel()])
    return np.concatenate([up, up ^ 1])
