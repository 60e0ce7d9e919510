"""Fits the compile times of data/kernels.csv, and scores each operation with its rows left out.

    .venv-compat/bin/python benchmarks/compile_times.py FOLDER [--every N]

FOLDER is that of `kernels.py lower`. The fitted rates go in `cluster/calibration.py`.
"""

import argparse
import csv
from dataclasses import astuple
from pathlib import Path

import kernels
import numpy as np
import saved_programs
from published import DATA
from scipy.optimize import least_squares

from byways.cluster.calibration import COMPILE_RATES, CompileRates
from byways.programs.cost.compile_time import compile_work
from byways.programs.cost.fused import Fused


def log_errors(rates, works, measured):
    return np.log([work.seconds(rates) for work in works] / measured)


def fit(works, measured):
    def errors(log_rates):
        return log_errors(CompileRates(*np.exp(log_rates)), works, measured)

    found = least_squares(errors, np.log(astuple(COMPILE_RATES)), loss="soft_l1", f_scale=0.3)
    return CompileRates(*np.exp(found.x).tolist())


def factors(errors):
    median, tail = np.exp(np.percentile(np.abs(errors), [50, 90]))
    return f"{median:.1f}x | {tail:.1f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth row")
    options = parser.parse_args()
    with (DATA / "kernels.csv").open(newline="") as file:
        seconds = {row["id"]: float(row["compile_ms"]) / 1e3 for row in csv.DictReader(file)}
    rows = saved_programs.saved(kernels.read_rows(), options.folder, options.every)
    plans = (Fused(saved_programs.read(row, options.folder), row.fleet.chip).plan for row in rows)
    works = np.array([compile_work(plan) for plan in plans])
    measured = np.array([seconds[row.id] for row in rows])
    families = np.array([row.family for row in rows])
    groups = np.array([row.group for row in rows])

    errors = np.zeros(len(rows))
    guess_errors = np.zeros(len(rows))  # of the median of the group's other operations
    for family in np.unique(families):
        own = families == family
        errors[own] = log_errors(fit(works[~own], measured[~own]), works[own], measured[own])
        guess = np.median(measured[~own & (groups == groups[own][0])])
        guess_errors[own] = np.log(guess / measured[own])

    print("| Left out | Rows | Bias | Median miss | 90th | A constant's median miss | 90th |")
    print("|---|---|---|---|---|---|---|")
    for labels in (families, groups):
        for label in np.unique(labels):
            own = labels == label
            bias = f"{np.exp(np.median(errors[own])):.2f}x"
            misses = f"{factors(errors[own])} | {factors(guess_errors[own])}"
            print(f"| {label} | {own.sum()} | {bias} | {misses} |")
    print(f"\nFitted to all rows: {fit(works, measured)}")
    print(f"90th percentile of all misses: {np.exp(np.percentile(np.abs(errors), 90)):.1f}x")
    print(f"Most kernels in a row: {max(work.kernels for work in works)}")


if __name__ == "__main__":
    main()
