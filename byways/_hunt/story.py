"""A few lines on what a failed run lost, and when."""

import json
from collections.abc import Iterator, Sequence

from byways._client.file_watch import FILE_READ_BACK, FILE_WRITTEN
from byways._hunt.moments import SLICE_LOST, Routine, step_runs
from byways._hunt.schedules import Schedule, Strike
from byways._launcher.warm_worker import Outcome
from byways.programs.timeline.events import Event

_Line = tuple[int, str]  # a time, and what happened then


def tell_story(
    schedule: Schedule, faults: Sequence[str], outcome: Outcome, routine: Routine
) -> list[str]:
    """`faults` ends with the texts of the schedule's."""
    events = outcome.events
    strikes = dict(zip(faults[-len(schedule) :], schedule, strict=True))
    struck = [(event, strikes[text]) for event in events if (text := _text(event)) in strikes]
    if not struck:
        return []
    end_ns = max(event.end_ns for event in events if event.kind != "fault")
    end_ns = max(end_ns, struck[-1][0].start_ns)
    first_ns = struck[0][0].start_ns
    lines = [
        *_last_save(events, first_ns),
        *(line for event, strike in struck for line in _fault(event, strike, end_ns)),
        *_after(events, struck[-1][0].start_ns, routine),
    ]
    lines.sort(key=lambda line: line[0])
    lines.append((end_ns, _ending(outcome)))
    return [f"{time_ns / 1e9:11.6f} s  {text}" for time_ns, text in lines]


def _text(event: Event) -> str | None:
    return json.loads(event.labels or "{}").get("fault") if event.kind == "fault" else None


def _last_save(events: Sequence[Event], before_ns: int) -> Iterator[_Line]:
    saves = [
        event
        for event in events
        if event.end_ns <= before_ns
        and not event.failed
        and event.name in (FILE_WRITTEN, "checkpoint", "checkpoint write", "snapshot")
    ]
    if saves:
        name = saves[-1].name
        text = "the script writes a file" if name == FILE_WRITTEN else f"a {name} ends"
        yield saves[-1].end_ns, f"{text}, its last before the fault"


def _fault(event: Event, strike: Strike, end_ns: int) -> Iterator[_Line]:
    moment = strike.moment
    where = moment.situation.value
    if strike.trigger and strike.trigger.startswith("step="):
        where = f"in step {moment.step}"
    elif moment.step is not None:
        where = (
            f"in step {moment.step}" if where == "in a step" else f"{where}, at step {moment.step}"
        )
    if event.name != SLICE_LOST:
        detail = json.loads(event.labels or "{}").get("detail")
        yield event.start_ns, f"{event.name} strikes {where}{f': {detail}' if detail else ''}"
        return
    yield event.start_ns, f"slice {strike.slice} and all its arrays are lost {where}"
    if event.start_ns < event.end_ns <= end_ns:
        yield event.end_ns, f"slice {strike.slice} returns, empty"


def _after(events: Sequence[Event], fault_ns: int, routine: Routine) -> Iterator[_Line]:
    """The first sign of each stage of recovery."""
    later = [event for event in events if event.start_ns > fault_ns]
    if restart := next((event for event in later if event.kind == "restart"), None):
        yield restart.end_ns, "the script starts again"
    if read := next((e for e in later if e.name in (FILE_READ_BACK, "restore")), None):
        text = (
            "a restore begins" if read.kind == "span" else "the script reads a file that it wrote"
        )
        yield read.start_ns, text
    if runs := step_runs(later, routine):
        steps = (e for e in later if e.kind == "span" and e.name == "step" and not e.failed)
        label = json.loads(step.labels or "{}").get("step") if (step := next(steps, None)) else None
        since = "" if label is None else f", from step {label}"
        yield runs[0].start_ns, f"{runs[0].name} runs again{since}"


def _ending(outcome: Outcome) -> str:
    if outcome.stop == "hang":
        return "the script's last request"
    if outcome.stop:
        return "the script is still going, and is stopped"
    return f"the script exits with status {outcome.exit_status}"
