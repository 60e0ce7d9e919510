"""NSCC, Ultra Ethernet's congestion control, with the constants of its reference simulator."""

from byways.cluster.network.packets.state import Record, compiled
from byways.cluster.network.transports import (
    DECREASE_GAIN,
    IDLE_GAIN,
    PROPORTIONAL_GAIN,
    REFERENCE_DELAY_NS,
)

_CALM_DELAY_NS = 1000  # a window of ACKs under this delay starts the fast increase


@compiled
def on_ack(world: Record, flow: Record, size: int, marked: bool, delay: float) -> None:
    """`size` bytes are newly acknowledged, by a packet that queued for `delay`."""
    stale = not marked and delay > world.target_delay  # the queue that delayed it has since drained
    _average_delay(flow, flow.base_rtt / 4 if stale else delay)
    flow.period_bytes += size
    flow.unadjusted_bytes += size
    if _quick_adapt(world, flow, size, marked, delay):
        return
    target = world.target_delay
    step = world.payload * world.scale
    if not marked and delay >= target:
        flow.credit += 5 * step * size
    elif not marked:
        flow.calm_bytes = min(flow.calm_bytes + size, 2**30) if delay < _CALM_DELAY_NS else 0
        if flow.calm_bytes > flow.window:
            flow.window += 0.25 * world.scale * size
        else:
            flow.credit += PROPORTIONAL_GAIN * step * size * (target - delay) / REFERENCE_DELAY_NS
    elif delay >= target:
        flow.calm_bytes = 0
        if flow.mean_delay > target and world.now - flow.decrease_time > flow.base_rtt:
            flow.window *= max(
                0.5, 1 - DECREASE_GAIN * (flow.mean_delay - target) / flow.mean_delay
            )
            flow.decrease_time = world.now
    overdue = world.now - flow.adjust_time > world.network_rtt
    if overdue or flow.unadjusted_bytes > 8 * world.payload:
        growth = flow.credit / flow.window
        if overdue:
            growth += IDLE_GAIN * step
            flow.adjust_time = world.now
        flow.window += growth
        flow.credit = flow.unadjusted_bytes = 0
    _bound(world, flow)


@compiled
def on_loss(world: Record, flow: Record, size: int, trimmed: bool) -> None:
    if trimmed:
        flow.wants_adapt = 1
        _average_delay(flow, world.network_rtt)
    if not (trimmed and _quick_adapt(world, flow, size, marked=True, delay=0.0)):
        flow.window -= size
        _bound(world, flow)


@compiled
def _quick_adapt(world: Record, flow: Record, size: int, marked: bool, delay: float) -> bool:
    """In heavy congestion, cuts the window to what got through. True: ignore this signal."""
    ignoring = flow.ignored_bytes > 0
    flow.ignored_bytes = max(flow.ignored_bytes - size, 0)
    if ignoring and marked:
        return True
    if world.now <= flow.adapt_time:
        return False
    congested = flow.wants_adapt or delay > 4 * world.target_delay
    adapts = flow.adapt_time > 0 and congested and flow.period_bytes < flow.window_limit / 8
    if adapts:
        flow.window = flow.period_bytes
        flow.ignored_bytes = flow.in_flight
        flow.wants_adapt = 0
        flow.credit = flow.unadjusted_bytes = 0
        _bound(world, flow)
    flow.period_bytes = 0
    flow.adapt_time = world.now + flow.base_rtt + world.target_delay
    return bool(adapts)


@compiled
def _average_delay(flow: Record, delay: float) -> None:
    flow.mean_delay += 0.0125 * (delay - flow.mean_delay)


@compiled
def _bound(world: Record, flow: Record) -> None:
    flow.window = min(max(flow.window, world.payload + world.header), flow.window_limit)
