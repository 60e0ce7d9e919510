"""The constants of the price model: how close real programs come to a chip's published peaks.

`benchmarks/fit.py` fits `Tuning` to published measurements, and `docs/accuracy.md` says which chips
have data of their own for each field. The other constants are published or assumed, as marked.
"""

from dataclasses import dataclass

# Fitted by eye to the smallest matmuls of microbenchmarks.csv, which are therefore in-sample.
LAUNCH_SECONDS = 1.5e-6
HOST_TIMING_SECONDS = 115e-6  # what timing from the host adds to a measurement

# Assumed: how XLA fuses, and where it keeps values.
VMEM_SHARE = 0.25  # the most of VMEM that one value may keep between kernels
SCALAR_BYTES = 64  # values this small cost nothing to compute or to read again
RECOMPUTE_MARGIN = 1.1  # a value is recomputed if its sources are at most this much larger

# Assumed: how a kernel runs.
WEIGHT_ROWS_PER_CYCLE = 4  # that load into the MXU
TRANSCENDENTAL_OPS = 3  # vector operations for each element
RANDOM_OPS = 20  # likewise
RAMP_BYTES = 16 * 2**20  # moved before its first block can be computed, and after its last

# Fitted by `benchmarks/ranges.py`: the shares of its temporaries by which a peak may be off.
TEMPORARIES_OVERESTIMATED = 0.25
TEMPORARIES_UNDERESTIMATED = 0.25


@dataclass(frozen=True, kw_only=True)
class TimeUncertainty:
    """For each part of a price, the log of the factor by which it may be off, either way."""

    mxu: float
    memory: float
    network: float
    outside: float  # for work that no measurement covers


# Fitted by `benchmarks/ranges.py` to left-out errors, except `outside`, which is assumed.
TIME_UNCERTAINTY = TimeUncertainty(mxu=0.1, memory=0.3, network=0.3, outside=1.1)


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

# Assumed: what the fit pulls each constant towards. Vector rates are 8 x 128 lanes, by assumed ALUs
# and clocks.
_PRIOR_VECTOR_RATES = {"v4": 4.3e12, "v5e": 6.1e12, "v5p": 1.4e13, "v6e": 7.2e12, "tpu7x": 9e12}
PRIORS = {
    chip: Tuning(
        mxu_efficiency=0.85,
        vector_ops_per_second=rate,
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
    for chip, rate in _PRIOR_VECTOR_RATES.items()
}
