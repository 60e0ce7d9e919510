"""Fits `cluster/calibration.py` to the published measurements, and again without each model family.

It minimizes squared log errors, damped beyond 10%, plus a pull towards `PRIORS`, so that a chip
with no data for a constant keeps the assumed value.
"""

from dataclasses import astuple, fields, replace

import numpy as np
from published import Case, microbenchmarks, summarize, training_runs
from scipy.optimize import least_squares

from byways.cluster.calibration import Tuning

NAMES = [field.name for field in fields(Tuning)]
PER_CHIP = 5  # the first fields
SHARES = [name for name in NAMES if name.endswith("efficiency") or name == "overlap"]

# Vector rates: 8 x 128 lanes, by assumed ALUs and clocks.
VECTOR = {"v4": 4.3e12, "v5e": 6.1e12, "v5p": 1.4e13, "v6e": 7.2e12, "tpu7x": 9e12}
ASSUMED = Tuning(0.85, 1e13, 0.9, 2e-6, 0.85, 0.85, 1e-8, 0.95, 0.75, 0.33, 5e-4)
PRIORS = {chip: replace(ASSUMED, vector_ops_per_second=rate) for chip, rate in VECTOR.items()}

# A parameter is the log of a constant's ratio to its prior.
PARAMETERS = [(chip, name) for chip in PRIORS for name in NAMES[:PER_CHIP]]
PARAMETERS += [(None, name) for name in NAMES[PER_CHIP:]]
_PULL = {"hbm_efficiency": 1.0, "vector_ops_per_second": 0.2, "overlap": 0.5}
PULLS = np.array([_PULL.get(name, 0.3 if name in SHARES else 0.04) for _, name in PARAMETERS])
CEILINGS = [-np.log(getattr(ASSUMED, n)) if n in SHARES else np.inf for _, n in PARAMETERS]


def tunings(parameters: np.ndarray) -> dict[str, Tuning]:
    def of(chip: str) -> Tuning:
        mine = [
            x for (owner, _), x in zip(PARAMETERS, parameters, strict=True) if owner in (chip, None)
        ]
        return Tuning(*(np.array(astuple(PRIORS[chip])) * np.exp(mine)).tolist())

    return {chip: of(chip) for chip in PRIORS}


def log_errors(cases: list[Case], parameters: np.ndarray) -> np.ndarray:
    chosen = tunings(parameters)
    return np.log([c.seconds(chosen[c.fleet.chip.name]) / c.measured_seconds for c in cases])


def slopes(cases: list[Case], parameters: np.ndarray) -> np.ndarray:
    """A case depends on one chip, so one step measures a constant's slope for all chips."""
    errors, result = log_errors(cases, parameters), np.zeros((len(cases), len(parameters)))
    for name in NAMES:
        step = np.array([-0.02 * (other == name) for _, other in PARAMETERS])
        slope = (log_errors(cases, parameters + step) - errors) / -0.02
        for column in np.flatnonzero(step):
            mine = [PARAMETERS[column][0] in (case.fleet.chip.name, None) for case in cases]
            result[:, column] = slope * mine
    return result


def weights(cases: list[Case]) -> np.ndarray:
    """Rows that differ only in size are not independent, so each such set counts for less."""
    sets = [(c.group, c.family, c.fleet.chip.name) for c in cases]
    return np.array([(2 if key[0] == "training" else 1) * sets.count(key) ** -0.25 for key in sets])


def fit(cases: list[Case], start: np.ndarray, rounds: int) -> np.ndarray:
    """Gauss-Newton: each round solves the problem as linearized at the last answer."""
    parameters, weight = start, weights(cases)
    for _ in range(rounds):
        errors, slope, at = log_errors(cases, parameters), slopes(cases, parameters), parameters

        def residuals(x: np.ndarray, errors=errors, slope=slope, at=at) -> np.ndarray:
            return np.concatenate([weight * (errors + slope @ (x - at)), PULLS * x])

        bounds = at - 0.7, np.minimum(at + 0.7, CEILINGS)
        parameters = least_squares(residuals, at, bounds=bounds, loss="soft_l1", f_scale=0.1).x
    return parameters


def main() -> None:
    runs = training_runs()
    cases = runs + microbenchmarks()
    fitted = fit(cases, np.zeros(len(PARAMETERS)), rounds=5)
    for chip, tuning in tunings(fitted).items():
        print(f'"{chip}": Tuning({", ".join(f"{x:.3g}" for x in astuple(tuning)[:PER_CHIP])}),')
    for name in NAMES[PER_CHIP:]:
        print(f"{name}: float = {getattr(tunings(fitted)['v4'], name):.3g}")
    print("| Family left out | Rows | Mean error | Worst |\n|---|---|---|---|", flush=True)
    held_out = []
    for family in sorted({run.family for run in runs}):
        rest = fit(
            [case for case in cases if case.family != family], np.zeros(len(fitted)), rounds=3
        )
        errors = np.expm1(log_errors([run for run in runs if run.family == family], rest)).tolist()
        held_out += errors
        print(f"| {family} | {summarize(errors)} |", flush=True)
    print(f"| All | {summarize(held_out)} |")


if __name__ == "__main__":
    main()
