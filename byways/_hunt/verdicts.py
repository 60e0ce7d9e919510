"""Judges a run against the fault-free one."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from byways._client.file_watch import FILE_READ_BACK, FILE_WRITTEN
from byways._client.template import Crash, Frame, is_library_file
from byways._hunt.moments import Routine, has_saved, is_down, losses, step_runs
from byways._launcher.warm_worker import Outcome
from byways.programs.timeline.events import Event

DEFAULT_TOLERANCE = 1e-4

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_GIVING_UP = ("SystemExit", "ElasticRuntimeError", "TimeoutError")
_NEVER_RETURNS = re.compile("will never return|one does not return")
_FAIR_WAIT_NS = 60 * 10**9  # after which a script may give up on a slice that is still away
_LARGEST_COUNT = 2**23  # past this, every f32 is a whole number
_NEAR_ZERO = 1e-3  # of a metric's largest value; nearer than that, rounding is not relative
_MESSAGE_CHARACTERS = 200

Kind = Literal["crash", "hang", "no progress", "different result", "gave up", "not judged"]


@dataclass(frozen=True)
class Verdict:
    """What went wrong in a run. Those with the same `cause` are taken for the same bug."""

    kind: Kind
    place: str  # a line of code, or a metric
    reason: str
    needs_a_survivor: bool = False  # it is no finding, unless the script can do without one

    @property
    def cause(self) -> tuple[Kind, str]:
        return self.kind, self.place

    @property
    def is_finding(self) -> bool:
        return self.kind not in ("gave up", "not judged")


def metrics_of(events: Sequence[Event]) -> dict[str, list[float]]:
    metrics: dict[str, list[float]] = {}
    for event in events:
        if event.value is not None and event.name not in (FILE_WRITTEN, FILE_READ_BACK):
            metrics.setdefault(event.name, []).append(event.value)
    return metrics


@dataclass(frozen=True)
class Judge:
    """Knows how the script ends when nothing goes wrong."""

    routine: Routine
    slices: int
    expected: Mapping[str, Sequence[float]]  # each `--same` metric's values
    tolerance: float

    def verdict(self, outcome: Outcome) -> Verdict | None:
        """None if the script recovered."""
        if outcome.fleet_error:
            return Verdict("not judged", "fleet", f"Byways failed: {outcome.fleet_error}")
        if outcome.stop == "busy outage":
            reason = "the script did too much to follow while a fault was still in force"
            return Verdict("not judged", "busy", reason)
        if outcome.stop == "hang":
            return _hang(outcome.stack)
        if outcome.stop == "no progress":
            reason = "no progress: every fault has ended, and the script keeps going with no end"
            return Verdict("no progress", "", reason)
        if outcome.exit_status:
            return self._failure(outcome)
        return self.difference(outcome.events)

    def difference(self, events: Sequence[Event]) -> Verdict | None:
        metrics = metrics_of(events)
        for name, values in self.expected.items():
            if name not in metrics:
                ending = "is never recorded"
            elif not _is_same(metrics[name][-1], values, self.tolerance):
                ending = f"ends at {metrics[name][-1]:.8g}"
            else:
                continue
            reason = f"different result: {name} {ending}, and with no faults at {values[-1]:.8g}"
            return Verdict("different result", name, reason)
        return None

    def has_lost_every_slice(self, events: Sequence[Event]) -> bool:
        """Whether at some time no slice had been left alone since it last ran a step."""
        runs = step_runs(events, self.routine)
        lost = losses(events)
        return any(self._has_no_survivor(runs, lost, loss.start_ns) for loss in lost)

    def _failure(self, outcome: Outcome) -> Verdict:
        events = outcome.events
        crash = outcome.crash
        place, what = _describe_ending(outcome)
        end_ns = outcome.clock_ns
        lost = losses(events)
        away = [loss for loss in lost if is_down(loss, end_ns)]
        has_no_survivor = self.slices > 1 and self._has_no_survivor(
            step_runs(events, self.routine), lost, end_ns
        )
        is_hopeless = (
            has_no_survivor
            or len({loss.slices for loss in away}) == self.slices
            or any(end_ns - loss.start_ns >= _FAIR_WAIT_NS for loss in away)
        )
        if _NEVER_RETURNS.search(what) or (is_hopeless and crash and _is_deliberate(crash)):
            return Verdict("gave up", place, what)
        is_plain_loss = "DATA_LOSS" in what and not has_saved(events)
        return Verdict(
            "crash", place, f"crash: {what}", needs_a_survivor=has_no_survivor and is_plain_loss
        )

    def _has_no_survivor(self, runs: Sequence[Event], lost: Sequence[Event], time_ns: int) -> bool:
        used = {index for run in runs for index in run.slices} or set(range(self.slices))
        stepped_ns = {index: r.end_ns for r in runs if r.end_ns <= time_ns for index in r.slices}
        return used <= {
            loss.slices[0]
            for loss in lost
            if stepped_ns.get(loss.slices[0], 0) <= loss.start_ns <= time_ns
        }


def _is_same(value: float, expected: Sequence[float], tolerance: float) -> bool:
    last = expected[-1]
    if math.isnan(value) or math.isnan(last):
        return math.isnan(value) and math.isnan(last)
    is_count = all(each.is_integer() and abs(each) < _LARGEST_COUNT for each in (value, last))
    if is_count and tolerance <= DEFAULT_TOLERANCE:  # counting has no rounding
        return value == last
    largest = max((abs(each) for each in expected if math.isfinite(each)), default=0)
    return math.isclose(value, last, rel_tol=tolerance, abs_tol=tolerance * _NEAR_ZERO * largest)


def _is_deliberate(crash: Crash) -> bool:
    """Whether the script chose to end, with an error of its own."""
    last = crash.frames[-1]
    is_own_raise = last.source.startswith("raise") and not is_library_file(last.file)
    is_own_error = crash.type_name not in ("AssertionError", "JaxRuntimeError")
    return crash.type_name in _GIVING_UP or (is_own_raise and is_own_error)


def _describe_ending(outcome: Outcome) -> tuple[str, str]:
    """Returns where a script failed, and a line that says how."""
    status = f"exit status {outcome.exit_status}"
    crash = outcome.crash
    if crash is None:  # it was killed, or the launcher would not start it again
        errors = re.findall("byways: error: (.*)", outcome.launcher_output)
        return status, f"{status}: {_shortened(errors[-1])}" if errors else status
    frame = _users_frame(crash.frames)
    line = f"{_short_path(frame.file)}:{frame.line}"
    if crash.type_name != "SystemExit":
        what = crash.type_name + (f": {_shortened(crash.message)}" if crash.message else "")
    elif crash.message.isdigit():
        last_line = outcome.output.strip().rpartition("\n")[2]
        what = f"{status}, after printing {_shortened(last_line)!r}" if last_line else status
    else:
        what = f"{status}: {_shortened(crash.message)}"
    return f"{line} {crash.type_name}", f"{what} (at {line})"


def _hang(stack: str) -> Verdict:
    """`faulthandler` prints the main thread last, and its innermost frame first."""
    main_thread = stack.strip().rpartition("\n\n")[2]
    frames = [
        Frame(file=file, line=int(line), function=function)
        for file, line, function in reversed(_FRAME.findall(main_thread))
    ]
    if not frames:
        return Verdict("hang", "", "hang: the script stops using the fleet, and never ends")
    frame = _users_frame(frames)
    file = _short_path(frame.file)
    reason = f"hang: the script never gets past {file}:{frame.line}, in {frame.function}"
    return Verdict("hang", f"{file} {frame.function}", reason)  # a busy loop's line varies


def _users_frame(frames: Sequence[Frame]) -> Frame:
    """The innermost in the user's code, or else in the installed module that they run."""
    frames = [frame for frame in frames if not frame.file.startswith("<")] or frames
    if own := [frame for frame in frames if not is_library_file(frame.file)]:
        return own[-1]
    main = next((frame for frame in frames if frame.function == "<module>"), frames[-1])
    package = _short_path(main.file).partition(os.sep)[0]
    return [frame for frame in frames if _short_path(frame.file).startswith(package)][-1]


def _short_path(file: str) -> str:
    _, found, inside = file.rpartition(f"site-packages{os.sep}")
    if found:
        return inside
    return file.removeprefix(os.path.join(os.getcwd(), ""))


def _shortened(message: str) -> str:
    line = message.strip().partition("\n")[0]
    return line if len(line) <= _MESSAGE_CHARACTERS else f"{line[:_MESSAGE_CHARACTERS]}..."
