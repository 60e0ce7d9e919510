"""Finds the moments in a run at which a fault would meet the script in a distinct situation.

A script learns of a loss only when it waits for the fleet. So the moments that differ are its
waits, reads and sleeps, and the programs and transfers that those wait for.
"""

import bisect
import enum
import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from byways._client.file_watch import FILE_READ_BACK, FILE_WRITTEN
from byways._report.steps import find_steps
from byways.cluster.config.schema import Config
from byways.programs.timeline.events import Event

SLICE_LOST = "slice lost"  # the name of such a fault's event

_WAITS = ("read", "wait", "store", "callback")
_SAVE_WORDS = ("checkpoint", "snapshot", "save")
_DISTINCT_FIRST = 3  # of a stretch's waits; those between these and the last are taken as alike
_DISTINCT_LAST = 2
_DISTINCT_LAST_IN_RECOVERY = 4


class Situation(enum.Enum):
    """What the script is doing when a fault strikes."""

    STEP = "in a step"
    READ_BACK = "in a read-back"
    TRANSFER = "in a transfer"
    PAUSE = "in a pause"
    SAVE = "in a save"
    COMMIT = "at a save's commit"
    RESTORE = "in a restore"
    RECOVERY = "in a recovery"
    RETURN = "at a slice's return"
    AFTER_RECOVERY = "after a recovery"
    TWO_AT_ONCE = "two at once"


@dataclass(frozen=True, slots=True)
class Site:
    """Stands for a place in the script. Moments that share one are the same code, run again."""

    activity: Situation
    kind: str
    name: str = ""
    spans: tuple[str, ...] = ()
    position: int | None = None  # in its stretch; below 0, it counts from the end


@dataclass(frozen=True, slots=True)
class Moment:
    """A time to strike."""

    time_ns: int
    situation: Situation
    site: Site
    slices: tuple[int, ...] = ()  # that are at work then, if that is known
    step: int | None = None
    triggers: tuple[str, ...] = ()  # that may mean the same in the user's terms, such as step=3


@dataclass(frozen=True)
class Routine:
    """What the fault-free run teaches."""

    step_program: str
    steps: int
    step_seconds: float
    round_trip_ns: int  # a shorter read is a further shard of the array that was just read
    sites: frozenset[Site] = frozenset()


def learn_routine(events: Sequence[Event], config: Config) -> Routine:
    """The step's program is the largest of those that most steps run. Some program must run."""
    found = find_steps(events)
    steps = found.main.steps if found else ()
    start_ns = steps[0].start_ns if steps else 0
    programs = [event for event in events if event.kind == "compute"]
    runs = Counter(event.name for event in programs if event.end_ns > start_ns)

    def rank(event: Event) -> tuple[bool, float, int]:
        return 2 * runs[event.name] > len(steps), event.flops, event.end_ns - event.start_ns

    latency_us = config.network.dcn_latency_us if config.controller.mode == "single" else 0
    routine = Routine(
        step_program=max(programs, key=rank).name,
        steps=len(steps),
        step_seconds=(found and found.main.step_seconds) or 0,
        round_trip_ns=round(2000 * latency_us),
    )
    return replace(routine, sites=frozenset(m.site for m in find_moments(events, routine)))


def find_moments(events: Sequence[Event], routine: Routine, after_ns: int = -1) -> list[Moment]:
    """From the first step on, and later than `after_ns`. They are in order of time."""
    run = _Run(events, routine)
    moments = [*run.in_stretches(), *run.at_ends_of_saves(), *run.at_returns()]
    start_ns = max(after_ns + 1, run.first_step_ns)
    return sorted((m for m in moments if m.time_ns >= start_ns), key=lambda m: m.time_ns)


def losses(events: Sequence[Event]) -> list[Event]:
    return [event for event in events if event.kind == "fault" and event.name == SLICE_LOST]


def is_down(loss: Event, time_ns: int) -> bool:
    ends = json.loads(loss.labels or "{}").get("ends", True)
    return loss.start_ns <= time_ns and (time_ns < loss.end_ns or not ends)


def step_runs(events: Sequence[Event], routine: Routine) -> list[Event]:
    return [e for e in events if e.kind == "compute" and e.name == routine.step_program]


def has_saved(events: Sequence[Event]) -> bool:
    return any(
        event.name == FILE_WRITTEN or (event.name == "checkpoint" and not event.failed)
        for event in events
    )


