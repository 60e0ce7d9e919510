"""`byways compare` and `byways report`."""

import itertools
import json
import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from byways._cli import options as option
from byways._cli.command_line import read_script
from byways._cli.options import FleetFlags
from byways._cli.programs import DEMOS
from byways._launcher.fleet import FleetOptions
from byways._launcher.many_runs import run_cases
from byways._launcher.warm_worker import Case
from byways._report import comparison
from byways._report import folder as results
from byways.cluster.config.loader import Setting, parse_assignment
from byways.cluster.errors import BywaysError, ConfigError

_MOST_CASES = 256


def compare(
    script: Annotated[str, typer.Argument(metavar="SCRIPT.py|-m MODULE|COMMAND|DEMO")],
    arguments: option.Arguments = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B",
            help="A configuration key or the script's --flag, and its values; repeat it.",
        ),
    ] = None,
    jobs: Annotated[str, typer.Option(metavar="N", help="Cases to run at once.")] = "1",
    module: option.Module = False,
    config: option.ConfigFile = None,
    tpu: option.Tpu = None,
    slices: option.Slices = None,
    seed: option.Seed = None,
    out: option.Out = None,
    assignments: option.Set = None,
    fault: option.Fault = None,
    shapes_only: option.ShapesOnly = False,
    strict: option.Strict = False,
    embedded: option.Embedded = False,
    host_time: option.HostTime = False,
    as_json: option.Json = False,
) -> None:
    """Run a script over varied settings, arguments and seeds, and set the results side by side."""
    flags = FleetFlags(
        config=config, tpu=tpu, slices=slices, seed=seed, assignments=assignments, faults=fault
    )
    example = None if module or Path(script).is_file() else DEMOS.get(script)
    given = arguments[1:] if arguments and arguments[0] == "--" else arguments or []
    first = example.module if example else script
    typed = read_script([first, *given], is_module=example is not None or module)
    program = replace(typed, host_time=host_time)
    name = script if example else program.name
    at_once = option.read_count("--jobs", jobs)
    labels = []
    cases: list[Case] = []
    for choice in _choices(vary or [], len(flags.seeds) or 1):
        settings = [parse_assignment(f"{k}={v}") for k, v in choice if not k.startswith("-")]
        words = [word for k, v in choice if k.startswith("-") for word in _words(k, v)]
        for number in flags.seeds or [None]:
            last = [*settings, Setting("seed", number, "--seed")]
            chosen = flags.load(example.defaults if example else (), last)
            if example:
                example.check(chosen, embedded=embedded)
            labels.append(" ".join(f"{key}={value}" for key, value in choice) or name)
            case = Case(
                script=replace(program, arguments=(*program.arguments, *words)),
                options=FleetOptions(
                    chosen, shapes_only=shapes_only, strict=strict, embedded=embedded
                ),
            )
            cases.append(case)
    folder = option.results_folder(out, results.comparison_names(len(cases)))
    rows, failed = _run_all(labels, cases, folder, at_once)
    _write_and_print(rows, failed, folder, as_json=as_json)
    raise typer.Exit(1 if failed else 0)


def report(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a run's report.html again."""
    from byways._report.page import write_page

    print(write_page(folder))


def _choices(vary: list[str], seeds: int) -> list[tuple[tuple[str, str], ...]]:
    axes = []
    count = seeds
    for text in vary:
        key, _, values = text.partition("=")
        if not key or not all(listed := [value.strip() for value in values.split(",")]):
            raise ConfigError(
                f"--vary {text}: expected KEY=A,B, as in controller.mode=single,multi or "
                "--steps=5,9"
            )
        axes.append([(key, value) for value in dict.fromkeys(listed)])
        count *= len(axes[-1])
    if count > _MOST_CASES:
        raise ConfigError(f"that is {count:,} runs, and at most {_MOST_CASES} are valid")
    return list(itertools.product(*axes))


def _words(flag: str, value: str) -> list[str]:
    """A flag that takes no value is varied as on,off."""
    return {"on": [flag], "off": []}.get(value, [flag, value])


def _run_all(
    labels: list[str], cases: list[Case], out: Path, jobs: int
) -> tuple[list[comparison.Row], list[str]]:
    """Returns a row for each label whose runs all worked, and the other labels."""
    summaries = defaultdict(list)
    failed = set()
    runs = run_cases({f"case-{index}": case for index, case in enumerate(cases)}, out, jobs)
    for label, case, outcome in zip(labels, cases, runs, strict=True):
        verdict = "ran"
        if outcome.exit_status == 0 and outcome.summary is not None:
            summaries[label].append(outcome.summary)
        else:
            failed.add(label)
            cause = _overflow(outcome.summary)
            verdict = f"FAILED{cause}, and is left out; see {outcome.folder / 'output.txt'}"
        print(f"byways: {label}, seed {case.options.config.seed}: {verdict}", file=sys.stderr)
    rows = [
        comparison.row_of(label, own) for label, own in summaries.items() if label not in failed
    ]
    return rows, sorted(failed)


def _overflow(summary: Mapping[str, Any] | None) -> str:
    """Comparing fleets often meets one that is too small, which is an answer in itself."""
    for warning in summary["hbm_warnings"] if summary else ():
        if warning["verdict"] == "overflows":
            return f" ({warning['reason'].partition(': ')[0]})"
    return ""


def _write_and_print(
    rows: list[comparison.Row], failed: list[str], out: Path, *, as_json: bool
) -> None:
    record = {"schema": 1, "cases": list(map(asdict, rows)), "failed": failed}
    text = json.dumps(record | {"verdicts": comparison.verdicts(rows)}, indent=2)
    if as_json:
        print(text)
    elif rows:
        comparison.print_rows(rows)
    try:
        results.write_result(out, "compare.json", f"{text}\n".encode())
        if rows:
            comparison.write_plot(rows, out / "compare.html")
    except OSError as error:
        raise BywaysError(results.describe_write_error(out, ["the comparison"], error)) from None
    print(f"byways: Results are in {out}", file=sys.stderr)
