"""Runs a script many times, for `byways compare` and for sweeps over seeds."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from byways._client.script import Script
from byways._launcher.fleet import FleetOptions
from byways._launcher.ray_runtime import connected_ray, joining_environment
from byways._report import folder as results
from byways.cluster.errors import BywaysError, FleetError

_FLAGS_WITH_NO_VALUE = ("-m", "--shapes-only", "--wall-clock", "--embedded", "--strict")


@dataclass(frozen=True)
class Case:
    """One of the runs. Its results go to a subfolder with this name."""

    folder_name: str
    script: Script
    options: FleetOptions


@dataclass(frozen=True)
class Outcome:
    """How a case ended. It has no summary if it never started."""

    exit_status: int
    folder: Path
    summary: dict[str, Any] | None


@dataclass(frozen=True)
class _Finished:
    """A case's exit status and files. Its node may share no disk with the driver's."""

    exit_status: int
    files: Mapping[str, bytes]


def run_cases(cases: Sequence[Case], out: Path, jobs: int) -> Iterator[Outcome]:
    """Yields their outcomes in order, and runs up to `jobs` at once."""
    with _runner(cases[0].options, out, jobs) as start:
        started = [start(case) for case in cases[:jobs]]
        for index, case in enumerate(cases):
            try:
                finished = started.pop(0).result()
            except Exception as error:
                raise FleetError(f"the task of {case.folder_name} was lost: {error}") from None
            started += map(start, cases[index + jobs : index + jobs + 1])
            yield _keep(finished, out, case.folder_name)


def sweep(
    script: Script, options: FleetOptions, seeds: range, out: Path, typed: Sequence[str]
) -> int:
    """Says how to replay each seed that fails, from the command as `typed`. Returns 1 if any do."""
    cases = []
    for seed in seeds:
        seeded = replace(options, config=options.config.model_copy(update={"seed": seed}))
        cases.append(Case(folder_name=f"seed-{seed}", script=script, options=seeded))
    failures = 0
    for seed, outcome in zip(seeds, run_cases(cases, out, jobs=1), strict=True):
        verdict = "ok"
        if outcome.exit_status:
            failures += 1
            replay = shlex.join(["byways", *_for_seed(typed, seed)])
            verdict = f"exit status {outcome.exit_status}; replay: {replay}"
        print(f"seed {seed}: {verdict}", flush=True)
    print(f"{failures} of {len(seeds)} seeds failed. Results are in {out}")
    return 1 if failures else 0


@contextmanager
def _runner(
    options: FleetOptions, out: Path, jobs: int
) -> Iterator[Callable[[Case], Future[_Finished]]]:
    """Cases are Ray tasks on one cluster, unless they are to run with no Ray."""
    here = os.getcwd()
    if options.embedded:
        with ThreadPoolExecutor(jobs) as threads:
            yield lambda case: threads.submit(_run_case, case, {}, here)
        return
    printed = sys.stdout
    environment = {k: os.environ[k] for k in ("HOME", "XDG_CACHE_HOME") if k in os.environ}
    with connected_ray(options.config, out):
        import ray

        sys.stdout = printed  # Ray has printed its notices by now
        environment |= joining_environment()
        # A case mostly waits for its own actors, so it reserves no CPU; `jobs` is the limit.
        task = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy="SPREAD")(_run_case)
        yield lambda case: task.remote(case, environment, here).future()


def _run_case(case: Case, environment: Mapping[str, str], working_folder: str) -> _Finished:
    with tempfile.TemporaryDirectory(prefix="byways-") as out:
        settings = case.options.config.model_dump(mode="json")
        settings["ray"]["address"] = environment.get("RAY_ADDRESS")
        config = Path(out, "config.json")
        config.write_text(json.dumps(settings))
        command = ["byways", "run", "--config", str(config), "--out", out, *_arguments(case)]
        with Path(out, "output.txt").open("w") as output:
            status = subprocess.call(
                [sys.executable, "-m", *command],
                cwd=working_folder if os.path.isdir(working_folder) else None,
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        return _Finished(status, {path.name: path.read_bytes() for path in Path(out).iterdir()})


def _arguments(case: Case) -> list[str]:
    flags = {
        "--shapes-only": case.options.shapes_only,
        "--strict": case.options.strict,
        "--embedded": case.options.embedded,
        "--wall-clock": case.script.wall_clock,
        "-m": case.script.is_module,
    }
    chosen = [flag for flag, is_set in flags.items() if is_set]
    return [*chosen, case.script.program, *case.script.arguments]


def _keep(finished: _Finished, out: Path, name: str) -> Outcome:
    try:
        folder = results.claim_subfolder(out, name)
        for file_name, data in finished.files.items():
            (folder / file_name).write_bytes(data)
    except OSError as error:
        raise BywaysError(results.describe_write_error(out, [name], error)) from None
    summary = json.loads(finished.files.get("summary.json", "null"))
    return Outcome(exit_status=finished.exit_status, folder=folder, summary=summary)


def _for_seed(typed: Sequence[str], seed: int) -> list[str]:
    """Sets the seed and drops `--out`. The script's own arguments start at the first other word."""
    command, *rest = typed
    kept = [command]
    while rest and rest[0] != "--" and (rest[0].startswith("-") or command == "demo"):
        word = rest.pop(0)
        takes_next = word.startswith("-") and "=" not in word and word not in _FLAGS_WITH_NO_VALUE
        option = [word, rest.pop(0)] if takes_next else [word]
        name = word.partition("=")[0]
        if name == "--seed":
            kept += ["--seed", str(seed)]
        elif name != "--out":
            kept += option
    return kept + rest
