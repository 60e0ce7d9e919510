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


@dataclass(frozen=True)
class LinkState:
    """By link."""

    speed: Floats  # as a share of the full rate
    loss: Floats  # 1 if nothing gets through
    dark: NDArray[np.bool_]  # both ends know that it is down
    withdrawn: NDArray[np.bool_]  # routing has converged on paths without it


def check_fault(fault: Fault, fabric: Fabric) -> None:
    counts = {"plane": fabric.planes, "leaf": fabric.leaves, "host": fabric.hosts}
    own_spines = fault.leaf is not None  # a link names one of its pod's; a switch, one of all
    for key, count in (
        counts | {"spine": fabric.spines * (1 if own_spines else fabric.pods)}
    ).items():
        fault.check_below(key, count)


def change_times(faults: Iterable[Fault], transport: Transport) -> list[float]:
    """In seconds, in order."""
    delays = (0.0,) if transport.is_mrc else (0.0, transport.reconvergence_seconds)
    edges = (edge for fault in faults for period in _periods(fault) for edge in period)
    return sorted({edge + delay for edge in edges if edge < math.inf for delay in delays})


def link_state(
    fabric: Fabric, transport: Transport, faults: Sequence[Fault], seconds: float
) -> LinkState:
    seconds += 1e-10  # so that rounding cannot leave a change of `change_times` still to come
    links = fabric.links
    state = LinkState(np.ones(links), np.zeros(links), np.zeros(links, bool), np.zeros(links, bool))
    delay = transport.reconvergence_seconds
    for fault in faults:
        periods = list(_periods(fault))
        active = any(start <= seconds < end for start, end in periods)
        seen = fault.kind not in ("link-lossy", "link-slow", "switch-drop")
        routed_round = seen and any(
            start + delay <= seconds < end + delay and start + delay < end for start, end in periods
        )
        if not (active or routed_round):
            continue
        hit = _links(fabric, fault)
        state.withdrawn[hit] |= routed_round and not transport.is_mrc
        if active and fault.kind == "link-slow":
            state.speed[hit] /= fault.factor
        elif active:
            state.loss[hit] = 1 - (1 - state.loss[hit]) * (1 - fault.loss)
            state.dark[hit] |= seen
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
    def chosen(index: int | None, count: int) -> Ints:
        return np.arange(count) if index is None else np.array([index])

    planes = chosen(fault.plane, fabric.planes)[:, None, None]
    if fault.host is not None:
        up = fabric.host_uplink(planes, fault.host).ravel()
        return np.concatenate([up, up ^ 1])
    leaves, spines = chosen(fault.leaf, fabric.leaves), chosen(fault.spine, fabric.spines)
    if fault.leaf is None and fault.spine is not None:
        leaves = leaves[leaves // fabric.leaves_per_pod == fault.spine // fabric.spines]
    up = fabric.leaf_uplink(planes, leaves[:, None], spines % fabric.spines).ravel()
    if fault.kind.startswith("switch") and fault.leaf is not None:
        hosts = np.flatnonzero(np.arange(fabric.hosts) // fabric.hosts_per_leaf == fault.leaf)
        up = np.concatenate([up, fabric.host_uplink(planes, hosts).ravel()])
    return np.concatenate([up, up ^ 1])
