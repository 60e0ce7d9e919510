"""The flow level for flows that spray over a slow link, where max-min shares do not hold.

The slow link's queue fills, marks and trims. Senders skip its entropy values for a while, resend
what it trimmed on others, and shrink their windows. This follows the packet level's rules with
averages in place of packets. Times are in the network's round trips, and sizes in what a healthy
link sends in one.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from byways.cluster.network import transports
from byways.cluster.network.fabric import MAX_HOPS
from byways.cluster.network.fluid_routes import entropy_links
from byways.cluster.network.impairments import LinkState
from byways.cluster.network.workload import Setup
from byways.cluster.topology import Floats, Ints

MAX_VALUES = 2**17  # entropy values of all flows; with more, they get max-min shares

# Fitted to the packet level: the share of a link between switches that these flows can fill, and
# the standard deviation of a busy link's queue.
_FILL = 0.9
_JITTER_PACKETS = 8

_QUARTERS = np.array([-1.15, -0.32, 0.32, 1.15])[:, None]  # the normal distribution's odd octiles
_STEP_RTTS = 0.5
_STEPS_PER_AGE = 500  # a long transfer has settled, so its steps stand for ever more time


class _Paths(NamedTuple):
    """Flow `flows[i]` has `values[i]` entropy values on the path `links[i]`."""

    flows: Ints
    links: Ints
    values: Ints


@dataclass(frozen=True)
class _Signals:
    """What becomes of the packets that are sent on each path."""

    reach: Floats  # by hop too: the share that gets past it
    marked: Floats
    delay: Floats
    skips: Floats  # the turns that its entropy value then misses


class Spraying:
    """Follows the windows of sprayed flows and the queues on their paths, a step at a time.

    Here a flow joins two hosts: flow i is the engine's piece `pieces[i]`. A lane is one flow's
    paths in one plane.
    """

    def __init__(
        self, setup: Setup, state: LinkState, paths: _Paths, pieces: Ints, size_bytes: Floats
    ) -> None:
        fabric = setup.fabric
        flows, links, values = paths
        self.pieces = pieces
        self._size_bytes = size_bytes
        self._transport = setup.transport
        self._rtt_seconds = self._transport.longest_round_trip_seconds(fabric)
        self._unit_bytes = self._rtt_seconds * fabric.link_gbps * 1e9 / 8
        self._packet_size = self._transport.packet_bytes / self._unit_bytes
        queue_sizes = np.array(self._transport.queue_sizes(fabric)) / self._unit_bytes
        self._queue_limit, self._ecn_min, self._ecn_max = queue_sizes
        self._growth = self._transport.payload_bytes * fabric.planes / transports.REFERENCE_BYTES

        self._flows = flows
        self._values = values
        self._arrives = np.where(links >= 0, 1 - state.loss[links], 1).prod(axis=1)
        nics, self._nic = np.unique(links[:, 0], return_inverse=True)
        self._nic_speed = state.speed[nics]
        ids, hops = np.unique(links[:, 1:].T, return_inverse=True)
        self._hops = hops.reshape(MAX_HOPS - 1, -1)
        inner = ids % fabric.links_per_plane >= 2 * fabric.hosts
        self._speed = np.where(ids >= 0, state.speed[ids], np.inf)
        self._capacity = self._speed * np.where(inner, _FILL, 1)
        self._lane = flows * fabric.planes + links[:, 0] // fabric.links_per_plane
        self._lane_values = np.bincount(self._lane, values)[self._lane]
        self._lane_share = self._lane_values / self._by_flow(values)[flows]

        self._base_rtt = np.zeros(flows.max() + 1)
        self._base_rtt[flows] = self._transport.round_trip_seconds(fabric, (links >= 0).sum(axis=1))
        self._base_rtt /= self._rtt_seconds
        self._max_window = transports.WINDOW_RTTS * self._base_rtt * fabric.planes

        self._window = self._max_window
        self._unskipped = np.ones(len(flows))  # the share of its lane's values that get a turn
        self._load = np.zeros(len(ids))
        self._fill = np.zeros(len(ids))  # of each queue; what is over 1 is trimmed

    def step_seconds(self, age_seconds: float) -> float:
        """How long the rates of a step hold, when the flows have been undisturbed for this long."""
        return max(_STEP_RTTS * self._rtt_seconds, age_seconds / _STEPS_PER_AGE)

    def step(self, moving: NDArray[np.bool_]) -> Floats:
        """Moves queues and windows on. Returns the share of each flow that arrives in a second."""
        signals = self._signals()
        turns = self._values / (1 + signals.skips / self._unskipped)  # a send revives one value
        lane_turns = np.bincount(self._lane, turns)[self._lane]
        self._unskipped = np.maximum(lane_turns / self._lane_values, 0.1)
        shares = turns / lane_turns * self._lane_share
        arriving = shares * signals.reach[-1] * self._arrives
        round_trip = self._base_rtt + self._by_flow(arriving * signals.delay)
        rates = np.where(moving, self._window / round_trip, 0)[self._flows] * shares
        rates /= np.maximum(np.bincount(self._nic, rates) / self._nic_speed, 1)[self._nic]

        carried = np.bincount(self._hops.ravel(), (rates * signals.reach).ravel())
        self._load = carried / self._capacity
        rise = _STEP_RTTS * np.minimum(self._load - 1, 2) * np.maximum(self._fill, 1)
        self._fill = np.maximum(self._fill + rise / max(self._queue_limit, 1), 0)
        sent = self._by_flow(rates)
        drift = np.where(moving, self._window_drift(sent, arriving, signals), 0)
        grown = self._window * np.exp(np.minimum(_STEP_RTTS * drift / self._window, 1))
        self._window = np.clip(
            grown, self._packet_size, np.maximum(self._max_window, self._packet_size)
        )

        payload = self._transport.payload_bytes / self._transport.packet_bytes
        delivered = self._by_flow(self._within_links(rates * signals.reach[-1]) * self._arrives)
        return delivered * payload * self._unit_bytes / self._rtt_seconds / self._size_bytes

    def _within_links(self, rates: Floats) -> Floats:
        """A queue that is still filling takes in more than its link sends. That has not arrived."""
        carried = np.bincount(self._hops.ravel(), np.tile(rates, len(self._hops)))
        limited: Floats = rates / np.maximum(carried / self._speed, 1)[self._hops].max(axis=0)
        return limited

    def _signals(self) -> _Signals:
        transport = self._transport
        hops = self._hops
        ecn_range = max(self._ecn_max - self._ecn_min, 1e-9)
        jitter = (
            _JITTER_PACKETS * self._packet_size / np.minimum(self._capacity, 1) / self._queue_limit
        )
        fills = np.maximum(self._fill + _QUARTERS * jitter * np.minimum(self._load, 1) ** 4, 0)
        queues = np.minimum(fills, 1) * self._queue_limit
        unmarked = 1 - np.clip((queues - self._ecn_min) / ecn_range, 0, 1).mean(axis=0)
        reach = np.cumprod((1 / np.maximum(fills, 1)).mean(axis=0)[hops], axis=0)
        marked = 1 - unmarked[hops if transport.ecn_on_last_hop else hops[:-1]].prod(axis=0)
        skips = transport.ecn_skips * marked * reach[-1] + transport.trim_skips * (1 - reach[-2])
        delay = queues.mean(axis=0)[hops].sum(axis=0)
        return _Signals(reach=reach, marked=marked, delay=delay, skips=skips)

    def _window_drift(self, sent: Floats, arriving: Floats, signals: _Signals) -> Floats:
        """NSCC. A mark is acknowledged at once, and other packets in batches."""
        batch = max(transports.ACK_BYTES / self._transport.payload_bytes, 1)
        got = np.maximum(self._by_flow(arriving), 1e-12)
        marks = np.clip(self._by_flow(arriving * signals.marked) / got, 1e-6, 1 - 1e-6)
        marked_delay = self._by_flow(arriving * signals.marked * signals.delay) / got / marks
        clean_delay = self._by_flow(arriving * (1 - signals.marked) * signals.delay) / got
        clean_delay /= 1 - marks
        clean = (1 - marks) ** batch  # the share of ACKs that carry no mark
        acks = got * marks / (1 - clean)  # for each packet sent
        trims = 1 - got
        ack_delay = (1 - clean) * marked_delay + clean * clean_delay
        mean_delay = np.maximum((acks * ack_delay + trims) / (acks + trims), 1e-9)

        slack = np.maximum(transports.TARGET_RTTS - clean_delay, 0) * self._rtt_seconds * 1e9
        credit = transports.PROPORTIONAL_GAIN * slack / transports.REFERENCE_DELAY_NS
        growth = sent * acks * clean * batch * credit / self._window + transports.IDLE_GAIN
        excess = np.maximum(1 - transports.TARGET_RTTS / mean_delay, 0)
        cut = transports.DECREASE_GAIN * excess * self._window / self._base_rtt
        drift: Floats = self._growth * growth - sent * trims - cut
        return drift

    def _by_flow(self, by_path: Floats | Ints) -> Floats:
        return np.bincount(self._flows, by_path).astype(np.float64)


def over_uneven_links(
    setup: Setup,
    state: LinkState,
    sources: Ints,
    targets: Ints,
    size_bytes: Floats,
    chosen: NDArray[np.bool_],
) -> Spraying | None:
    """Follows the `chosen` pieces, if they spray and one has paths that differ in speed."""
    pieces = np.flatnonzero(chosen)
    values = setup.transport.evs_per_flow
    if values == 1 or values * len(pieces) > MAX_VALUES or not (state.speed < 1).any():
        return None
    links = entropy_links(setup, state, sources[pieces], targets[pieces])
    works: NDArray[np.bool_] = np.all((state.loss[links] < 1) | (links < 0), axis=2)
    flows = np.nonzero(works)[0]
    links = links[works]
    speeds = np.where(links >= 0, state.speed[links], 1).min(axis=1)
    is_uneven = (np.diff(speeds) != 0) & (np.diff(flows) == 0)
    if not (works.any(axis=1).all() and is_uneven.any()):
        return None
    rows, counts = np.unique(np.column_stack([flows, links]), axis=0, return_counts=True)
    paths = _Paths(flows=rows[:, 0], links=rows[:, 1:], values=counts)
    return Spraying(setup, state, paths, pieces, size_bytes[pieces])
