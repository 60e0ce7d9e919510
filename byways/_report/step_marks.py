"""Chooses what a run's steps go by: an annotation, `step` spans, or the pattern of its programs."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from byways._report.activity import (
    RECOVERIES,
    SAVES,
    Flags,
    Marks,
    Runs,
    TenantActivity,
    Times,
    covers,
)
from byways._report.step_pattern import find_pattern

FoundBy = Literal["annotation", "span", "pattern"]

_TRAINING = re.compile("train", re.IGNORECASE)


@dataclass(frozen=True)
class Marked:
    """The marks that a tenant's steps go by, and the runs within them."""

    found_by: FoundBy
    marks: Marks
    is_own: Flags


def is_work(activity: TenantActivity, runs: Runs) -> Flags:
    """Whether each run is other than a save's or a recovery's."""
    return ~covers(activity.spans(*SAVES, *RECOVERIES), runs.dispatch_ns)


def choose_marks(activity: TenantActivity, runs: Runs) -> Marked | None:
    usable = is_work(activity, runs)
    device_ns = runs.device_ns()
    ranked = []
    for annotation, marks in activity.marks().items():
        is_own = usable & covers(marks.intervals, runs.dispatch_ns)
        if not _misses_the_programs(marks, runs.dispatch_ns[usable]):
            is_annotation = annotation is not None
            rank = (
                is_annotation,
                bool(_TRAINING.search(annotation or "")),
                device_ns[is_own].sum(),
            )
            ranked.append((rank, Marked("annotation" if is_annotation else "span", marks, is_own)))
    if ranked:
        return max(ranked, key=lambda pair: pair[0])[1]
    if not usable.any():
        return None
    return Marked("pattern", *find_pattern(runs, activity.producers, usable))


def _misses_the_programs(marks: Marks, dispatches_ns: Times) -> bool:
    """As when the marks wrap only the loading of data, and the programs come between them."""
    inside = np.diff(np.searchsorted(dispatches_ns, marks.intervals), axis=1)
    empty = int((inside == 0).sum())
    later = (dispatches_ns >= marks.intervals[0, 0]).sum() - inside.sum()
    return bool(empty > len(inside) / 2 and later >= empty)
