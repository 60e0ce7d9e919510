"""NSCC, Ultra Ethernet's congestion control, with the constants of its reference simulator."""

from byways.cluster.network.packets.state import Record, compiled
from byways.cluster.network.transports import (
    DECREASE_GAIN,
    IDLE_GAIN,
    PROPORTIONAL_GAIN,
    REFERENCE_DELAY_NS,
)

_CALM_DELAY = 1000


@compiled
def on_ack(g: Record, flow: Record, size: int, marked: bool, delay: float) -> None:
    """`size` bytes are newly acknowledged, by a packet that queued for `delay`."""
    stale = not marked and delay > g.target_delay  # the queue that delayed it has since drained
    _sample(flow, flow.base_rtt / 4 if stale else delay)
    flow.period_bytes += size
    flow.unadjusted_bytes += size
    if _quick_adapt(g, flow, size, marked, delay):
        return
    target, step = g.target_delay, g.payload * g.scale
    if not marked and delay >= target:
        flow.credit += 5 * step * size
    elif not marked:
        flow.calm_bytes = min(flow.calm_bytes + size, 2**30) if delay < _CALM_DELAY else 0
        if flow.calm_bytes > flow.window:
            flow.window += 0.25 * g.scale * size
        else:
            flow.credit += PROPORTIONAL_GAIN * step * size * (target - delay) / REFERENCE_DELAY_NS
    elif delay >= target:
        flow.calm_bytes = 0
        if flow.mean_delay > target and g.now - flow.decrease_time > flow.base_rtt:
            flow.window *= max(
                0.5, 1 - DECREASE_GAIN * (flow.mean_delay - target) / flow.mean_delay
            )
            flow.decrease_time = g.now
    overdue = g.now - flow.adjust_time > g.network_rtt
    if overdue or flow.unadjusted_bytes > 8 * g.payload:
        flow.window += flow.credit / flow.window + IDLE_GAIN * step * overdue
        flow.credit = flow.unadjusted_bytes = 0
        flow.adjust_time = g.now if overdue else flow.adjust_time
    _bound(g, flow)


@compiled
def on_loss(g: Record, flow: Record, size: int, trimmed: bool) -> None:
    if trimmed:
        flow.wants_adapt = 1
        _sample(flow, g.network_rtt)
    if not (trimmed and _quick_adapt(g, flow, size, True, 0.0)):
        flow.window -= size
        _bound(g, flow)


@compiled
def _quick_adapt(g: Record, flow: Record, size: int, marked: bool, delay: float) -> bool:
    """In heavy congestion, cuts the window to what got through. True: ignore this signal."""
    ignoring = flow.ignored_bytes > 0
    flow.ignored_bytes = max(flow.ignored_bytes - size, 0)
    if ignoring and marked:
        return True
    if g.now <= flow.adapt_time:
        return False
    suffering = flow.wants_adapt or delay > 4 * g.target_delay
    adapts = flow.adapt_time > 0 and suffering and flow.period_bytes < flow.window_limit / 8
    if adapts:
        flow.window, flow.ignored_bytes, flow.wants_adapt = flow.period_bytes, flow.in_flight, 0
        flow.credit = flow.unadjusted_bytes = 0
        _bound(g, flow)
    flow.period_bytes, flow.adapt_time = 0, g.now + flow.base_rtt + g.target_delay
    return bool(adapts)


@compiled
def _sample(flow: Record, delay: float) -> None:
    flow.mean_delay += 0.0125 * (delay - flow.mean_delay)


@compiled
def _bound(g: Record, flow: Record) -> None:
    flow.window = min(max(flow.window, g.payload + g.header), flow.window_limit)
