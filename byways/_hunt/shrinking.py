"""Cuts a schedule down to the fewest and simplest faults that still show the same finding."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from byways._hunt.moments import Moment, Site, Situation
from byways._hunt.schedules import USUAL_OUTAGE_SECONDS, Schedule, Strike

_CHOICES = 3  # of moments for the last fault, when it is aimed again


def shrink(
    schedule: Schedule,
    plainest_kind: str,
    shows_finding: Callable[[Schedule], bool],
    moments_after: Callable[[Schedule], Sequence[Moment]],
) -> Iterator[Schedule]:
    """Yields better and better schedules, so that its caller may stop at any time."""

    def working_form(candidate: Schedule) -> Schedule | None:
        forms = itertools.chain([candidate], _aimed_again(candidate, moments_after))
        return next(filter(shows_finding, forms), None)

    for subset in _subsets(schedule):
        if smaller := working_form(subset):
            schedule = smaller
            yield schedule
            break
    changes: list[Callable[[Strike], Strike]] = [
        lambda strike: replace(strike, kind=plainest_kind),
        lambda strike: replace(strike, outage_seconds=USUAL_OUTAGE_SECONDS, chip=0),
    ]
    for change, index in itertools.product(changes, range(len(schedule))):
        candidate = _with(schedule, index, change(schedule[index]))
        if candidate != schedule and (simpler := working_form(candidate)):
            schedule = simpler
            yield schedule
    # A trigger in the user's terms still holds after the script has been edited.
    for index in reversed(range(len(schedule))):
        for trigger in schedule[index].moment.triggers:
            candidate = _with(schedule, index, replace(schedule[index], trigger=trigger))
            if shows_finding(candidate):
                schedule = candidate
                yield schedule
                break


def _subsets(schedule: Schedule) -> Iterator[Schedule]:
    """The smallest come first, and among those the ones with the later faults."""
    for size in range(1, len(schedule)):
        yield from reversed(list(itertools.combinations(schedule, size)))


def _with(schedule: Schedule, index: int, strike: Strike) -> Schedule:
    return (*schedule[:index], strike, *schedule[index + 1 :])


def _aimed_again(
    schedule: Schedule, moments_after: Callable[[Schedule], Sequence[Moment]]
) -> Iterator[Schedule]:
    """Changing a fault moves all that follows it, so each is aimed anew at its like."""
    aimed: Schedule = ()
    for index, strike in enumerate(schedule):
        if index and strike.moment == schedule[index - 1].moment:  # two at once
            moments = [aimed[-1].moment]
        else:
            moments = _most_like(strike.moment, moments_after(aimed))
        choices = [(*aimed, replace(strike, moment=moment)) for moment in moments]
        if not choices:
            return
        aimed = choices[0]
    yield from choices


def _most_like(wanted: Moment, moments: Sequence[Moment]) -> list[Moment]:
    """The best few, at different sites. In a recovery, later is better, since more is at stake."""

    def likeness(moment: Moment) -> tuple[bool | int, ...]:
        is_in_recovery = moment.situation in (Situation.RECOVERY, Situation.RESTORE)
        return (
            moment == wanted,
            moment.site == wanted.site and moment.situation == wanted.situation,
            moment.site.activity == wanted.site.activity,
            is_in_recovery,
            moment.site == wanted.site,
            moment.step == wanted.step,
            moment.time_ns if is_in_recovery else -abs(moment.time_ns - middle_ns),
        )

    middle_ns = moments[len(moments) // 2].time_ns if moments else 0
    by_site: dict[Site, Moment] = {}
    for moment in sorted(moments, key=likeness, reverse=True):
        by_site.setdefault(moment.site, moment)
    return list(by_site.values())[:_CHOICES]
