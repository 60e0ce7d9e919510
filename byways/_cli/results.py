"""`byways compare` and `byways report`."""

import itertools
import json
import sys
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from byways._cli import options as option
from byways._cli.options import FleetFlags
from byways._cli.programs import DEMOS, check_program
from byways._launcher.compare import Case, run_cases
from byways._report import comparison
from byways.cluster.config.loader import Setting, parse_assignment
from byways.cluster.errors import ConfigError

_MOST_CASES = 256


def compare(
    script: Annotated[str, typer.Argument(metavar="SCRIPT.py|-m MODULE|DEMO")],
    arguments: option.Arguments = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B",
            help="A configuration key or the script's --flag, and its values; repeat it.",
        ),
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, metavar="N", help="Cases to run at once.")] = 1,
    module: option.Module = False,
    config: option.ConfigFile = None,
    tpu: option.Tpu = None,
    slices: option.Slices = None,
    seed: option.Seed = None,
    out: option.Out = None,
    assignments: option.Set = None,
    fault: option.Fault = None,
    shapes_only: option.ShapesOnly = False,
    as_json: option.Json = False,
) -> None:
    """Run a script over varied settings, arguments and seeds, and set the results side by side."""
    flags = FleetFlags(config, tpu, slices, seed, assignments, fault)
    example = None if module or Path(script).is_file() else DEMOS.get(script)
    name, is_module = (example.module, True) if example else (script, module)
    check_program(name, is_module)
    given = arguments[1:] if arguments and arguments[0] == "--" else arguments or []
    program, cases = (*["-m"] * is_module, name, *given), []
    for choice in _choices(vary or [], len(flags.seeds) or 1):
        label = " ".join(f"{key}={value}" for key, value in choice) or script
        settings = [parse_assignment(f"{k}={v}") for k, v in choice if not k.startswith("-")]
        own = [word for k, v in choice if k.startswith("-") for word in _words(k, v)]
        for number in flags.seeds or [None]:
            last = [*settings, Setting("seed", number, "--seed")]
            chosen = flags.load(example.defaults if example else (), last)
            if example:
                example.check(chosen)
            cases.append(Case(label, chosen, ("--shapes-only",) * shapes_only, (*program, *own)))
    raise typer.Exit(_run_and_print(cases, option.results_folder(out), jobs, as_json))


def report(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a run's report.html again."""
    from byways._report.page import write_page

    print(write_page(folder))


def _choices(vary: list[str], seeds: int) -> list[tuple[tuple[str, str], ...]]:
    axes, count = [], seeds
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


def _run_and_print(cases: list[Case], out: Path, jobs: int, as_json: bool) -> int:
    summaries, failed = defaultdict(list), set()
    for case, folder, summary in run_cases(cases, out, jobs):
        worked = summary is not None and summary["exit_status"] == 0 and not summary["fleet_error"]
        outcome = "ran" if worked else f"FAILED, and is left out; see {folder / 'output.txt'}"
        print(f"byways: {case.label}, seed {case.config.seed}: {outcome}", file=sys.stderr)
        if summary is not None and worked:
            summaries[case.label].append(summary)
        else:
            failed.add(case.label)
    rows = [comparison.row_of(case, own) for case, own in summaries.items() if case not in failed]
    record = {"schema": 1, "cases": list(map(asdict, rows)), "failed": sorted(failed)}
    text = json.dumps(record | {"verdicts": comparison.verdicts(rows)}, indent=2)
    (out / "compare.json").write_text(text + "\n")
    if as_json:
        print(text)
    elif rows:
        comparison.print_rows(rows)
    if rows:
        comparison.write_plot(rows, out / "compare.html")
    print(f"byways: Results are in {out}", file=sys.stderr)
    return int(bool(failed))
