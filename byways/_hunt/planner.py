"""Chooses the next schedule: the situation that has had the least of its share, and in that the
place in the script that has been tried least."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from byways._hunt.moments import Moment, Routine, Site, Situation, find_moments, is_down, losses
from byways._hunt.schedules import USUAL_OUTAGE_SECONDS, Schedule, Strike, situation_of
from byways.cluster.config.schema import Config
from byways.programs.timeline.events import Event

# Each situation's share of the schedules. Assumed, from where recovery code has most branches.
_SHARES = {
    Situation.STEP: 3,
    Situation.SAVE: 2.5,
    Situation.RECOVERY: 4,
    Situation.READ_BACK: 2,
    Situation.COMMIT: 1.5,
    Situation.RESTORE: 2,
    Situation.TWO_AT_ONCE: 2,
    Situation.RETURN: 1.5,
    Situation.AFTER_RECOVERY: 3,
    Situation.TRANSFER: 1,
    Situation.PAUSE: 1,
}
_MOST_FAULTS = 4
_AIMS_AT_A_SITE = 64  # a sample, so that memory does not grow with the schedules
_LONG_OUTAGE_SECONDS = 120
_SHORTEST_OUTAGE_SECONDS = 1
_BUSY_OUTAGE_SECONDS = 0.02
_PLAINEST_KIND_SHARE = 0.6
_TRIES_FOR_A_FINDING = 2  # a site that gave one is likely to give the same again
_ATTEMPTS = 200  # to draw a schedule that is new

_T = TypeVar("_T", bound=Hashable)


@dataclass(frozen=True, slots=True)
class _Aim:
    """A moment, and the faults that lead to it."""

    earlier: Schedule
    moment: Moment
    down: frozenset[int]  # the slices that are lost already


class Planner:
    """Draws schedules from a seed, and from the runs that it has been shown."""

    def __init__(self, config: Config, kinds: Sequence[str], routine: Routine) -> None:
        self.situations: set[Situation] = set()  # that have arisen in any run
        self._config = config
        self._kinds = kinds
        self._routine = routine
        self._random = random.Random(config.seed)
        self._aims: dict[Situation, dict[Site, list[_Aim]]] = defaultdict(dict)
        self._offers: Counter[tuple[Situation, Site]] = Counter()
        self._tries: Counter[Hashable] = Counter()
        self._planned: set[int] = set()  # hashes
        few_steps_seconds = float(f"{2.5 * routine.step_seconds:.1g}")
        self._outages_seconds = [
            USUAL_OUTAGE_SECONDS,
            max(_SHORTEST_OUTAGE_SECONDS, few_steps_seconds),
            max(_LONG_OUTAGE_SECONDS, 2 * few_steps_seconds),
        ]

    def learn(self, schedule: Schedule, events: Sequence[Event]) -> None:
        """Takes a run that ended well. Later faults may be aimed at what it did."""
        if len(schedule) >= _MOST_FAULTS:
            return
        lost = losses(events)
        after_ns = -1
        if schedule:
            after_ns = max([schedule[-1].moment.time_ns, *(loss.start_ns for loss in lost)])
        for moment in find_moments(events, self._routine, after_ns):
            down = (loss.slices[0] for loss in lost if is_down(loss, moment.time_ns))
            self._offer(_Aim(earlier=schedule, moment=moment, down=frozenset(down)))

    def note_failure(self, schedule: Schedule, events: Sequence[Event]) -> None:
        """Takes a run that did not. Further faults there would only meet the same failure."""
        self.situations.update(each.situation for each in find_moments(events, self._routine))
        self._tries[situation_of(schedule), schedule[-1].moment.site] += _TRIES_FOR_A_FINDING

    def shorten_outages(self, too_long_seconds: float) -> None:
        """For a script that retries with no pause, each simulated second is costly."""
        most_seconds = min(_BUSY_OUTAGE_SECONDS, too_long_seconds / 2)
        self._outages_seconds = [min(each, most_seconds) for each in self._outages_seconds]

    def plan(self) -> Schedule | None:
        """None if there seem to be no more."""
        for _ in range(_ATTEMPTS if self._aims else 0):
            schedule = self._draw()
            key = hash(tuple(strike.text(self._config) for strike in schedule))
            if key not in self._planned:
                self._planned.add(key)
                return schedule
        return None

    def _offer(self, aim: _Aim) -> None:
        """Reservoir sampling, in which an aim that needs more faults is less likely to stay."""
        moment = aim.moment
        situations = [moment.situation]
        if self._config.fleet.slices > 1 and not aim.earlier:
            situations.append(Situation.TWO_AT_ONCE)
        for situation in situations:
            self.situations.add(situation)
            aims = self._aims[situation].setdefault(moment.site, [])
            self._offers[situation, moment.site] += 1
            reach = self._offers[situation, moment.site] * max(len(aim.earlier), 1)
            if len(aims) < _AIMS_AT_A_SITE:
                aims.append(aim)
            elif (index := self._random.randrange(reach)) < len(aims):
                aims[index] = aim

    def _draw(self) -> Schedule:
        arisen = [situation for situation in _SHARES if situation in self._aims]
        situation = min(arisen, key=lambda each: self._tries[each] / _SHARES[each])
        self._tries[situation] += 1
        site = self._least_tried(situation, self._aims[situation])
        aim = self._choose_aim(situation, self._aims[situation][site])
        strike = self._strike(aim, (situation, site))
        if situation != Situation.TWO_AT_ONCE:
            return (*aim.earlier, strike)
        others = [index for index in range(self._config.fleet.slices) if index != strike.slice]
        takes_all = len(others) < _MOST_FAULTS and self._random.random() < 1 / 3
        chosen = others if takes_all else [self._random.choice(others)]
        outage_seconds = self._random.choice(self._outages_seconds)
        return (strike, *(replace(strike, slice=i, outage_seconds=outage_seconds) for i in chosen))

    def _choose_aim(self, situation: Situation, aims: Sequence[_Aim]) -> _Aim:
        """Of the number of earlier faults that is due, at the time and step struck least."""
        depth = min(
            sorted({len(aim.earlier) for aim in aims}),
            key=lambda depth: (1 + self._tries[situation, depth]) * (1 + depth),
        )
        self._tries[situation, depth] += 1
        aims = [aim for aim in aims if len(aim.earlier) == depth]
        self._random.shuffle(aims)
        aim = min(aims, key=lambda aim: (self._tries[aim.moment], self._tries[aim.moment.step]))
        self._tries.update([aim.moment.step] if aim.earlier else [aim.moment, aim.moment.step])
        return aim

    def _strike(self, aim: _Aim, place: Hashable) -> Strike:
        every = range(self._config.fleet.slices)
        working = [index for index in aim.moment.slices or every if index not in aim.down]
        index = self._least_tried(("slice", place), working or every)
        kind = self._kinds[0]
        if len(self._kinds) > 1 and self._random.random() > _PLAINEST_KIND_SHARE:
            kind = self._least_tried("kind", self._kinds[1:])
        if kind == "host-stall" and aim.earlier and self._kinds[0] != kind:
            kind = self._kinds[0]  # its loss comes only after a timeout, and would miss the moment
        return Strike(
            kind=kind,
            slice=index,
            moment=aim.moment,
            outage_seconds=self._least_tried(("outage", place, index), self._outages_seconds),
            chip=self._random.randrange(self._config.hardware.shape.chips),
        )

    def _least_tried(self, context: Hashable, choices: Iterable[_T]) -> _T:
        """Counts the one that it returns. The seed breaks ties."""
        shuffled = list(dict.fromkeys(choices))
        self._random.shuffle(shuffled)
        chosen = min(shuffled, key=lambda choice: self._tries[context, choice])
        self._tries[context, chosen] += 1
        return chosen
