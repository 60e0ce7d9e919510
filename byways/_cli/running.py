"""`byways run` and `byways demo`."""

import importlib.machinery
import importlib.util
import os
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from byways._launcher import run as launcher
from byways._launcher.service import FleetOptions, prepare_folder
from byways._launcher.sweep import sweep
from byways.cluster.config import Config
from byways.cluster.config_loader import Setting, load_config, parse_assignment
from byways.cluster.errors import ConfigError
from byways.cluster.fault_checks import check_faults


@dataclass(frozen=True)
class _Demo:
    module: str
    tpu: str
    slices: int  # the default, and the fewest that it can use


_MOST_SEEDS = 10_000
_DEMOS = {
    "rl": _Demo("rl_loop", "v5e-4", 3),
    "matmul": _Demo("matmul", "v5e-16", 2),
    "elastic": _Demo("elastic_train", "v5e-4", 3),
    "train": _Demo("train", "v5e-4", 1),
}

_ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="Default: ./ray_config.yaml, else built in."),
]
_Tpu = Annotated[str | None, typer.Option(metavar="TYPE", help="The slice type, such as v5e-16.")]
_Slices = Annotated[str | None, typer.Option(metavar="N", help="How many slices.")]
_Seed = Annotated[
    str | None,
    typer.Option(metavar="N|A-B", help="For faults and $BYWAYS_SEED. A range sweeps them."),
]
_Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="For results. Default: byways-runs/<time>.")
]
_Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Sets any key of the configuration."),
]
_Fault = Annotated[
    list[str] | None,
    typer.Option(metavar="FAULT", help="Such as 'slice-down slice=1 at=5s for=90s'; repeat it."),
]
_ShapesOnly = Annotated[
    bool, typer.Option("--shapes-only", help="Time large computations without computing them.")
]
_WallClock = Annotated[
    bool, typer.Option("--wall-clock", help="Leave the script's time.time and time.sleep real.")
]
_Arguments = Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...")]


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT.py|-m MODULE")],
    arguments: _Arguments = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    config: _ConfigFile = None,
    tpu: _Tpu = None,
    slices: _Slices = None,
    seed: _Seed = None,
    out: _Out = None,
    assignments: _Set = None,
    fault: _Fault = None,
    shapes_only: _ShapesOnly = False,
    wall_clock: _WallClock = False,
) -> None:
    """Run a JAX script on the fleet. Options go before the script; its exit status comes back."""
    chosen = load_config(config, _overrides(tpu, slices, seed, assignments, fault))
    _check_program(script, module)
    _launch(
        launcher.Script(script, module, tuple(arguments or ()), wall_clock),
        chosen,
        shapes_only,
        out,
        seed,
    )


def demo(
    name: Annotated[str, typer.Argument(metavar="|".join(_DEMOS))],
    arguments: _Arguments = None,
    config: _ConfigFile = None,
    tpu: _Tpu = None,
    slices: _Slices = None,
    seed: _Seed = None,
    out: _Out = None,
    assignments: _Set = None,
    fault: _Fault = None,
    shapes_only: _ShapesOnly = False,
    wall_clock: _WallClock = False,
) -> None:
    """Run one of the examples. Its own arguments go after --."""
    if name not in _DEMOS:
        raise ConfigError(f"there is no demo {name!r}; valid are {', '.join(_DEMOS)}")
    example, origin = _DEMOS[name], f"the {name} demo"
    defaults = [Setting("fleet", {"tpu": example.tpu, "slices": example.slices}, origin)]
    chosen = load_config(config, _overrides(tpu, slices, seed, assignments, fault), defaults)
    if name == "elastic" and importlib.util.find_spec("pathwaysutils") is None:
        raise ConfigError("the elastic demo needs pathwaysutils; pip install 'byways[pathways]'")
    if chosen.fleet.slices < example.slices:
        raise ConfigError(
            f"fleet.slices is {chosen.fleet.slices}, but {origin} needs at least {example.slices}; "
            f"pass --slices {example.slices}"
        )
    module = f"byways.examples.{example.module}"
    _launch(
        launcher.Script(module, True, tuple(arguments or ()), wall_clock),
        chosen,
        shapes_only,
        out,
        seed,
    )


def _overrides(
    tpu: str | None,
    slices: str | None,
    seed: str | None,
    assignments: list[str] | None,
    faults: list[str] | None,
) -> list[Setting]:
    return [
        *map(parse_assignment, assignments or ()),
        Setting("fleet.tpu", tpu, "--tpu"),
        Setting("fleet.slices", slices, "--slices"),
        Setting("seed", (_seeds(seed) or [seed])[0], "--seed"),
        Setting("faults", faults or None, "--fault"),
    ]


def _check_program(program: str, is_module: bool) -> None:
    if is_module:
        package = program.split(".")[0]
        here = package and importlib.machinery.PathFinder.find_spec(package, [os.getcwd()])
        if not (here or (package and importlib.util.find_spec(package))):
            raise ConfigError(f"-m {program}: no such module; valid is one that Python can import")
    elif not (os.path.isfile(program) and os.access(program, os.R_OK)):
        raise ConfigError(
            f"{program}: no such file to read; valid is a Python script, or -m MODULE"
        )


def _seeds(text: str | None) -> range:
    """Empty unless `text` is a range."""
    if (match := re.fullmatch(r"(\d+)-(\d+)", text or "")) is None:
        return range(0)
    if not 0 <= int(match[2]) - int(match[1]) < _MOST_SEEDS:
        raise ConfigError(f"--seed {text}: valid is a rising range of up to {_MOST_SEEDS:,} seeds")
    return range(int(match[1]), int(match[2]) + 1)


def _launch(
    script: launcher.Script, config: Config, shapes_only: bool, out: Path | None, seed: str | None
) -> None:
    check_faults(config)
    folder = out or Path("byways-runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    options = FleetOptions(config, shapes_only, prepare_folder(folder, "--out"))
    if seeds := _seeds(seed):
        raise typer.Exit(sweep(sys.argv[1:], seeds, folder))
    raise typer.Exit(launcher.run(script, options))