def roundest_ns(start_ns: int, end_ns: int) -> int:
    """The time with the fewest digits in the middle half of an interval that lacks its end."""
    margin_ns = (end_ns - start_ns) // 4
    low_ns = start_ns + margin_ns
    high_ns = max(end_ns - 1 - margin_ns, low_ns)
    candidates = (high_ns // 10**digits * 10**digits for digits in range(18, -1, -1))
    return int(next(time_ns for time_ns in candidates if time_ns >= low_ns))


class _Run:
    """One run's events, in stretches: each is what lies between two runs of the step's program."""

    def __init__(self, events: Sequence[Event], routine: Routine) -> None:
        self._events = events
        self._routine = routine
        self._spans = [event for event in events if event.kind == "span"]
        self._losses = losses(events)
        self._step_runs = step_runs(events, routine)
        self._compute_ends_ns = sorted(e.end_ns for e in events if e.kind == "compute")
        self._step_ends_ns = [event.end_ns for event in self._step_runs]
        self._wait_ends_ns = [event.end_ns for event in events if event.kind in _WAITS]
        self._recoveries = [self._recovery_from(loss) for loss in self._losses]
        self._nth = _number_by_name(self._spans)
        self._has_step_spans = any(span.name == "step" for span in self._spans)
        self._spans_by_start = sorted(self._spans, key=lambda span: span.start_ns)
        self._span_starts_ns = [span.start_ns for span in self._spans_by_start]
        self._span_reach_ns = list(
            itertools.accumulate((span.end_ns for span in self._spans_by_start), max)
        )
        starts_ns = [event.start_ns for event in (*self._step_runs[:1], *self._losses[:1])]
        self.first_step_ns = min(starts_ns, default=0)

    def in_stretches(self) -> Iterator[Moment]:
        stretch: list[Event] = []
        for event in self._events:
            if event.kind == "compute" and event.name == self._routine.step_program:
                yield from self._in_stretch(stretch)
                stretch = []
                site = Site(Situation.STEP, event.kind, event.name)
                yield self._moment(roundest_ns(event.start_ns, event.end_ns), site, event.slices)
            elif event.kind != "read" or not self._is_further_shard(event):
                stretch.append(event)
        yield from self._in_stretch(stretch)

    def at_ends_of_saves(self) -> Iterator[Moment]:
        for span in self._spans:
            if _is_save(span.name) and not span.failed and span.end_ns > span.start_ns:
                site = Site(Situation.COMMIT, span.kind, span.name)
                yield self._moment(span.end_ns - 1, site)

    def at_returns(self) -> Iterator[Moment]:
        """The slice is back, and the script has yet to find out."""
        for loss in self._losses:
            later = bisect.bisect_right(self._wait_ends_ns, loss.end_ns + 1)
            if loss.end_ns > loss.start_ns and later < len(self._wait_ends_ns):
                time_ns = roundest_ns(loss.end_ns + 1, self._wait_ends_ns[later])
                yield Moment(time_ns, Situation.RETURN, Site(Situation.RETURN, "fault"))

    def _in_stretch(self, stretch: Sequence[Event]) -> Iterator[Moment]:
        timed = [
            (event, time_ns, self._activity(event, time_ns, own_file))
            for event, own_file in zip(stretch, _use_of_files(stretch), strict=True)
            if (time_ns := self._time_in(event)) is not None
        ]
        counts = Counter((activity, event.kind in _WAITS) for event, _, activity in timed)
        seen: Counter[Situation] = Counter()
        for event, time_ns, activity in timed:
            position = None
            if event.kind in _WAITS:
                position = self._position(seen[activity], counts[activity, True], time_ns)
                seen[activity] += 1
            elif event.kind == "upload" and activity != Situation.RESTORE:
                continue  # as good as the wait that follows it
            spans = tuple(span.name for span in self._spans_at(time_ns))
            site = Site(activity, event.kind, event.name, spans, position)
            yield self._moment(time_ns, site, event.slices)

    def _is_further_shard(self, read: Event) -> bool:
        return read.end_ns - read.start_ns < self._routine.round_trip_ns

    def _time_in(self, event: Event) -> int | None:
        """A read that waits for a program is struck once that program has ended."""
        if event.kind not in (*_WAITS, "transfer", "upload", "sleep", "restart"):
            return None
        start_ns = event.start_ns
        ended = bisect.bisect_left(self._compute_ends_ns, event.end_ns)
        if event.kind in _WAITS and ended:
            start_ns = max(start_ns, self._compute_ends_ns[ended - 1] + 1)
        return roundest_ns(start_ns, event.end_ns) if start_ns < event.end_ns else None

    def _position(self, index: int, count: int, time_ns: int) -> int | None:
        last = _DISTINCT_LAST_IN_RECOVERY if self._is_recovering(time_ns) else _DISTINCT_LAST
        if count - index <= last:
            return index - count
        return index if index < _DISTINCT_FIRST else None

    def _activity(self, event: Event, time_ns: int, own_file: Situation | None) -> Situation:
        names = [span.name for span in self._spans_at(time_ns)]
        if any("restore" in name for name in names):
            return Situation.RESTORE
        if any(map(_is_save, names)):
            return Situation.SAVE
        if own_file is not None:
            return own_file
        if event.kind in ("sleep", "restart"):
            return Situation.PAUSE
        by_kind = {"read": Situation.READ_BACK, "transfer": Situation.TRANSFER}
        return by_kind.get(event.kind, Situation.STEP)

    def _moment(self, time_ns: int, site: Site, slices: tuple[int, ...] = ()) -> Moment:
        spans = self._spans_at(time_ns)
        step = self._step_at(time_ns, spans)
        triggers = [f"step={step}"] if step is not None and self._has_step_trigger else []
        for span in spans:
            if span.name != "step" and not set(span.name) & set("\"'="):
                nth = f" nth={self._nth[id(span)]}" if self._nth[id(span)] > 1 else ""
                during = f"during={span.name.replace(' ', '-')}{nth}"
                triggers[:0] = [during, f"{during} at=end"]
        return Moment(
            time_ns=time_ns,
            situation=self._situation(time_ns, site),
            site=site,
            slices=slices,
            step=step,
            triggers=tuple(triggers),
        )

    def _situation(self, time_ns: int, site: Site) -> Situation:
        if not self._losses or time_ns < self._losses[0].start_ns:
            return site.activity
        if site.activity == Situation.RESTORE:
            return Situation.RESTORE
        if self._is_recovering(time_ns):
            return Situation.RECOVERY
        has_returned = any(loss.start_ns < loss.end_ns <= time_ns for loss in self._losses)
        if has_returned and site not in self._routine.sites:  # such as growing back
            return Situation.RETURN
        return Situation.AFTER_RECOVERY

    @property
    def _has_step_trigger(self) -> bool:
        return self._has_step_spans or "step" in self._routine.step_program

    def _step_at(self, time_ns: int, spans: Collection[Event]) -> int | None:
        """With no labels, steps can be counted only until a fault may have undone some."""
        for span in spans:
            label = json.loads(span.labels or "{}").get("step")
            if span.name == "step" and isinstance(label, int):
                return label
        is_repeated = len(self._step_runs) == self._routine.steps or bool(self._losses)
        if self._has_step_spans or not is_repeated:
            return None
        if self._losses and time_ns >= self._losses[0].start_ns:
            return None
        ended = bisect.bisect_right(self._step_ends_ns, time_ns)
        is_running = ended < len(self._step_runs) and self._step_runs[ended].start_ns <= time_ns
        return ended if is_running else max(ended - 1, 0)

    def _spans_at(self, time_ns: int) -> list[Event]:
        first = bisect.bisect_right(self._span_reach_ns, time_ns)
        last = bisect.bisect_right(self._span_starts_ns, time_ns)
        return [span for span in self._spans_by_start[first:last] if time_ns < span.end_ns]

    def _recovery_from(self, loss: Event) -> tuple[int, float]:
        """It lasts until the script has noticed, and the step's program has started again."""
        noticed = bisect.bisect_right(self._wait_ends_ns, loss.start_ns)
        noticed_ns = self._wait_ends_ns[noticed] if noticed < len(self._wait_ends_ns) else 0
        starts_ns = (run.start_ns for run in self._step_runs if run.start_ns > noticed_ns)
        return noticed_ns, next(starts_ns, float("inf"))

    def _is_recovering(self, time_ns: int) -> bool:
        return any(start_ns <= time_ns < end_ns for start_ns, end_ns in self._recoveries)


def _is_save(span_name: str) -> bool:
    return "restore" not in span_name and any(word in span_name for word in _SAVE_WORDS)


def _number_by_name(spans: Sequence[Event]) -> dict[int, int]:
    """Each span's `nth`, by its `id`."""
    counts: Counter[str] = Counter()
    numbers = {}
    for span in sorted(spans, key=lambda span: span.start_ns):
        counts[span.name] += 1
        numbers[id(span)] = counts[span.name]
    return numbers


def _use_of_files(stretch: Sequence[Event]) -> list[Situation | None]:
    """For each event, whether it is part of a save or a restore that the script makes by itself.

    A save is what leads up to the stretch's last write, since the last metric or pause. Its commit
    is the part that follows its first write, or else the last wait before that.
    """
    uses: list[Situation | None] = [None] * len(stretch)
    names = [event.name if event.kind == "metric" else None for event in stretch]
    if FILE_READ_BACK in names:
        first = names.index(FILE_READ_BACK)
        uses[first:] = [Situation.RESTORE] * (len(stretch) - first)
    if writes := [index for index, name in enumerate(names) if name == FILE_WRITTEN]:
        for index in reversed(range(writes[-1])):
            is_other_metric = names[index] not in (None, FILE_WRITTEN)
            if index < writes[0] and (is_other_metric or stretch[index].kind == "sleep"):
                break
            uses[index] = Situation.SAVE
        waits = [i for i in range(writes[-1]) if uses[i] and stretch[i].kind in (*_WAITS, "sleep")]
        if waits and uses[waits[-1]] == Situation.SAVE:
            uses[waits[-1]] = Situation.COMMIT
    return uses
