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
    narrow_efficiency: float = 0.85  # of a doubled int8 or fp8 rate, on top of `mxu_efficiency`
    gather_row_seconds: float = 1e-8
    ici_efficiency: float = 0.95  # of a link's usable rate
    reduce_efficiency: float = 0.75  # on top of that, for collectives that add
    dcn_efficiency: float = 0.33  # of a NIC's rate, for collectives
    dcn_round_seconds: float = 5e-4  # for which devices stall in each round of a DCN collective


TUNINGS = {
    "v4": Tuning(0.85, 4.3e12, 0.9, 2e-6, 0.85),
    "v5e": Tuning(0.85, 6.1e12, 0.9, 2e-6, 0.85),
    "v5p": Tuning(0.85, 1.4e13, 0.9, 2e-6, 0.85),
    "v6e": Tuning(0.85, 7.2e12, 0.9, 2e-6, 0.85),
    "tpu7x": Tuning(0.85, 9e12, 0.9, 1e-5, 0.85),
}
