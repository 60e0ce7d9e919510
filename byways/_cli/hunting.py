"""`byways hunt`."""

import json
import math
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from byways._cli import options as option
from byways._cli.command_line import read_script, refuse_launcher
from byways._cli.options import FleetFlags
from byways._launcher import terminal
from byways._launcher.fleet import FleetOptions
from byways._launcher.many_runs import open_driver
from byways._launcher.tally import Tally
from byways._report import folder as results_folder
from byways._report.ownership import LOG, RAY_LOG
from byways.cluster.errors import BywaysError, ConfigError
from byways.cluster.units import SECONDS, SHARE, quantity

if TYPE_CHECKING:
    from byways._hunt.report import Replay
    from byways._hunt.search import Request, Results

_DEFAULT_SCHEDULES = 100
_RESULT = "hunt.json"
_INTERRUPTED = 128 + signal.SIGINT


def hunt(
    script: Annotated[str, typer.Argument(metavar="SCRIPT.py|-m MODULE|python ...")],
    arguments: option.Arguments = None,
    schedules: Annotated[
        str | None,
        typer.Option(metavar="N", help="How many to try. Default: 100, or until the time is up."),
    ] = None,
    kinds: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Kinds of fault. Default: those that lose a slice."),
    ] = None,
    same: Annotated[
        list[str] | None,
        typer.Option(metavar="METRIC", help="It must end as it does with no faults; repeat it."),
    ] = None,
    tolerance: Annotated[
        str | None, typer.Option(metavar="SHARE", help="For --same. Default: 1e-4.")
    ] = None,
    time_budget: Annotated[
        str | None, typer.Option(metavar="TIME", help="The most wall time, such as 10min.")
    ] = None,
    jobs: Annotated[
        str | None, typer.Option(metavar="N", help="Schedules to run at once. Default: one a CPU.")
    ] = None,
    module: option.Module = False,
    config: option.ConfigFile = None,
    tpu: option.Tpu = None,
    slices: option.Slices = None,
    seed: Annotated[
        str | None, typer.Option(metavar="N", help="For the schedules and $BYWAYS_SEED.")
    ] = None,
    out: option.Out = None,
    assignments: option.Set = None,
    fault: option.Fault = None,
    shapes_only: option.ShapesOnly = False,
    strict: option.Strict = False,
    embedded: option.Embedded = False,
) -> None:
    """Search for faults that a script does not recover from. Exits 1 if it finds any."""
    from byways._hunt.report import Replay
    from byways._hunt.schedules import choose_kinds
    from byways._hunt.search import Request
    from byways._hunt.verdicts import DEFAULT_TOLERANCE

    flags = FleetFlags(
        config=config, tpu=tpu, slices=slices, seed=seed, assignments=assignments, faults=fault
    )
    if flags.seeds:
        raise ConfigError(f"--seed {seed}: a hunt takes one seed; to try more, raise --schedules")
    if shapes_only and same:
        raise ConfigError("--same needs real values, which --shapes-only skips; leave one out")
    chosen = flags.load()
    program = read_script([script, *(arguments or ())], is_module=module)
    refuse_launcher(program, by="a hunt")
    count = None if time_budget else _DEFAULT_SCHEDULES
    request = Request(
        script=program,
        options=FleetOptions(chosen, shapes_only=shapes_only, strict=strict, embedded=embedded),
        schedules=count if schedules is None else option.read_count("--schedules", schedules),
        kinds=choose_kinds(kinds, chosen),
        same=same or (),
        tolerance=DEFAULT_TOLERANCE if tolerance is None else _read_tolerance(tolerance),
        budget_wall_seconds=_read_budget(time_budget),
    )
    replay = Replay(
        config=chosen,
        options=_typed_again(flags, request.options),
        script=[*(["-m"] if module else []), script, *(arguments or ())],
    )
    at_once = None if jobs is None else option.read_count("--jobs", jobs)
    folder = option.results_folder(out, [_RESULT, LOG, RAY_LOG])
    raise typer.Exit(_hunt_and_report(request, replay, folder, at_once))


def _read_tolerance(text: str) -> float:
    with option.reading("--tolerance", text):
        if not 0 <= (share := quantity(text, SHARE)) < 1:
            raise ValueError("valid are shares from 0 and below 1, such as 1e-3 or 2%")
    return share


def _read_budget(text: str | None) -> float:
    return math.inf if text is None else option.read_amount("--time-budget", text, SECONDS)


def _typed_again(flags: FleetFlags, options: FleetOptions) -> list[str]:
    """Those that `byways run` shares. The fleet is embedded, as it was in the hunt."""
    values = [
        ("--config", flags.config),
        ("--tpu", flags.tpu),
        ("--slices", flags.slices),
        ("--seed", flags.seed),
        *(("--set", assignment) for assignment in flags.assignments or ()),
    ]
    switches = {
        "--embedded": True,
        "--shapes-only": options.shapes_only,
        "--strict": options.strict,
    }
    words = [word for name, value in values if value is not None for word in (name, str(value))]
    return [*words, *(name for name, is_set in switches.items() if is_set)]


def _hunt_and_report(request: "Request", replay: "Replay", out: Path, jobs: int | None) -> int:
    from byways._hunt.search import Hunt, Results

    terminal.configure_logs(out)
    if results_folder.find_result(out, _RESULT).exists():  # an earlier hunt's
        results_folder.find_result(out, _RESULT).unlink()
    results = Results()
    try:
        with Tally() as tally, open_driver(request.options, out, jobs) as driver:
            try:
                Hunt(request, results, driver, tally).run()
            finally:  # a second Ctrl-C must not cost the findings
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
    except (KeyboardInterrupt, SystemExit):
        results.ending = "interrupted"
    except BywaysError:
        if results.schedules:
            results.ending = "failed"
            _report(results, replay, out)
        raise
    _report(results, replay, out)
    if results.findings:
        return 1
    if results.ending == "interrupted":
        return _INTERRUPTED
    if not results.judged:
        raise ConfigError("no schedule was judged, so this hunt shows nothing; give it more time")
    return 0


def _report(results: "Results", replay: "Replay", out: Path) -> None:
    from byways._hunt import report

    print(*report.describe(results, replay), sep="\n", flush=True)
    text = json.dumps(report.as_json(results, replay), indent=2)
    try:
        path = results_folder.write_result(out, _RESULT, f"{text}\n".encode())
    except OSError as error:
        raise BywaysError(results_folder.describe_write_error(out, [_RESULT], error)) from None
    print(f"byways: Results are in {path}", file=sys.stderr)
