"""Runs a script many times: for `byways hunt`, `byways compare` and sweeps over seeds."""

import functools
import json
import os
import queue
import shlex
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from byways._client.script import Script
from byways._client.template import Import
from byways._launcher.fleet import FleetOptions
from byways._launcher.ray_runtime import cluster_address, connected_ray, joining_environment
from byways._launcher.tally import Tally
from byways._launcher.warm_worker import Case, Outcome, Site, WarmWorker
from byways._report import folder as results
from byways.cluster.errors import BywaysError, FleetError

_FLAGS_WITH_NO_VALUE = (
    "-m",
    "--shapes-only",
    "--wall-clock",
    "--embedded",
    "--strict",
    "--host-time",
    "--discard-files",
)
# The variables that follow a case to another node. A private Ray's workers inherit them all.
_PASSED_ON = ("HOME", "XDG_CACHE_HOME", "JAX_", "XLA_", "LIBTPU_", "ENABLE_PATHWAYS_")
_TICK_WALL_SECONDS = 0.2

_Submit = Callable[[Case], Future[Outcome]]


@dataclass(frozen=True)
class KeptRun:
    """A case whose results are in `folder`. It has no summary if it never started."""

    exit_status: int
    folder: Path
    summary: dict[str, Any] | None


class Driver:
    """Runs cases on warm workers, up to `jobs` at once."""

    def __init__(self, submit: _Submit, jobs: int) -> None:
        self.jobs = jobs
        self._submit = submit

    def run(self, cases: Iterable[Case], on_tick: Callable[[], None]) -> Iterator[Outcome]:
        """Yields outcomes in order. `on_tick` is called several times a second, and may raise."""
        waiting = iter(cases)
        started: list[Future[Outcome]] = []
        while True:
            running = [future for future in started if not future.done()]
            if started and started[0].done():
                yield _outcome(started.pop(0))
            elif len(running) < self.jobs and (case := next(waiting, None)) is not None:
                started.append(self._submit(case))
            elif started:
                wait(running, _TICK_WALL_SECONDS, FIRST_COMPLETED)
                on_tick()
            else:
                return


def _outcome(future: Future[Outcome]) -> Outcome:
    try:
        return future.result()
    except Exception as error:
        raise FleetError(f"a run was lost: {getattr(error, 'cause', error)}") from None


@contextmanager
def open_driver(options: FleetOptions, out: Path, jobs: int | None) -> Iterator[Driver]:
    """Cases are Ray tasks, unless there is to be no Ray. With no `jobs`, there is one to a CPU.

    From here on, SIGINT raises `KeyboardInterrupt` and SIGTERM raises `SystemExit`.
    """
    _raise_on_signals()
    environment = {name: text for name, text in os.environ.items() if name.startswith(_PASSED_ON)}
    with tempfile.TemporaryDirectory(prefix="byways-", ignore_cleanup_errors=True) as temporary:
        site = Site(working_folder=os.getcwd(), temporary_folder=temporary, environment=environment)
        driver = _on_threads(site, jobs) if options.embedded else _on_ray(site, options, out, jobs)
        with driver as opened:
            _raise_on_signals()  # Ray has replaced a handler
            yield opened


def _raise_on_signals() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell script's `&` ignores it
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


@contextmanager
def _on_threads(site: Site, jobs: int | None) -> Iterator[Driver]:
    idle: queue.LifoQueue[WarmWorker] = queue.LifoQueue()

    def run(worker: WarmWorker, case: Case) -> Outcome:
        try:
            return worker.run(case)
        finally:
            idle.put(worker)

    def submit(case: Case) -> Future[Outcome]:
        if idle.empty():
            worker = WarmWorker(site)
            stack.callback(worker.close)
            idle.put(worker)
        return threads.submit(run, idle.get(), case)

    jobs = jobs or _usable_cpus()
    with ThreadPoolExecutor(jobs) as threads, ExitStack() as stack:
        yield Driver(submit, jobs)


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextmanager
def _on_ray(site: Site, options: FleetOptions, out: Path, jobs: int | None) -> Iterator[Driver]:
    printed = sys.stdout
    with connected_ray(options.config, out):
        import ray

        sys.stdout = printed  # Ray has printed its notices by now
        site = replace(site, environment={**site.environment, **joining_environment()})
        if cluster_address(options.config):
            cpus = int(ray.cluster_resources().get("CPU", 1))
        else:  # a private Ray declares a CPU for each of the fleet's actors that start at once
            cpus = _usable_cpus()
        # A case reserves no CPU, or a script's own Ray tasks might find none; `jobs` is the limit.
        task = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy="SPREAD")(_run_task)
        site_json = json.dumps(vars(site))
        yield Driver(lambda case: task.remote(site_json, case).future(), jobs or max(cpus, 1))


def _run_task(site_json: str, case: Case) -> Outcome:
    return _worker_of_this_process(site_json).run(case)


@functools.cache
def _worker_of_this_process(site_json: str) -> WarmWorker:
    """Ray keeps a job's processes between its tasks, and ends them with the job."""
    return WarmWorker(Site(**json.loads(site_json)))


def run_cases(cases: Mapping[str, Case], out: Path, jobs: int) -> Iterator[KeptRun]:
    """Keeps each case's results in a subfolder with its name, and yields them in order."""
    imports: dict[Script, Sequence[Import]] = {}
    warmed = (replace(case, imports=imports.get(case.script)) for case in cases.values())
    options = next(iter(cases.values())).options
    with Tally() as tally, open_driver(options, out, jobs) as driver:
        done = 0

        def show() -> None:
            tally.show(f"{done} of {len(cases)} runs done")

        for (name, case), outcome in zip(cases.items(), driver.run(warmed, show), strict=True):
            done += 1
            if outcome.imports:
                imports.setdefault(case.script, outcome.imports)
            tally.clear()
            yield _keep(outcome, out, name)


def sweep(
    script: Script, options: FleetOptions, seeds: range, out: Path, typed: Sequence[str]
) -> int:
    """Says how to replay each seed that fails, from the command as `typed`. Returns 1 if any do."""
    cases = {}
    for seed in seeds:
        seeded = replace(options, config=options.config.model_copy(update={"seed": seed}))
        cases[f"seed-{seed}"] = Case(script=script, options=seeded)
    failures = 0
    for seed, run in zip(seeds, run_cases(cases, out, jobs=1), strict=True):
        verdict = "ok"
        if run.exit_status:
            failures += 1
            replay = shlex.join(["byways", *_for_seed(typed, seed)])
            verdict = f"exit status {run.exit_status}; replay: {replay}"
        print(f"seed {seed}: {verdict}", flush=True)
    print(f"{failures} of {len(seeds)} seeds failed. Results are in {out}")
    return 1 if failures else 0


def _keep(outcome: Outcome, out: Path, name: str) -> KeptRun:
    try:
        folder = results.claim_subfolder(out, name)
        for file_name, data in outcome.files.items():
            (folder / file_name).write_bytes(data)
    except OSError as error:
        raise BywaysError(results.describe_write_error(out, [name], error)) from None
    summary = json.loads(outcome.files.get("summary.json", "null"))
    return KeptRun(exit_status=outcome.exit_status, folder=folder, summary=summary)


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
