"""The options that describe a fleet, which several commands share."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from byways._report.folder import prepare_folder
from byways._report.ownership import RUN_FILES
from byways.cluster.config.fault_checks import check_faults
from byways.cluster.config.loader import Setting, load_config, parse_assignment
from byways.cluster.config.schema import Config
from byways.cluster.errors import ConfigError
from byways.cluster.units import NO_UNITS, Units, quantity, whole_number

_MOST_SEEDS = 10_000

ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="Default: ./ray_config.yaml, else built in."),
]
Tpu = Annotated[str | None, typer.Option(metavar="TYPE", help="The slice type, such as v5e-16.")]
Slices = Annotated[str | None, typer.Option(metavar="N", help="How many slices.")]
Seed = Annotated[
    str | None,
    typer.Option(metavar="N|A-B", help="For faults and $BYWAYS_SEED. A range sweeps them."),
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="For results. Default: byways-runs/<time>.")
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Sets any key of the configuration."),
]
Fault = Annotated[
    list[str] | None,
    typer.Option(metavar="FAULT", help="Such as 'slice-down slice=1 at=5s for=90s'; repeat it."),
]
ShapesOnly = Annotated[
    bool, typer.Option("--shapes-only", help="Time large computations without computing them.")
]
Strict = Annotated[
    bool, typer.Option("--strict", help="Refuse what a TPU would, and multiply f32 as it does.")
]
Embedded = Annotated[
    bool, typer.Option("--embedded", help="Keep the fleet in one process, with no Ray.")
]
WallClock = Annotated[
    bool, typer.Option("--wall-clock", help="Leave the script's time.time and time.sleep real.")
]
HostTime = Annotated[
    bool,
    typer.Option("--host-time", help="Charge the script's CPU time and compiles; not repeatable."),
]
Module = Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")]
Arguments = Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class FleetFlags:
    """The options that make up a configuration, as they were typed."""

    config: Path | None
    tpu: str | None
    slices: str | None
    seed: str | None
    assignments: list[str] | None
    faults: list[str] | None

    @property
    def seeds(self) -> range:
        """Empty unless the seed is a range."""
        if (match := re.fullmatch(r"(\d{1,9})-(\d{1,9})", self.seed or "")) is None:
            return range(0)
        if not 0 <= int(match[2]) - int(match[1]) < _MOST_SEEDS:
            raise ConfigError(
                f"--seed {self.seed}: valid is a rising range of up to {_MOST_SEEDS:,} seeds"
            )
        return range(int(match[1]), int(match[2]) + 1)

    def load(self, defaults: Sequence[Setting] = (), last: Sequence[Setting] = ()) -> Config:
        overrides = [
            *map(parse_assignment, self.assignments or ()),
            Setting("fleet.tpu", self.tpu, "--tpu"),
            Setting("fleet.slices", self.slices, "--slices"),
            Setting("seed", self.seeds[0] if self.seeds else self.seed, "--seed"),
            Setting("faults", self.faults or None, "--fault"),
        ]
        return check_faults(load_config(self.config, [*overrides, *last], defaults))


def results_folder(out: Path | None, names: Sequence[str] = RUN_FILES) -> Path:
    default = Path("byways-runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    return prepare_folder(out or default, "--out", names)


def read_amount(option: str, text: str, units: Units = NO_UNITS) -> float:
    with reading(option, text):
        if (number := quantity(text, units)) <= 0:
            raise ValueError("valid is a number above 0")
    return number


def read_count(option: str, text: str) -> int:
    with reading(option, text):
        if (number := whole_number(text)) < 1:
            raise ValueError("valid are whole numbers from 1")
    return number


@contextmanager
def reading(option: str, text: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ConfigError(f"{option} is {text!r}: {error}") from None
