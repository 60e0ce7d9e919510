"""Fits `cluster/calibration.py` to the published measurements, and again without each model family.

It minimizes squared log errors, damped beyond 10%, plus a pull towards `PRIORS`, so that a chip
with no data for a constant keeps the assumed value.
"""

from dataclasses import asdict, dataclass, fields, replace

import numpy as np
from published import Case, microbenchmarks, summarize, training_runs
from scipy.optimize import least_squares

from byways.cluster.calibration import Tuning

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

# Vector rates: 8 x 128 lanes, by assumed ALUs and clocks.
VECTOR = {"v4": 4.3e12, "v5e": 6.1e12, "v5p": 1.4e13, "v6e": 7.2e12, "tpu7x": 9e12}
ASSUMED = Tuning(
    mxu_efficiency=0.85,
    vector_ops_per_second=1e13,
    overlap=0.9,
    collective_start_seconds=2e-6,
    hbm_efficiency=0.85,
    narrow_efficiency=0.85,
    gather_row_seconds=1e-8,
    ici_efficiency=0.95,
    reduce_efficiency=0.75,
    dcn_efficiency=0.33,
    dcn_round_seconds=5e-4,
)
PRIORS = {chip: replace(ASSUMED, vector_ops_per_second=rate) for chip, rate in VECTOR.items()}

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
        return own.get(self.name, 0.3 if self.name in FRACTIONS else 0.04)

    @property
    def ceiling(self) -> float:
        return -np.log(getattr(ASSUMED, self.name)) if self.name in FRACTIONS else np.inf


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


def slopes(cases: list[Case], parameters: np.ndarray) -> np.ndarray:
    """A case depends on one chip, so one step measures a constant's slope for all chips."""
    errors = log_errors(cases, parameters)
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
    return np.array([(2 if key[0] == "training" else 1) * sets.count(key) ** -0.25 for key in sets])


def improve(cases: list[Case], start: np.ndarray) -> np.ndarray:
    """Solves the problem as linearized at `start`. Pricing is too slow for the solver to call."""
    errors = log_errors(cases, start)
    slope = slopes(cases, start)
    weight = weights(cases)

    def residuals(x: np.ndarray) -> np.ndarray:
        return np.concatenate([weight * (errors + slope @ (x - start)), PULLS * x])

    bounds = start - 0.7, np.minimum(start + 0.7, CEILINGS)
    return least_squares(residuals, start, bounds=bounds, loss="soft_l1", f_scale=0.1).x


def fit(cases: list[Case], rounds: int) -> np.ndarray:
    """Gauss-Newton, from the priors."""
    parameters = np.zeros(len(PARAMETERS))
    for _ in range(rounds):
        parameters = improve(cases, parameters)
    return parameters


def print_constants(fitted: dict[str, Tuning]) -> None:
    """As `calibration.py` writes them."""
    for chip, tuning in fitted.items():
        own = ", ".join(f"{name}={getattr(tuning, name):.3g}" for name in PER_CHIP)
        print(f'"{chip}": Tuning({own}),')
    for name in SHARED:
        print(f"{name}: float = {getattr(fitted['v4'], name):.3g}")


def main() -> None:
    runs = training_runs()
    cases = runs + microbenchmarks()
    print_constants(tunings(fit(cases, rounds=5)))
    print("| Family left out | Rows | Mean error | Worst |\n|---|---|---|---|", flush=True)
    held_out = []
    for family in sorted({run.family for run in runs}):
        rest = fit([case for case in cases if case.family != family], rounds=3)
        errors = np.expm1(log_errors([run for run in runs if run.family == family], rest)).tolist()
        held_out += errors
        print(f"| {family} | {summarize(errors)} |", flush=True)
    print(f"| All | {summarize(held_out)} |")


if __name__ == "__main__":
    main()
