"""Chooses the widths of the ranges from errors on measurements that were left out of the fit."""

from dataclasses import astuple

import numpy as np
from scipy.optimize import linprog

from byways.cluster.calibration import TIME_UNCERTAINTY, TimeUncertainty

QUANTILE = 0.8  # of the errors that a range should hold


def fit_uncertainty(shares: np.ndarray, log_errors: np.ndarray, weights: np.ndarray):
    """Quantile regression of each error's size on its price's `TimeShares`."""
    sizes = abs(log_errors) - shares[:, 3] * TIME_UNCERTAINTY.outside
    identity = np.eye(len(sizes))
    costs = np.concatenate([np.zeros(3), QUANTILE * weights, (1 - QUANTILE) * weights])
    solution = linprog(costs, A_eq=np.hstack([shares[:, :3], identity, -identity]), b_eq=sizes)
    mxu, memory, network = solution.x[:3].round(3).tolist()
    return TimeUncertainty(
        mxu=mxu, memory=memory, network=network, outside=TIME_UNCERTAINTY.outside
    )


def widths(shares: np.ndarray, uncertainty: TimeUncertainty) -> np.ndarray:
    return shares @ np.array(astuple(uncertainty))
