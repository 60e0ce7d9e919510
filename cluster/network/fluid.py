"""The flow level's engine, for `byways net` and for jobs: flows as fluids that share links.

A flow has one or more pieces, and ends when all are sent. Flows share links max-min fairly, and a
flow's pieces advance in step. Pieces that spray over uneven links are held to `Spraying`'s rates.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from byways.cluster.network.fluid_routes import Routes
from byways.cluster.network.fluid_spraying import Spraying
from byways.cluster.topology import Floats, Ints

Mask = NDArray[np.bool_]

_FASTEST_RATE = 1e30  # in flows a second, for one that needs no link
_SLOWEST_RATE = 1e-30
_TIE_SECONDS = 1e-12  # ends that are this close take one step


@dataclass(frozen=True)
class Routing:
    """What the flows ask of the links, from one change of the links to the next."""

    routes: Routes  # on all links but those that `spraying` follows
    weights: Floats  # by flow: on a full link, the flows' rates times their weights are equal
    until_seconds: float
    pauses: bool = False  # links pause one another, as under PFC
    rounding: float = 0  # rates and ends within this share of each other count as one
    spraying: Spraying | None = None


@dataclass(frozen=True)
class Progress:
    """How far the flows have come at one moment."""

    seconds: float
    owners: Ints  # by piece, in order: its flow
    unsent: Floats  # by piece: the share that is still to send
    start_seconds: Floats  # this and the rest are by flow
    stall_seconds: Floats  # when it lost its last path; NaN if it is not stalled
    end_seconds: Floats  # when it was all sent, or gave up; infinite until then
    failed: Mask

    @staticmethod
    def unstarted(start_seconds: Floats, pieces: Ints | int) -> "Progress":
        count = len(start_seconds)
        owners = np.repeat(np.arange(count), pieces)
        return Progress(
            seconds=0,
            owners=owners,
            unsent=np.ones(len(owners)),
            start_seconds=start_seconds,
            stall_seconds=np.full(count, math.nan),
            end_seconds=np.full(count, math.inf),
            failed=np.zeros(count, bool),
        )

    def changed(self, seconds: float, kept: Mask, added: "Progress") -> "Progress":
        """The `kept` flows and then the `added` ones, numbered afresh."""
        kept_pieces = kept[self.owners]
        numbers = np.cumsum(kept) - 1
        return Progress(
            seconds=seconds,
            owners=np.append(numbers[self.owners[kept_pieces]], added.owners + kept.sum()),
            unsent=np.append(self.unsent[kept_pieces], added.unsent),
            start_seconds=np.append(self.start_seconds[kept], added.start_seconds),
            stall_seconds=np.append(self.stall_seconds[kept], added.stall_seconds),
            end_seconds=np.append(self.end_seconds[kept], added.end_seconds),
            failed=np.append(self.failed[kept], added.failed),
        )


def advance(
    progress: Progress,
    routing_at: Callable[[float], Routing],
    retry_seconds: Floats,
    limit_seconds: float = math.inf,
) -> Iterator[Progress]:
    """Yields the progress at each change of rates, until all flows have ended or the limit."""
    routing = None
    was_moving = np.zeros(len(progress.failed), bool)
    disturbed_seconds = progress.seconds
    while progress.seconds < limit_seconds and np.isinf(progress.end_seconds).any():
        now = progress.seconds
        if routing is None or now >= routing.until_seconds:
            routing = routing_at(now)
            disturbed_seconds = now
        senders = _senders(progress, routing.routes.blocked, retry_seconds)
        if (senders.moving & ~was_moving).any():
            disturbed_seconds = now
        was_moving = senders.moving
        until = min(limit_seconds, routing.until_seconds, senders.next_wake_seconds)
        progress = _step(progress, routing, senders, until, age_seconds=now - disturbed_seconds)
        yield progress


@dataclass(frozen=True)
class _Senders:
    """What each flow's sender does now."""

    moving: Mask
    giving_up: Mask
    stall_seconds: Floats
    next_wake_seconds: float  # when the next one starts, resumes or gives up


