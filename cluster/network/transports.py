"""The transports, as the settings in which they differ. `docs/network.md` gives origins."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from byways.cluster.network.fabric import Fabric
from byways.cluster.topology import Ints

TransportName = Literal["mrc", "spray_nscc", "spray_oblivious_nscc", "ecmp_nscc", "ecmp_roce_pfc"]

CONTROL_BYTES = 64  # of an ACK, a probe or a trimmed packet

# NSCC's, as in htsim. Both levels use them.
ACK_BYTES = 16_384
WINDOW_RTTS = 1.5
TARGET_RTTS = 0.75
REFERENCE_BYTES = 150_000  # the gains are for a network with this product and this delay
REFERENCE_DELAY_NS = 12_000
PROPORTIONAL_GAIN = 4
IDLE_GAIN = 0.15
DECREASE_GAIN = 0.8

_TIMEOUT_RTTS = 7.8  # as in htsim
_FIXED_RETRIES = 7
_DOUBLING_RETRIES = 17
_PROBE_SECONDS = 0.1  # assumed: the longest that a stalled MRC flow goes between probes
_MOST_PROBES = 2048  # in one timeout, which bounds the work for links of very long latency


@dataclass(frozen=True)
class Transport:
    """How NICs spread packets over paths, and how they and the switches meet congestion and loss.

    An entropy value (EV) is the header field that picks a packet's path. Sizes that are None
    follow from the fabric's bandwidth-delay product.
    """

    name: TransportName
    evs_per_flow: int
    ecn_skips: int = 0  # how many turns an entropy value misses for a mark
    trim_skips: int = 0
    most_skips: int = 0
    payload_bytes: int = 4096
    header_bytes: int = 64
    ecn_on_last_hop: bool = True
    queue_bytes: int | None = None
    ecn_min_bytes: int | None = None
    ecn_max_bytes: int | None = None
    pfc_pause_bytes: int = 15 * 4096
    pfc_resume_bytes: int = 12 * 4096
    reconvergence_seconds: float = 3
    roce_timeout_seconds: float = 4.096e-6 * 2**20

    @property
    def is_mrc(self) -> bool:
        """It routes at the source, so it needs no reconvergence, and it retires lossy paths."""
        return self.name == "mrc"

    @property
    def is_roce(self) -> bool:
        return self.name == "ecmp_roce_pfc"

    @property
    def packet_bytes(self) -> int:
        return self.payload_bytes + self.header_bytes

    def round_trip_seconds(self, fabric: Fabric, link_hops: Any) -> Any:
        """Of a full packet and its ACK, on idle links."""
        sending = (self.packet_bytes + CONTROL_BYTES) * 8 / (fabric.link_gbps * 1e9)
        switching = 2e-6 * fabric.switch_latency_us * (link_hops - 1)
        return link_hops * (2e-6 * fabric.link_latency_us + sending) + switching

    def longest_round_trip_seconds(self, fabric: Fabric) -> float:
        return float(self.round_trip_seconds(fabric, max(fabric.most_switch_hops + 1, 4)))

    def queue_sizes(self, fabric: Fabric) -> tuple[float, float, float]:
        """In bytes: a healthy link's whole queue, and where its marks begin and become certain."""
        in_flight_bytes = self.longest_round_trip_seconds(fabric) * fabric.link_gbps * 1e9 / 8
        product_bytes = max(in_flight_bytes, 8 * self.packet_bytes)
        return (
            self.queue_bytes or product_bytes,
            self.ecn_min_bytes or 0.2 * product_bytes,
            self.ecn_max_bytes or 0.8 * product_bytes,
        )

    def retry_seconds(self, fabric: Fabric) -> tuple[float, ...]:
        """When a stalled flow tries again, from the start of the stall. At the last, it fails.

        MRC goes on probing its paths while a long timeout runs, and resumes once one answers.
        """
        if self.is_roce:
            timeouts = [self.roce_timeout_seconds] * (_FIXED_RETRIES + 1)
        else:
            base = _TIMEOUT_RTTS * self.longest_round_trip_seconds(fabric)
            doubling = [base * 2**power for power in range(1, _DOUBLING_RETRIES + 1)]
            timeouts = [base] * _FIXED_RETRIES + doubling
        if self.is_mrc:
            timeouts = [gap for timeout in timeouts for gap in _gaps_between_probes(timeout)]
        return tuple(itertools.accumulate(timeouts))


def _gaps_between_probes(timeout_seconds: float) -> list[float]:
    count = min(math.ceil(timeout_seconds / _PROBE_SECONDS), _MOST_PROBES)
    return [timeout_seconds / count] * count


TRANSPORTS: dict[str, Transport] = {
    "mrc": Transport(
        "mrc",
        evs_per_flow=128,
        ecn_skips=1,
        trim_skips=1,
        most_skips=1,
        header_bytes=162,
        ecn_on_last_hop=False,
    ),
    "spray_nscc": Transport(
        "spray_nscc", evs_per_flow=128, ecn_skips=1, trim_skips=4, most_skips=15
    ),
    "spray_oblivious_nscc": Transport("spray_oblivious_nscc", evs_per_flow=128),
    "ecmp_nscc": Transport("ecmp_nscc", evs_per_flow=1),
    "ecmp_roce_pfc": Transport("ecmp_roce_pfc", evs_per_flow=1),
}


def configured(name: str, **settings: Any) -> Transport:
    """The named transport, with each of `settings` that is not None in place of its own."""
    given = {key: value for key, value in settings.items() if value is not None}
    return replace(TRANSPORTS[name], **given)


def entropy_paths(fabric: Fabric, transport: Transport, keys: Ints, seed: int) -> tuple[Ints, Ints]:
    """The plane and path of each entropy value of the flows with these `keys`, a row for each."""
    if transport.evs_per_flow == 1:
        count = 1
    else:  # the same number in each plane
        count = max(transport.evs_per_flow // fabric.planes, 1) * fabric.planes
    hashed = _hash(keys, count, seed)
    if count == 1:
        planes = hashed // fabric.paths_per_plane % fabric.planes
    else:
        planes = np.broadcast_to(np.arange(count) * fabric.planes // count, hashed.shape)
    return planes, hashed % fabric.paths_per_plane


def _hash(keys: Ints, count: int, seed: int) -> Ints:
    """`count` hashes of each key, by SplitMix64's finisher."""
    mixed = (keys[:, None].astype(np.uint64) << np.uint64(16)) + np.arange(count, dtype=np.uint64)
    mixed += np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, odd in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(odd)
    return (mixed >> np.uint64(20)).astype(np.int64)
