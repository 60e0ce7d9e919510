"""A hunt from start to end: learn the script, try schedules, and shrink and replay each finding."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import structlog

from byways._client.script import Script
from byways._hunt.moments import Moment, Situation, find_moments, learn_routine, losses
from byways._hunt.planner import Planner
from byways._hunt.schedules import Schedule, situation_of
from byways._hunt.shrinking import shrink
from byways._hunt.story import tell_story
from byways._hunt.verdicts import Judge, Verdict, metrics_of
from byways._launcher.fleet import FleetOptions
from byways._launcher.many_runs import Driver
from byways._launcher.tally import Tally
from byways._launcher.warm_worker import Case, Outcome
from byways._launcher.watchdog import Limits
from byways.cluster.errors import ConfigError
from byways.programs.timeline.events import Event

_FIRST_LIMITS = Limits(blocked_wall_seconds=120)  # it may be fetching its data
_SLACK = 3  # times what the fault-free run needed
_REPLAY_PATIENCE = 4  # times the search's
_SMALLEST_ROUND = 6
_LARGEST_ROUND = 512
_SEARCH_SHARE = 0.75  # of a time budget, once there is something to shrink
_OUTPUT_LINES = 15

_log = structlog.get_logger()


@dataclass(frozen=True)
class Request:
    """What the user asked for. Faults in the configuration are in every run."""

    script: Script
    options: FleetOptions
    schedules: int | None
    kinds: Sequence[str]
    same: Sequence[str]
    tolerance: float
    budget_wall_seconds: float = math.inf


@dataclass
class Finding:
    """A cause, and the best schedule for it so far."""

    verdict: Verdict
    schedule: Schedule
    story: list[str]
    output: str
    situations: Counter[Situation] = field(default_factory=Counter)  # of the schedules that met it
    is_shrunk: bool = False
    is_replayed: bool | None = None  # None until that has been tried


@dataclass
class Results:
    """All that a hunt knows so far. It is whole at any time, since Ctrl-C may come at any."""

    schedules: int = 0
    other_runs: int = 0  # with no faults, and to shrink and replay
    repeats: bool | None = None
    leaves_files: bool = False
    findings: dict[tuple[str, str], Finding] = field(default_factory=dict)  # by cause
    set_aside: dict[tuple[str, str], Finding] = field(default_factory=dict)  # no findings
    covered: Counter[Situation] = field(default_factory=Counter)
    arisen: set[Situation] = field(default_factory=set)
    ending: str = "finished"

    @property
    def judged(self) -> int:
        unjudged = [each for each in self.set_aside.values() if each.verdict.kind == "not judged"]
        return self.schedules - sum(each.situations.total() for each in unjudged)


class _OutOfTime(Exception):
    """The time budget is spent."""


class Hunt:
    """Fills in `results` as it goes."""

    def __init__(self, request: Request, results: Results, driver: Driver, tally: Tally) -> None:
        self._request = request
        self._config = request.options.config
        self._results = results
        self._driver = driver
        self._tally = tally
        self._stage = "Running the script with no faults"
        self._deadline_wall_seconds = request.budget_wall_seconds
        self._case = Case(script=request.script, options=request.options, limits=_FIRST_LIMITS)
        self._recovers_with_no_survivor = False

    def run(self) -> None:
        try:
            self._learn()
            try:
                with contextlib.suppress(_OutOfTime):
                    self._search()
            finally:
                self._excuse_total_losses()
            self._deadline_wall_seconds = self._request.budget_wall_seconds
            for cause, finding in list(self._results.findings.items()):
                self._stage = f"Shrinking a finding ({finding.verdict.kind})"
                self._shrink(finding)
                self._replay(finding)
                if not finding.is_replayed and finding.verdict.kind in ("hang", "no progress"):
                    reason = "the script seemed stuck, but ended when it was given longer"
                    finding.verdict = Verdict("not judged", "slow", reason)
                    self._results.set_aside[cause] = self._results.findings.pop(cause)
        except _OutOfTime:
            self._results.ending = "out of time"

    def _learn(self) -> None:
        first = self._run_once(())
        self._check_first_run(first)
        expected = metrics_of(first.events)
        routine = learn_routine(first.events, self._config)
        self._judge = Judge(
            routine=routine,
            slices=self._config.fleet.slices,
            expected={name: expected[name] for name in self._request.same},
            tolerance=self._request.tolerance,
        )
        self._note_files(first)
        if replaced := first.footprint.replaced:
            self._say(f"{replaced[0]} is there already, so every run starts from a copy of it")
        self._stage = "Checking that the script repeats"
        second = self._check_repeats(first)
        self._case = replace(self._case, limits=_limits(first, second))
        self._first = first
        self._planner = Planner(self._config, self._request.kinds, routine)
        self._planner.learn((), first.events)
        self._results.arisen = self._planner.situations
        self._say(f"With no faults, the script runs {routine.steps:,} steps")

    def _check_first_run(self, outcome: Outcome) -> None:
        if outcome.exit_status or outcome.stop:
            lines = (outcome.output or outcome.launcher_output).splitlines()[-_OUTPUT_LINES:]
            ending = "hangs" if outcome.stop else f"exits with status {outcome.exit_status}"
            raise ConfigError(
                "\n  ".join([f"with no faults the script {ending}; fix that first", *lines])
            )
        if not any(event.kind == "compute" for event in outcome.events):
            raise ConfigError(
                "the script ran no program on the fleet, so a fault has nothing to strike. If it "
                "resumed from the checkpoints of an earlier run, remove those"
            )
        recorded = metrics_of(outcome.events)
        for name in self._request.same:
            if name not in recorded:
                known = f"it records {', '.join(recorded)}" if recorded else "it records none"
                raise ConfigError(
                    f"--same {name}: the script never records that metric ({known}); "
                    f"call byways.record({name!r}, value)"
                )

    def _note_files(self, outcome: Outcome) -> None:
        footprint = outcome.footprint
        if footprint.in_folders or footprint.outside:
            self._results.leaves_files = True
        if footprint.outside and self._driver.jobs > 1:
            self._driver.jobs = 1
            self._say(
                f"The script writes {footprint.outside[0]}, so its runs take turns. To let them "
                "overlap, write to the working folder or $BYWAYS_SCRATCH"
            )

    def _check_repeats(self, first: Outcome) -> Outcome:
        """That also shows whether importing its libraries ahead of it changes anything."""
        self._case = replace(self._case, imports=first.imports)
        second = self._run_once(())
        if _first_difference(first, second):
            self._case = replace(self._case, imports=None)
            second = self._run_once(())
            if not _first_difference(first, second):
                self._say("The script depends on the order of its imports, so each run makes them")
                self._results.repeats = True
                return second
            self._case = replace(self._case, imports=first.imports)
        difference = _first_difference(first, second)
        self._results.repeats = not difference
        if verdict := self._judge.verdict(second):
            raise ConfigError(
                f"the script does not repeat, even with no faults. Its second run gave a "
                f"{verdict.reason}. Seed its random numbers, as from $BYWAYS_SEED"
            )
        if difference:
            self._tally.clear()
            _log.warning(f"The script does not repeat: {difference}. A finding may not replay")
        return second

    def _search(self) -> None:
        """In rounds of set sizes, so that the schedules do not depend on how many run at once."""
        results = self._results
        wanted = self._request.schedules
        while wanted is None or results.schedules < wanted:
            size = min(max(_SMALLEST_ROUND, results.schedules // 3), _LARGEST_ROUND)
            size = size if wanted is None else min(size, wanted - results.schedules)
            planned = list(itertools.islice(iter(self._planner.plan, None), size))
            if not planned:
                results.ending = "no more schedules"
                return
            self._show_search()
            results.ending = "out of time"  # unless the round gets to its end
            for schedule, outcome in zip(planned, self._run_all(planned), strict=True):
                self._take(schedule, outcome)
                self._show_search()
            results.ending = "finished"

    def _show_search(self) -> None:
        results = self._results
        wanted = f" of {self._request.schedules:,}" if self._request.schedules else ""
        self._stage = f"{results.schedules:,}{wanted} schedules run, {len(results.findings)} found"

    def _take(self, schedule: Schedule, outcome: Outcome) -> None:
        results = self._results
        results.schedules += 1
        self._note_files(outcome)
        if _has_struck(self._texts(schedule)[-1], outcome.events):
            results.covered[situation_of(schedule)] += 1
        verdict = self._judge.verdict(outcome)
        if verdict is None:
            self._planner.learn(schedule, outcome.events)
            self._recovers_with_no_survivor |= self._judge.has_lost_every_slice(outcome.events)
            return
        if outcome.stop == "busy outage":
            self._planner.shorten_outages(schedule[-1].outage_seconds)
        self._planner.note_failure(schedule, outcome.events)
        kept = results.findings if verdict.is_finding else results.set_aside
        finding = self._finding(verdict, schedule, outcome)
        known = kept.setdefault(verdict.cause, finding)
        if _rank(finding) < _rank(known):
            kept[verdict.cause] = replace(finding, situations=known.situations)
        known.situations[situation_of(schedule)] += 1
        if verdict.is_finding and known is finding and not verdict.needs_a_survivor:
            self._say(f"Schedule {results.schedules:,}: {verdict.kind}")
            self._deadline_wall_seconds = _SEARCH_SHARE * self._request.budget_wall_seconds

    def _excuse_total_losses(self) -> None:
        """With every slice lost and nothing saved, DATA_LOSS is as clear an error as any."""
        results = self._results
        for cause, finding in list(results.findings.items()):
            if finding.verdict.needs_a_survivor and not self._recovers_with_no_survivor:
                reason = finding.verdict.reason.removeprefix("crash: ")
                finding.verdict = Verdict("gave up", finding.verdict.place, reason)
                results.set_aside[cause] = results.findings.pop(cause)

    def _shrink(self, finding: Finding) -> None:
        outcomes: dict[tuple[str, ...], Outcome] = {self._texts(()): self._first}

        def outcome_of(schedule: Schedule) -> Outcome:
            if (texts := self._texts(schedule)) not in outcomes:
                outcomes[texts] = self._run_once(schedule)
            return outcomes[texts]

        def shows_finding(schedule: Schedule) -> bool:
            return self._shows(finding, outcome_of(schedule))

        def moments_after(schedule: Schedule) -> Sequence[Moment]:
            events = outcome_of(schedule).events
            times_ns = [loss.start_ns for loss in losses(events)] if schedule else []
            return find_moments(events, self._judge.routine, max(times_ns, default=-1))

        for better in shrink(
            finding.schedule, self._request.kinds[0], shows_finding, moments_after
        ):
            self._describe(finding, better, outcome_of(better))
        finding.is_shrunk = True

    def _replay(self, finding: Finding) -> None:
        """As its command would: in a new Python, with nothing imported ahead."""
        assert self._case.limits is not None
        limits = self._case.limits
        patient = Limits(
            events=_REPLAY_PATIENCE * limits.events,
            simulated_seconds=_REPLAY_PATIENCE * limits.simulated_seconds,
            blocked_wall_seconds=_REPLAY_PATIENCE * limits.blocked_wall_seconds,
            script_cpu_seconds=limits.script_cpu_seconds + _SLACK * self._first.wall_seconds,
            fleet_cpu_seconds=_REPLAY_PATIENCE * limits.fleet_cpu_seconds,
        )
        self._stage = f"Replaying a finding ({finding.verdict.kind})"
        case = replace(self._with_faults(finding.schedule), imports=None, limits=patient)
        (outcome,) = self._driver.run([case], self._tick)
        self._results.other_runs += 1
        finding.is_replayed = self._shows(finding, outcome)

    def _shows(self, finding: Finding, outcome: Outcome) -> bool:
        verdict = self._judge.verdict(outcome)
        if verdict is None or verdict.cause != finding.verdict.cause:
            return False
        return self._recovers_with_no_survivor or not verdict.needs_a_survivor

    def _finding(self, verdict: Verdict, schedule: Schedule, outcome: Outcome) -> Finding:
        story = tell_story(schedule, self._texts(schedule), outcome, self._judge.routine)
        output = "\n".join(outcome.output.splitlines()[-_OUTPUT_LINES:])
        return Finding(verdict=verdict, schedule=schedule, story=story, output=output)

    def _describe(self, finding: Finding, schedule: Schedule, outcome: Outcome) -> None:
        verdict = self._judge.verdict(outcome)
        assert verdict is not None
        better = self._finding(verdict, schedule, outcome)
        finding.verdict = verdict
        finding.schedule = schedule
        finding.story = better.story
        finding.output = better.output

    def _texts(self, schedule: Schedule) -> tuple[str, ...]:
        return (*self._config.faults, *(strike.text(self._config) for strike in schedule))

    def _with_faults(self, schedule: Schedule) -> Case:
        config = self._config.model_copy(update={"faults": self._texts(schedule)})
        return replace(self._case, options=replace(self._case.options, config=config))

    def _run_all(self, schedules: Iterable[Schedule]) -> Iterator[Outcome]:
        return self._driver.run(map(self._with_faults, schedules), self._tick)

    def _run_once(self, schedule: Schedule) -> Outcome:
        (outcome,) = self._run_all([schedule])
        self._results.other_runs += 1
        return outcome

    def _tick(self) -> None:
        self._tally.show(self._stage)
        if self._tally.wall_seconds > self._deadline_wall_seconds:
            raise _OutOfTime

    def _say(self, text: str) -> None:
        self._tally.clear()
        _log.info(text)


def _limits(first: Outcome, second: Outcome) -> Limits:
    """Generous, since a recovery may do the whole run again. The constants are assumed."""
    simulated_seconds = max(event.end_ns for event in first.events) / 1e9
    return Limits(
        events=_SLACK * len(first.events) + 1000,
        simulated_seconds=_SLACK * simulated_seconds + 3600,
        blocked_wall_seconds=_SLACK * first.longest_blocked_wall_seconds + 2,
        script_cpu_seconds=_SLACK * second.wall_seconds + 2,
        fleet_cpu_seconds=10 * first.wall_seconds + 60,
    )


def _rank(finding: Finding) -> tuple[bool, int]:
    return finding.verdict.needs_a_survivor, len(finding.schedule)


def _has_struck(fault: str, events: Sequence[Event]) -> bool:
    return any(event.kind == "fault" and fault in (event.labels or "") for event in events)


def _first_difference(first: Outcome, second: Outcome) -> str | None:
    """Between two runs with no faults."""
    if second.exit_status:
        return f"its second run exits with status {second.exit_status}"
    for one, other in itertools.zip_longest(first.events, second.events):
        if one is None or other is None:
            return "one run went on for longer than the other"
        if (one.kind, one.name, one.end_ns) != (other.kind, other.name, other.end_ns):
            return f"two runs part ways at {one.start_ns / 1e9:.6g} s, in {one.kind} {one.name}"
        if repr(one.value) != repr(other.value):  # which takes NaN as itself
            return f"{one.name} was {one.value:.8g} in one run and {other.value:.8g} in another"
    return None
