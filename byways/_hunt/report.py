"""What `byways hunt` prints, and `hunt.json`."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from byways._hunt.moments import Situation
from byways._hunt.search import Finding, Results
from byways.cluster.config.schema import Config

_SCHEMA = 1


@dataclass(frozen=True)
class Replay:
    """The parts of the `byways run` command that every finding shares."""

    config: Config
    options: Sequence[str]
    script: Sequence[str]

    def faults(self, finding: Finding) -> list[str]:
        return [*self.config.faults, *(strike.text(self.config) for strike in finding.schedule)]

    def command(self, finding: Finding, *, discards_files: bool) -> str:
        faults = [word for text in self.faults(finding) for word in ("--fault", text)]
        discard = ["--discard-files"] if discards_files else []
        return shlex.join(["byways", "run", *self.options, *discard, *faults, *self.script])


def as_json(results: Results, replay: Replay) -> dict[str, Any]:
    def row(finding: Finding) -> dict[str, Any]:
        return {
            "faults": replay.faults(finding),
            "reason": finding.verdict.reason,
            "command": replay.command(finding, discards_files=results.leaves_files),
            "kind": finding.verdict.kind,
            "story": [line.strip() for line in finding.story],
            "output": finding.output,
            "situations": {key.value: count for key, count in finding.situations.items()},
            "shrunk": finding.is_shrunk,
            "replayed": finding.is_replayed,
        }

    return {
        "schema": _SCHEMA,  # `ownership` knows this file by its first three keys
        "schedules": results.schedules,
        "failures": [row(finding) for finding in results.findings.values()],
        "set_aside": [row(finding) for finding in results.set_aside.values()],
        "covered": {key.value: results.covered[key] for key in Situation if results.covered[key]},
        "not_reached": _names(_not_reached(results)),
        "never_arose": _names(_never_arose(results)),
        "repeats": results.repeats,
        "other_runs": results.other_runs,
        "ending": results.ending,
    }


def describe(results: Results, replay: Replay) -> Iterator[str]:
    for number, finding in enumerate(results.findings.values(), 1):
        yield f"Finding {number}, in {_count(finding.situations.total(), 'schedule')}"
        yield f"  {finding.verdict.reason}"
        yield from (f"  {line}" for line in finding.story)
        yield f"  {replay.command(finding, discards_files=results.leaves_files)}"
        if not finding.is_shrunk:
            yield "  The hunt ended before it had shrunk this one."
        if finding.is_replayed is False:
            yield "  It did not happen again when replayed, so the script does not always repeat."
        yield ""
    for finding in results.set_aside.values():
        count = _count(finding.situations.total(), "schedule")
        if finding.verdict.kind == "gave up":
            yield f"No finding: in {count}, no recovery was possible and the script said so:"
        else:
            yield f"Not judged: {count}, since"
        yield f"  {finding.verdict.reason}"
    yield from _coverage(results)
    yield _verdict(results)


def _coverage(results: Results) -> Iterator[str]:
    if covered := [key for key in Situation if results.covered[key]]:
        yield "Faults struck: " + ", ".join(
            f"{key.value} {results.covered[key]}" for key in covered
        )
    if not_reached := _not_reached(results):
        yield f"Not reached: {', '.join(_names(not_reached))}"
    if results.schedules and (never_arose := _never_arose(results)):
        yield f"Never arose: {', '.join(_names(never_arose))}"


def _verdict(results: Results) -> str:
    found = _count(len(results.findings), "finding") if results.findings else "No findings"
    endings = {
        "out of time": ", when the time budget ran out",
        "interrupted": ", when the hunt was interrupted",
        "no more schedules": ", which is all that the hunt could draw",
    }
    return f"{found} in {_count(results.schedules, 'schedule')}{endings.get(results.ending, '')}."


def _not_reached(results: Results) -> list[Situation]:
    return [key for key in Situation if key in results.arisen and not results.covered[key]]


def _never_arose(results: Results) -> list[Situation]:
    """A save with a single read is all commit."""
    saves = {Situation.SAVE} if Situation.COMMIT in results.arisen else set()
    return [key for key in Situation if key not in results.arisen | saves]


def _names(situations: Sequence[Situation]) -> list[str]:
    return [situation.value for situation in situations]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
