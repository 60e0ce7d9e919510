"""Fits `cluster/calibration.py` to the measurements, and again without each family of programs.

    .venv-compat/bin/python benchmarks/fit.py KERNEL_FOLDER MAXTEXT_FOLDER [--every N]

The folders hold the programs that kernels.py, layers.py and maxtext.py have lowered. It minimizes
squared log errors, damped beyond 10%, plus a pull towards `PRIORS`, so that a chip with no data for
a constant keeps the assumed value. The errors on left-out families then set the ranges.
"""

import argparse
from collections import Counter
from dataclasses import asdict, astuple, dataclass, fields
from pathlib import Path

import kernels
import layers
import maxtext
import numpy as np
import ranges
from published import Case, microbenchmarks, training_runs
from scipy.optimize import least_squares

from byways.cluster.calibration import PRIORS, TUNINGS, Tuning
from byways.programs.cost.ranges import time_shares

NAMES = [field.name for field in fields(Tuning)]
PER_CHIP = [
    "mxu_efficiency",
    "vector_ops_per_second",
    "overlap",
    "collective_start_seconds",
    "hbm_efficiency",
]
SHARED = [name for name in NAMES if name not in PER_CHIP]
FRACTIONS = [name for name in NAMES if name.endswith("efficiency") or name == "overlap"]

WHOLE_STEPS = ("training", "maxtext")
STEP = -0.02  # of a parameter, to measure a slope; downwards, since fractions stop at 1


@dataclass(frozen=True)
class Parameter:
    """One unknown of the fit. Its value is the log of a constant's ratio to its prior."""

    name: str
    chip: str | None  # None: it is shared by all chips

    def applies_to(self, chip: str) -> bool:
        return self.chip in (chip, None)

    @property
    def pull(self) -> float:
        """How strongly it is held to its prior."""
        own = {"hbm_efficiency": 1.0, "vector_ops_per_second": 0.2, "overlap": 0.5}
        own["dcn_round_seconds"] = 1.0  # hardly any row depends on it
        return own.get(self.name, 0.3 if self.name in FRACTIONS else 0.04)

    @property
    def ceiling(self) -> float:
        return -np.log(getattr(PRIORS["v4"], self.name)) if self.name in FRACTIONS else np.inf


PARAMETERS = [Parameter(name, chip) for chip in PRIORS for name in PER_CHIP]
PARAMETERS += [Parameter(name, chip=None) for name in SHARED]
PULLS = np.array([parameter.pull for parameter in PARAMETERS])
CEILINGS = np.array([parameter.ceiling for parameter in PARAMETERS])


def tunings(parameters: np.ndarray) -> dict[str, Tuning]:
    def of(chip: str) -> Tuning:
        constants = asdict(PRIORS[chip])
        for parameter, ratio in zip(PARAMETERS, np.exp(parameters).tolist(), strict=True):
            if parameter.applies_to(chip):
                constants[parameter.name] *= ratio
        return Tuning(**constants)

    return {chip: of(chip) for chip in PRIORS}


def log_errors(cases: list[Case], parameters: np.ndarray) -> np.ndarray:
    chosen = tunings(parameters)
    return np.log([c.seconds(chosen[c.fleet.chip.name]) / c.measured_seconds for c in cases])


