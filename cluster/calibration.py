"""How close real programs come to a chip's published peaks.

`benchmarks/fit.py` fits these to published measurements, and `docs/accuracy.md` says which chips
have data of their own for each.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    # Fitted for each chip. The defaults are assumed, for chips that users define.
    mxu_efficiency: float = 0.85  # of the peak, on matmuls that fill the array
    vector_ops_per_second: float = 1e13  # of one device
    overlap: float = 0.9  # the share of a transfer's time that compute alongside it does not lose
    collective_start_seconds: float = 2e-6
    hbm_efficiency: float = 0.85
    # Fitted once, for all chips.
    narrow_efficiency: float = 0.912  # of a doubled int8 or fp8 rate, on top of `mxu_efficiency`
    gather_row_seconds: float = 2.71e-08
    ici_efficiency: float = 0.947  # of a link's usable rate
    reduce_efficiency: float = 0.568  # on top of that, for collectives that add
    dcn_efficiency: float = 0.398  # of a NIC's rate, for collectives
    dcn_round_seconds: float = 0.000738  # for which devices stall in each round of a DCN collective


TUNINGS = {
    "v4": Tuning(0.766, 4.3e12, 0.899, 2e-06, 0.849),
    "v5e": Tuning(0.809, 5.94e12, 0.993, 1.15e-06, 0.922),
    "v5p": Tuning(0.819, 1.4e13, 0.965, 1.99e-06, 0.853),
    "v6e": Tuning(0.806, 6.66e12, 0.79, 2.02e-06, 0.897),
    "tpu7x": Tuning(0.798, 8.84e12, 0.811, 9.12e-06, 0.878),
}
