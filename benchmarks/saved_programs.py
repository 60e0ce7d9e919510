"""What kernels.py and layers.py share: one-device programs, lowered once and priced many times."""

import argparse
import csv
import itertools
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from published import Case

from byways._estimate.mesh import chip_alone
from byways.cluster.config.schema import NetworkConfig
from byways.cluster.network.links import Links
from byways.cluster.slice_names import parse_slice
from byways.cluster.topology import Fleet
from byways.programs.compiler import modules
from byways.programs.compiler.reader import read_program
from byways.programs.cost.collectives import Collectives
from byways.programs.cost.fused import Fused
from byways.programs.cost.price import price_fused


@dataclass(frozen=True, kw_only=True)
class Row:
    """A program that was measured on one device."""

    id: str
    chip: str
    group: str
    family: str
    measured_seconds: float
    compiler_peak_bytes: int | None = None

    @property
    def fleet(self):
        name = {"tpu7x": "tpu7x-2", "v5p": "v5p-8"}.get(self.chip, f"{self.chip}-1")
        return Fleet(parse_slice(name), 1)

    @property
    def label(self):
        return f"{self.group}, {self.chip}, {self.family}"

    def path(self, folder):
        return folder / f"{self.id}.mlirbc"


@dataclass(frozen=True, kw_only=True)
class Miss:
    """A row's prediction. Errors are relative, and positive where the prediction is too high."""

    row: Row
    seconds: float
    peak_bytes: int

    @property
    def time_error(self):
        return self.seconds / self.row.measured_seconds - 1

    @property
    def memory_error(self):
        measured = self.row.compiler_peak_bytes
        return self.peak_bytes / measured - 1 if measured else None


def lower_for(row, build):
    """The bytecode of `build()`, a function and its arguments, as if traced on the row's chip."""
    with (
        jax.sharding.use_abstract_mesh(chip_alone(row.fleet.chip)),
        mock.patch("jax.default_backend", return_value="tpu"),
    ):
        function, arguments = build()
        lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",))
    return modules.to_bytecode(lowered.compiler_ir())


def save_missing(rows, folder, lower):
    """Takes a row from each label in turn, so that a run cut short still covers them all."""
    folder.mkdir(parents=True, exist_ok=True)
    turns = itertools.zip_longest(*_by(rows, lambda row: row.label).values())
    for row in filter(None, itertools.chain.from_iterable(turns)):
        if row.path(folder).exists():
            continue
        try:
            code = lower(row)
        except Exception as error:  # the program is someone else's, and the other rows still count
            print(f"{row.id} did not lower: {type(error).__name__}: {str(error)[:300]}", flush=True)
            continue
        partial = row.path(folder).with_suffix(".partial")
        partial.write_bytes(code)
        partial.rename(row.path(folder))


def saved(rows, folder, every=1):
    """Every so many of each label's rows, if they have been lowered."""
    chosen = (row for some in _by(rows, lambda row: row.label).values() for row in some[::every])
    return [row for row in chosen if row.path(folder).exists()]


def read(row, folder):
    with modules.open_module(row.path(folder).read_bytes()) as module:
        return read_program(module)


def case(row, folder):
    fleet = row.fleet
    fused = Fused(read(row, folder), fleet.chip)
    placed = Collectives((0,), fleet)

    def price(tuning):
        shape = replace(fleet.shape, chip=replace(fleet.chip, tuning=tuning))
        return price_fused(fused, placed, Links(replace(fleet, shape=shape), NetworkConfig()))

    return Case(
        id=row.id,
        group=row.group,
        family=row.family,
        fleet=fleet,
        measured_seconds=row.measured_seconds,
        price=price,
    )


def reprice(rows, options):
    """Prints errors by operation and chip, then by group."""
    wanted = [row for row in rows if options.group in row.label]
    misses = []
    for row in saved(wanted, options.folder, options.every):
        price = case(row, options.folder).price(row.fleet.chip.tuning)
        misses.append(Miss(row=row, seconds=price.seconds, peak_bytes=price.memory.peak_bytes))
    print("| Rows | Count | Time: bias | median | 90th | Peak memory: bias | median | 90th |")
    print("|---|---|---|---|---|---|---|---|")
    for key in (lambda miss: miss.row.label, lambda miss: miss.row.group, lambda miss: "all"):
        for name, some in sorted(_by(misses, key).items()):
            times = _spread([miss.time_error for miss in some])
            peaks = _spread([miss.memory_error for miss in some if miss.memory_error is not None])
            print(f"| {name} | {len(some)} | {times} | {peaks} |")
    if missing := len(wanted) - len(saved(wanted, options.folder)):
        print(f"\n{missing} of {len(wanted)} rows have not been lowered.")
    if options.csv:
        _write(misses, options.csv)


def parser(description):
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    made.add_argument("mode", choices=["lower", "reprice"])
    made.add_argument("folder", type=Path, help="where the programs are kept")
    made.add_argument("--every", type=int, default=1, metavar="N", help="price every Nth row")
    made.add_argument("--group", default="", metavar="TEXT", help="only lines with this text")
    made.add_argument("--csv", type=Path, metavar="FILE", help="write every row's miss here")
    return made


def _by(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _spread(errors):
    if not errors:
        return "| |"
    median, tail = np.percentile(np.abs(errors), [50, 90])
    return f"{np.median(errors):+.1%} | {median:.1%} | {tail:.1%}"


def _write(misses, path):
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(
            ["id", "measured_ms", "predicted_ms", "time_error", "peak_bytes", "memory_error"]
        )
        for miss in misses:
            times = (f"{1e3 * s:.4f}" for s in (miss.row.measured_seconds, miss.seconds))
            memory = "" if miss.memory_error is None else f"{miss.memory_error:.3f}"
            writer.writerow(
                [miss.row.id, *times, f"{miss.time_error:.3f}", miss.peak_bytes, memory]
            )
