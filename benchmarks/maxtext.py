"""Predicted against measured step times, for the runs of stock MaxText in data/maxtext-runs.csv.

    .venv-compat/bin/python benchmarks/maxtext.py lower FOLDER [ROW ...]
    .venv-compat/bin/python benchmarks/maxtext.py reprice FOLDER [ROW ...]

`lower` runs MaxText under --shapes-only until its train step has compiled, and keeps that program
in FOLDER. It passes over rows that have compiled there already. `reprice` prices the kept programs
with today's model, and does not need MaxText. An older jaxlib than the one that lowered them
may not read them.
"""

import argparse
import csv
import importlib.metadata
import json
import pickle
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from harness import SCRIPTS
from published import Case

from byways.cluster.config.schema import NetworkConfig
from byways.cluster.network.links import Links
from byways.cluster.slice_names import parse_slice
from byways.cluster.topology import Fleet
from byways.programs.compiler import modules
from byways.programs.compiler.reader import read_program
from byways.programs.cost.collectives import Collectives
from byways.programs.cost.fused import Fused
from byways.programs.cost.price import price_fused

RUNS = Path(__file__).parent / "data" / "maxtext-runs.csv"
OFFLINE_FLAGS = (
    "run_name=benchmark",
    "steps=2",
    "dataset_type=synthetic",
    "enable_single_controller=true",
    "enable_checkpointing=false",
    "enable_tensorboard=false",
    "enable_goodput_recording=false",
    "monitor_goodput=false",
)
GIB = 2**30
PROGRAMS = Path(modules.__file__).parents[1]
READER_SOURCES = ("compiler/*.py", "cost/ir.py", "cost/pallas*.py")


@dataclass(frozen=True)
class Row:
    """A measured run."""

    id: str
    family: str  # of its model
    tpu: str
    slices: int
    flags: list[str]
    measured_seconds: float


@dataclass(frozen=True)
class Lowered:
    """What came of lowering a row. It is kept as ID.json, beside the program in ID.mlirbc."""

    id: str
    tpu: str
    slices: int
    devices: list[int]  # empty if MaxText never reached its train step
    compiled: bool


def family_of(flags):
    """As `published.training_runs` names them."""
    return re.search("model_name=([a-z]+)", flags.replace("mixtral", "mistral"))[1]


def read_rows():
    with RUNS.open(newline="") as file:
        return [
            Row(
                id=row["id"],
                family=family_of(row["flags"]),
                tpu=row["tpu"],
                slices=int(row["slices"]),
                flags=shlex.split(row["flags"]),
                measured_seconds=float(row["measured_step_s"]),
            )
            for row in csv.DictReader(file)
        ]


def read_lowered(row, folder):
    path = folder / f"{row.id}.json"
    return Lowered(**json.loads(path.read_text())) if path.exists() else None


def base_config():
    """Found without an import, which would find this file."""
    try:
        return importlib.metadata.distribution("maxtext").locate_file("maxtext/configs/base.yml")
    except importlib.metadata.PackageNotFoundError:
        sys.exit("MaxText is not installed; run `make compat`, then use .venv-compat/bin/python")


def lower(row, folder):
    """All that MaxText and Byways print goes to ID.log."""
    stem = folder / row.id
    with tempfile.TemporaryDirectory() as scratch, open(f"{stem}.log", "w") as log:
        command = [sys.executable, SCRIPTS / "saving_launcher.py", stem, "run", "--embedded"]
        command += ["--shapes-only", "--tpu", row.tpu, "--slices", str(row.slices)]
        command += ["--out", f"{scratch}/run", SCRIPTS / "maxtext_compile.py", base_config()]
        command += [*OFFLINE_FLAGS, f"base_output_directory={scratch}/maxtext", *row.flags]
        run = subprocess.run(command, stdout=log, stderr=subprocess.STDOUT)
    devices_file = Path(f"{stem}.devices.json")
    devices = json.loads(devices_file.read_text()) if devices_file.exists() else []
    devices_file.unlink(missing_ok=True)
    lowered = Lowered(
        id=row.id,
        tpu=row.tpu,
        slices=row.slices,
        devices=devices,
        compiled=bool(devices) and run.returncode == 0,
    )
    Path(f"{stem}.json").write_text(json.dumps(asdict(lowered)))