def slopes(cases: list[Case], parameters: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """A case depends on one chip, so one step measures a constant's slope for all chips."""
    result = np.zeros((len(cases), len(parameters)))
    for name in NAMES:
        step = np.array([STEP if parameter.name == name else 0 for parameter in PARAMETERS])
        slope = (log_errors(cases, parameters + step) - errors) / STEP
        for column in np.flatnonzero(step):
            affected = [PARAMETERS[column].applies_to(case.fleet.chip.name) for case in cases]
            result[affected, column] = slope[affected]
    return result


def weights(cases: list[Case]) -> np.ndarray:
    """Rows that differ only in size are not independent, so each such set counts for less."""
    sets = [(c.group, c.family, c.fleet.chip.name) for c in cases]
    sizes = Counter(sets)
    return np.array([(2 if key[0] in WHOLE_STEPS else 1) * sizes[key] ** -0.25 for key in sets])


@dataclass(frozen=True)
class Linearized:
    """The errors near one set of parameters. Pricing is too slow for the solver to call."""

    start: np.ndarray
    errors: np.ndarray
    slopes: np.ndarray

    @classmethod
    def at(cls, cases: list[Case], start: np.ndarray) -> "Linearized":
        errors = log_errors(cases, start)
        return cls(start, errors, slopes(cases, start, errors))

    def solve(self, weight: np.ndarray) -> np.ndarray:
        """A row with no weight is left out."""

        def residuals(x: np.ndarray) -> np.ndarray:
            errors = self.errors + self.slopes @ (x - self.start)
            return np.concatenate([weight * errors, PULLS * x])

        bounds = self.start - 0.7, np.minimum(self.start + 0.7, CEILINGS)
        return least_squares(residuals, self.start, bounds=bounds, loss="soft_l1", f_scale=0.1).x


def parameters_in_use() -> np.ndarray:
    chips = [parameter.chip or "v4" for parameter in PARAMETERS]
    ratios = [
        getattr(TUNINGS[chip], parameter.name) / getattr(PRIORS[chip], parameter.name)
        for chip, parameter in zip(chips, PARAMETERS, strict=True)
    ]
    return np.minimum(np.log(ratios), CEILINGS - 1e-9)


def left_out(cases: list[Case], problem: Linearized) -> tuple[np.ndarray, np.ndarray]:
    """Each case's log error and time shares, under a fit that has no row of its family."""
    families = np.array([case.family or case.group for case in cases])
    errors = np.zeros(len(cases))
    shares = np.zeros((len(cases), 4))
    for family in np.unique(families):
        chosen = tunings(problem.solve(weights(cases) * (families != family)))
        for index in np.flatnonzero(families == family):
            case = cases[index]
            price = case.price(chosen[case.fleet.chip.name])
            errors[index] = np.log((price.seconds + case.extra_seconds) / case.measured_seconds)
            shares[index] = astuple(time_shares(price))
    return errors, shares


def print_constants(fitted: dict[str, Tuning]) -> None:
    """As `calibration.py` writes them."""
    for chip, tuning in fitted.items():
        own = ", ".join(f"{name}={getattr(tuning, name):.3g}" for name in PER_CHIP)
        print(f'"{chip}": Tuning({own}),')
    for name in SHARED:
        print(f"{name}: float = {getattr(fitted['v4'], name):.3g}")


def print_errors(cases: list[Case], fitted: np.ndarray, unseen: np.ndarray, widths: np.ndarray):
    print("| Rows | Count | Median | 90th | Worst | Left out: median | 90th | Worst | In range |")
    groups = np.array([case.group for case in cases])
    for group in dict.fromkeys(groups):
        own = groups == group
        figures = [np.quantile(abs(np.expm1(e[own])), (0.5, 0.9, 1)) for e in (fitted, unseen)]
        cells = [*np.concatenate(figures), np.mean(abs(unseen[own]) <= widths[own])]
        print(f"| {group} | {own.sum()} |", " | ".join(f"{cell:.0%}" for cell in cells), "|")
    print("| Step | Measured, s | Error | Left out | Range, either way |")
    for case, *errors, width in zip(cases, fitted, unseen, widths, strict=True):
        if case.group in WHOLE_STEPS:
            cells = [f"{np.expm1(error):+.0%}" for error in errors]
            print(f"| {case.id} | {case.measured_seconds:.2f} |", " | ".join(cells), end=" | ")
            print(f"{np.expm1(width):.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("kernel_folder", type=Path)
    parser.add_argument("maxtext_folder", type=Path)
    parser.add_argument("--every", type=int, default=12, help="take every Nth kernel")
    parser.add_argument("--rounds", type=int, default=1, help="of Gauss-Newton")
    options = parser.parse_args()
    cases = training_runs() + maxtext.cases(options.maxtext_folder) + microbenchmarks()
    cases += layers.cases(options.kernel_folder) + kernels.cases(
        options.kernel_folder, options.every
    )
    parameters = parameters_in_use()
    for _ in range(options.rounds):
        problem = Linearized.at(cases, parameters)
        parameters = problem.solve(weights(cases))
    print_constants(tunings(parameters))
    unseen, shares = left_out(cases, problem)
    uncertainty = ranges.fit_uncertainty(shares, unseen, weights(cases))
    print(uncertainty)
    print_errors(cases, log_errors(cases, parameters), unseen, ranges.widths(shares, uncertainty))


if __name__ == "__main__":
    main()
