"""The constants of the price model: how close real programs come to a chip's published peaks.

`benchmarks/fit.py` fits `Tuning` to published measurements, and `docs/accuracy.md` says which chips
have data of their own for each field. The other constants are published or assumed, as marked.
"""

from dataclasses import dataclass

# Published: about the device time of the smallest TPU7x matmul.
LAUNCH_SECONDS = 1.5e-6

# Assumed: how XLA fuses, and where it keeps values.
VMEM_SHARE = 0.25  # the most of VMEM that one value may keep between kernels
SCALAR_BYTES = 64  # values this small cost nothing to compute or to read again
RECOMPUTE_MARGIN = 1.1  # a value is recomputed if its sources are at most this much larger

# Assumed: how a kernel runs.
WEIGHT_ROWS_PER_CYCLE = 4  # that load into the MXU
TRANSCENDENTAL_OPS = 3  # vector operations for each element
RANDOM_OPS = 20  # likewise
RAMP_BYTES = 16 * 2**20  # moved before its first block can be computed, and after its last

# Assumed, from the errors that `benchmarks/hbm.py` measures: the share of a peak that may be wrong.
HBM_UNCERTAINTY = 0.15


@dataclass(frozen=True)
class Tuning:
    """The fitted constants of one chip."""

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
    "v4": Tuning(
        mxu_efficiency=0.766,
        vector_ops_per_second=4.3e12,
        overlap=0.899,
        collective_start_seconds=2e-06,
        hbm_efficiency=0.849,
    ),
    "v5e": Tuning(
        mxu_efficiency=0.809,
        vector_ops_per_second=5.94e12,
        overlap=0.993,
        collective_start_seconds=1.15e-06,
        hbm_efficiency=0.922,
    ),
    "v5p": Tuning(
        mxu_efficiency=0.819,
        vector_ops_per_second=1.4e13,
        overlap=0.965,
        collective_start_seconds=1.99e-06,
        hbm_efficiency=0.853,
    ),
    "v6e": Tuning(
        mxu_efficiency=0.806,
        vector_ops_per_second=6.66e12,
        overlap=0.79,
        collective_start_seconds=2.02e-06,
        hbm_efficiency=0.897,
    ),
    "tpu7x": Tuning(
        mxu_efficiency=0.798,
        vector_ops_per_second=8.84e12,
        overlap=0.811,
        collective_start_seconds=9.12e-06,
        hbm_efficiency=0.878,
    ),
}