def read(row, folder):
    """Partitioning is slow, so its result is kept as ID.pickle until the reader changes."""
    code = folder / f"{row.id}.mlirbc"
    kept = folder / f"{row.id}.pickle"
    sources = [code, *(path for pattern in READER_SOURCES for path in PROGRAMS.glob(pattern))]
    if kept.exists() and kept.stat().st_mtime > max(path.stat().st_mtime for path in sources):
        return pickle.loads(kept.read_bytes())
    with modules.open_module(code.read_bytes()) as module:
        program = read_program(module)
    kept.write_bytes(pickle.dumps(program))
    return program


def case(row, lowered, folder):
    fleet = Fleet(parse_slice(row.tpu), row.slices)
    fused = Fused(read(row, folder), fleet.chip)
    placed = Collectives(tuple(lowered.devices), fleet)

    def price(tuning):
        shape = replace(fleet.shape, chip=replace(fleet.chip, tuning=tuning))
        return price_fused(fused, placed, Links(replace(fleet, shape=shape), NetworkConfig()))

    return Case(
        id=row.id,
        group="maxtext",
        family=row.family,
        fleet=fleet,
        measured_seconds=row.measured_seconds,
        price=price,
    )


def cases(folder):
    """The rows that have compiled in `folder`."""
    found = ((row, read_lowered(row, folder)) for row in read_rows())
    return [case(row, lowered, folder) for row, lowered in found if lowered and lowered.compiled]


def report(row, folder):
    """Prints a row's line. Returns its step time's relative error, or None if it has none."""
    lowered = read_lowered(row, folder)
    if lowered is None or not lowered.compiled:
        reason = f"did not compile; see {row.id}.log" if lowered else "not lowered"
        print(f"| {row.id} | {reason} | | | | |")
        return None
    measured = case(row, lowered, folder)
    chip = measured.fleet.chip
    predicted = measured.price(chip.tuning)
    error = predicted.seconds / row.measured_seconds - 1
    hbm = f"{predicted.memory.peak_bytes / GIB:.1f} of {chip.usable_hbm_bytes / GIB:.1f}"
    times = f"{predicted.seconds:.3f} | {row.measured_seconds:.3f} | {error:+.0%}"
    print(f"| {row.id} | {times} | {hbm} | {len(predicted.unpriced)} |", flush=True)
    return error


def main():
    rows = {row.id: row for row in read_rows()}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=["lower", "reprice"])
    parser.add_argument("folder", type=Path, help="where the train steps are kept")
    parser.add_argument("rows", nargs="*", help="ids; by default, all")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows):
        parser.error(f"{RUNS.name} has no row {min(unknown)}")
    chosen = [rows[name] for name in options.rows or rows]

    print("| Row | Predicted s | Measured s | Error | HBM GiB | Not priced |")
    print("|---|---|---|---|---|---|")
    errors = []
    for row in chosen:
        lowered = read_lowered(row, options.folder)
        if options.mode == "lower" and not (lowered and lowered.compiled):
            options.folder.mkdir(parents=True, exist_ok=True)
            lower(row, options.folder)
        if (error := report(row, options.folder)) is not None:
            errors.append(abs(error))
    print(f"\n{len(errors)} of {len(chosen)} compiled.")
    if errors:
        print(f"Absolute error: median {statistics.median(errors):.0%}, worst {max(errors):.0%}.")
    if len(errors) < len(chosen):
        sys.exit(1)


if __name__ == "__main__":
    main()
