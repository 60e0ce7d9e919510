"""Splits a run's simulated time into goodput and ml-goodput-measurement's kinds of badput.

As there, a step that is kept is productive from its start to the next step's, less saves and the
like. Here the devices' own time is known too, so a span costs nothing while a step's programs run.
Where tenants share a fleet, a moment is goodput if it is goodput for any of them.
"""

from typing import Any

import numpy as np

from byways._report.activity import (
    SAVES,
    Activity,
    TenantActivity,
    Times,
    covers,
    rows_of,
    without,
)
from byways._report.steps import Steps, TenantSteps

GOODPUT = "GOODPUT"
_RECOVERY = "INFRASTRUCTURE_RECOVERY_FROM_DISRUPTION"
_WASTED = "WASTED_PROGRESS_FROM_DISRUPTION"
_STARTUP = "PROGRAM_STARTUP"
_SLICE_DOWN = "ELASTIC_SLICE_DOWN"
_SCALE_UP = "ELASTIC_SCALE_UP"
_REINITIALIZATION = "ELASTIC_REINITIALIZATION"
_PREP = "TRAINING_PREP"
_SPANS_OF_BADPUT = {
    "UNPRODUCTIVE_CHECKPOINT_SAVE_TIME": SAVES,
    "UNPRODUCTIVE_CHECKPOINT_RESTORE_TIME": ("restore",),
    "DATA_LOADING_SYNC": ("data",),
    _SCALE_UP: ("scale_up",),
    _REINITIALIZATION: ("reinitialize",),
    _STARTUP: ("compile",),
}
_REPORTED_ORDER = (_RECOVERY, *_SPANS_OF_BADPUT, _WASTED, GOODPUT, _SLICE_DOWN, _PREP, "OTHER")
_NO_SLICE_IN_USE = (_RECOVERY, _SLICE_DOWN, _SCALE_UP)


def goodput_summary(
    activity: Activity, steps: Steps | None, slices: int, clock_ns: int
) -> dict[str, Any] | None:
    if steps is None or not clock_ns:
        return None
    claims = _claims(activity, steps, clock_ns)
    in_use = [stretch for tenant in steps.tenants for stretch in _stretches(tenant, clock_ns)]
    edges_ns = rows_of(*(rows for _, rows in claims), *(rows for _, rows in in_use))
    edges_ns = np.unique(np.minimum(edges_ns, float(clock_ns)))
    cells_ns = edges_ns[:-1]  # every interval is a set of whole cells, which start at these times
    cell_seconds = np.diff(edges_ns) / 1e9

    seconds = dict.fromkeys(_REPORTED_ORDER, 0.0)
    is_unclaimed = np.ones(len(cells_ns), bool)
    is_waiting = np.zeros(len(cells_ns), bool)
    for kind, rows in claims:
        is_claimed = is_unclaimed & covers(rows, cells_ns)
        is_unclaimed &= ~is_claimed
        seconds[kind] += float(cell_seconds[is_claimed].sum())
        if kind in _NO_SLICE_IN_USE:
            is_waiting |= is_claimed

    up_seconds = 0.0
    stepping_seconds = 0.0
    for index in range(slices):
        is_up = ~covers(activity.outages[index].rows(), cells_ns)
        own = rows_of(*(rows for used, rows in in_use if index in used or not used))
        up_seconds += float(cell_seconds[is_up].sum())
        stepping_seconds += float(cell_seconds[is_up & ~is_waiting & covers(own, cells_ns)].sum())
    elapsed_seconds = clock_ns / 1e9
    return {
        "fraction": seconds[GOODPUT] / elapsed_seconds,
        "steps": sum(step.kept for step in steps.steps),
        "seconds": seconds,
        "stepping_slice_efficiency": stepping_seconds / slices / elapsed_seconds,
        "available_slice_efficiency": up_seconds / slices / elapsed_seconds,
    }


def _claims(activity: Activity, steps: Steps, clock_ns: int) -> list[tuple[str, Times]]:
    """Where claims overlap, the time goes to the one that comes first here."""
    restarts = activity.restarts.rows()
    by_tenant = [_tenant_claims(activity.tenants[own.tenant], own) for own in steps.tenants]
    gaps = rows_of(*map(_gaps, steps.tenants))
    first_step_ns = min(tenant.steps[0].start_ns for tenant in steps.tenants)
    return [
        (_RECOVERY, rows_of(restarts, activity.suspensions.rows())),
        *((kind, rows_of(*(own[kind] for own in by_tenant))) for kind in by_tenant[0]),
        (_SLICE_DOWN, activity.all_outages()),
        (_PREP, rows_of(np.array([[0.0, first_step_ns]]), _holding(gaps, restarts[:, 0]))),
        (_REINITIALIZATION, gaps),
        ("OTHER", np.array([[0.0, clock_ns]])),
    ]


def _tenant_claims(activity: TenantActivity, own: TenantSteps) -> dict[str, Times]:
    intervals = _intervals(own)
    kept = np.array([step.kept for step in own.steps])
    spans = {kind: activity.spans(*names) for kind, names in _SPANS_OF_BADPUT.items()}
    spans[_STARTUP] = rows_of(spans[_STARTUP], _start_up_excess(own))
    badput = {kind: without(rows, own.working) for kind, rows in spans.items()}
    productive = without(intervals[kept], rows_of(*badput.values()))
    return {GOODPUT: productive, **badput, _WASTED: intervals[~kept]}


def _intervals(own: TenantSteps) -> Times:
    return np.array([(step.start_ns, step.end_ns) for step in own.steps], float)


def _start_up_excess(own: TenantSteps) -> Times:
    """What each step of a start-up took beyond the median of the steps that follow it."""
    excess = []
    for stretch in np.split(np.arange(len(own.steps)), np.flatnonzero(own.resumed)[1:]):
        early = [index for index in stretch if own.steps[index].unsteady == "start-up"]
        later = [
            index for index in stretch if own.steps[index].unsteady not in ("start-up", "failed")
        ]
        usual_seconds = np.median(own.seconds[later]) if later else np.inf
        for index in early:
            if (extra_ns := (own.seconds[index] - usual_seconds) * 1e9) >= 1:
                excess.append((own.steps[index].start_ns, own.steps[index].start_ns + extra_ns))
    return np.array(excess, float).reshape(-1, 2)


def _gaps(own: TenantSteps) -> Times:
    """From the end of the last step before each disruption, to the start of the next."""
    intervals = _intervals(own)
    return np.column_stack([intervals[:-1, 1], intervals[1:, 0]])[own.resumed[1:]]


def _holding(gaps: Times, times_ns: Times) -> Times:
    """The gaps that have one of these times within them, or at an edge."""
    times_ns = np.sort(times_ns)
    up_to_end = np.searchsorted(times_ns, gaps[:, 1], "right")
    return np.asarray(gaps[up_to_end > np.searchsorted(times_ns, gaps[:, 0])])


def _stretches(own: TenantSteps, clock_ns: int) -> list[tuple[frozenset[int], Times]]:
    """The slices in use, and when. They are in use from the time that they are being prepared."""
    ends_ns = [own.steps[index - 1].end_ns for index in np.flatnonzero(own.resumed)[1:]]
    edges_ns = np.array([0, *ends_ns, clock_ns], float)
    return [(used, edges_ns[None, index : index + 2]) for index, used in enumerate(own.slices)]