def _senders(progress: Progress, blocked: Mask, retry_seconds: Floats) -> _Senders:
    """A stalled flow resumes at its first retry that finds a path, and gives up at its last."""
    now = progress.seconds
    slack = 1e-10 + 4 * math.ulp(now)
    running = np.isinf(progress.end_seconds)
    started = running & (progress.start_seconds <= now)
    stall_seconds = np.where(started & blocked, np.fmin(progress.stall_seconds, now), math.nan)
    stall_seconds = np.fmin(stall_seconds, progress.stall_seconds)
    stalled = running & ~np.isnan(stall_seconds)

    last = len(retry_seconds) - 1
    retries = np.searchsorted(retry_seconds[:last], now - stall_seconds[stalled] - slack)
    retries[blocked[stalled]] = last
    wake_seconds = progress.start_seconds.copy()
    wake_seconds[stalled] = stall_seconds[stalled] + retry_seconds[retries]
    awake = started & (wake_seconds <= now + slack)
    giving_up = np.zeros_like(awake)
    giving_up[stalled] = awake[stalled] & (retries == last)
    return _Senders(
        moving=awake & ~giving_up,
        giving_up=giving_up,
        stall_seconds=np.where(awake, math.nan, stall_seconds),
        next_wake_seconds=wake_seconds[running & ~awake].min(initial=math.inf),
    )


def _step(
    progress: Progress, routing: Routing, senders: _Senders, until: float, age_seconds: float
) -> Progress:
    """Runs for as long as the present rates hold, and no later than `until`."""
    now = progress.seconds
    owners = progress.owners
    sending = senders.moving[owners] & (progress.unsent > 0)
    rates = _fair_rates(routing, senders.moving)[owners]
    if (spraying := routing.spraying) and sending[spraying.pieces].any():
        sprayed = spraying.pieces
        rates[sprayed] = np.minimum(rates[sprayed], spraying.step(sending[sprayed]))
        until = min(until, now + spraying.step_seconds(age_seconds))
    rates = np.maximum(rates, _SLOWEST_RATE)

    piece_ends = np.where(sending, now + progress.unsent / rates, now)
    ends = np.where(senders.moving, now, math.inf)
    np.maximum.at(ends, owners, piece_ends)
    ends[senders.giving_up] = now
    until = min(until, ends.min() * (1 + routing.rounding) + _TIE_SECONDS)
    left = np.maximum(progress.unsent - rates * (until - now), _SLOWEST_RATE)
    left[piece_ends <= until] = 0
    return Progress(
        seconds=until,
        owners=owners,
        unsent=np.where(sending, left, progress.unsent),
        start_seconds=progress.start_seconds,
        stall_seconds=senders.stall_seconds,
        end_seconds=np.where(ends <= until, ends, progress.end_seconds),
        failed=progress.failed | senders.giving_up,
    )


def _fair_rates(routing: Routing, moving: Mask) -> Floats:
    """The share of each moving flow that is sent in a second."""
    routes = routing.routes
    rates = np.full(len(moving), _FASTEST_RATE)
    kept = moving[routes.flows]
    flows = routes.flows[kept]
    speeds = _fair_speeds(
        flows=flows,
        links=routes.links[kept],
        demands=routes.busy_seconds[kept] / routing.weights[flows],
        count=len(moving),
        hops=routes.hops[kept] if routing.pauses else None,
        rounding=max(routing.rounding, 1e-9),
    )
    np.divide(speeds, routing.weights, out=rates, where=speeds > 0)
    return rates


def _fair_speeds(
    flows: Ints,
    links: Ints,
    demands: Floats,
    count: int,
    hops: Ints | None,
    rounding: float,
) -> Floats:
    """Progressive filling. At speed 1, flow `flows[i]` takes the share `demands[i]` of `links[i]`.

    Given `hops`, links pause one another as under PFC: a flow that is held back also holds back
    those that share an earlier link with it.
    """
    speeds = np.zeros(count)
    level = 0.0  # the speed of the flows that are still growing
    spare = np.ones(int(links.max(initial=0)) + 1)
    while len(flows):
        demand = np.bincount(links, demands, len(spare))
        room = spare[links] / demand[links]
        rise = float(room.min())
        level += rise
        spare = np.maximum(spare - rise * demand, 0)
        full = room <= rise + level * rounding
        frozen = np.zeros(count, bool)
        frozen[flows[full]] = True
        if hops is not None:
            last_full_hop = np.zeros(count, np.int64)
            np.maximum.at(last_full_hop, flows[full], hops[full])
            paused = np.zeros(len(spare), bool)
            paused[links[hops < last_full_hop[flows]]] = True
            frozen[flows[paused[links]]] = True
        speeds[frozen] = level
        growing = ~frozen[flows]
        flows, links, demands = flows[growing], links[growing], demands[growing]
        hops = None if hops is None else hops[growing]
    return speeds
