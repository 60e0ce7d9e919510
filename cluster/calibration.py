"""The constants of the price model: how close real programs come to a chip's published peaks.

`benchmarks/fit.py` fits `Tuning` to published measurements, and `docs/accuracy.md` says which chips
have data of their own for each field. Each other constant is marked with its source.
"""

from dataclasses import dataclass

# ---- All kernels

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

# ---- Kernels that XLA generates

# Published: 4.3 ns a row on TPU7x and 4.8 ns on v6e, in two measured gathers.
GATHER_ROW_SECONDS = 4.5e-9

# Fitted to the XLA ragged dots of kernels.csv.
RAGGED_TILE_ROWS = 512  # a tile that two groups share is multiplied once for each
RAGGED_GRADIENT_PASSES = 2.25  # MXU time per useful pass, when the groups lie along the sum
RAGGED_EXPOSED_WRITES = 0.5  # the share of its result that is written while the MXU waits
# Chips whose compiler multiplies every row by every group, unless the weights are transposed.
MASKED_RAGGED_CHIPS = ("v5p",)
MASKED_RAGGED_PASSES = 1.7
MASKED_RAGGED_GRADIENT_PASSES = 1.25

# Fitted to the chunked attention of kernels.csv.
RESIDENT_SHARE = 0.5  # the most of VMEM that one value may keep between kernels
TWO_CORE_RESIDENT_BYTES = 4 * 2**20  # the same where a device has two cores; also to v5p's gates

# Fitted to the XLA rows of kernels.csv, in vector operations.
CROSS_LANE_OPS = 2048  # to end the reduction of one row, across a register's lanes
VMEM_OPS_PER_BYTE = 0.75  # for the vector unit to load or store a value that rests in VMEM

# Assumed.
TOP_K_PASS_OPS = 4  # for each element, to find a row's largest and strike it out
COLUMN_SECONDS = 1e-6  # for a factorization or a triangular solve to eliminate one column


# ---- Pallas kernels

# Fitted once, for all chips, to the Pallas rows of the kernels and layers that were measured.
# What one vector register costs, in units of `CoreTuning.register_seconds`.
ARITHMETIC_COST = 0.019
TRANSCENDENTAL_COST = 1.0  # by definition
LOAD_COST = 0.036
STORE_COST = 0.12
SHUFFLE_COST = 0.21
VECTOR_SERIAL_SHARE = 0.32  # of the shorter of matmuls and vector work, which the other cannot hide
COPY_SERIAL_SHARE = 0.37  # likewise, of the shorter of a step's body and its copies
STEP_SECONDS = 1.5e-07  # for each step of a grid, even one that is skipped
COPY_START_SECONDS = 1.1e-08
WEIGHT_LOAD_SHARE = 0.39  # a tile of weights loads in the time of this share of a square matmul


@dataclass(frozen=True, kw_only=True)
class CoreTuning:
    """How quickly one TensorCore runs a kernel's body."""

    # The defaults are assumed, for chips with no measured kernels.
    mxu_efficiency: float = 0.95  # of the peak, with both operands in VMEM
    register_seconds: float = 7e-10


# Fitted for each chip, to the same rows. An efficiency of 1 is at the fit's bound.
CORE_TUNINGS = {
    "v5e": CoreTuning(mxu_efficiency=1.0, register_seconds=1e-09),
    "v5p": CoreTuning(mxu_efficiency=1.0, register_seconds=4.6e-10),
    "v6e": CoreTuning(mxu_efficiency=0.914, register_seconds=7.4e-10),
    "tpu7x": CoreTuning(mxu_efficiency=0.809, register_seconds=5.3e-10),
}


# ---- Communication

# The share of its own time that a slice waits for the slowest one, for each doubling of the slices
# that a program's collectives join. Fitted, to each multi-slice row of training-runs.csv over its
# one-slice twin. It is 0.035 without the v5e rows, 0.024 without v5p and 0.025 without v4.
SLICE_SKEW = 0.025

# The share of PCIe's nominal rate that a copy reaches. Fitted for v6e, to the two 5 GiB copies in
# `benchmarks/transfers.py`, and assumed the same for TPU7x. Other chips' rates are used as given.
PCIE_EFFICIENCY = {"v6e": 0.9, "tpu7x": 0.9}

# As `Tuning.overlap`, for host offloads on chips where they differ from collectives. Fitted, to the
# three v5p runs that offload; any two of them give the same. Their compiler flags are not recorded,
# so this may describe those flags rather than the chip.
OFFLOAD_OVERLAP = {"v5p": 0.0}


# ---- HBM

# Fitted to the attention rows of kernels.csv: v6e keeps 49 MiB out of HBM but not 64, and TPU7x
# keeps 25 MiB but not 36.
VMEM_TEMPORARIES_SHARE = 0.4  # of VMEM, for all the values that stay there between kernels

# XLA stores a costly value rather than repeat it without limit. Fitted to the compiler's peaks: the
# gradients in kernels.csv repeat an exponential in 4 kernels, and a softmax's, with 5, stores it.
MOST_TRANSCENDENTAL_REPEATS = 4


# ---- Ranges

# The shares of its temporaries by which a peak may be off. Fitted: they cover the misses, -0.14 to
# +0.22, on the whole programs that have a figure from the compiler.
TEMPORARIES_OVERESTIMATED = 0.15
TEMPORARIES_UNDERESTIMATED = 0.25


@dataclass(frozen=True, kw_only=True)
class TimeUncertainty:
    """For each part of a price, the log of the factor by which it may be off, either way."""

    mxu: float
    memory: float
    network: float
    outside: float  # for work that no measurement covers


# Fitted by `benchmarks/ranges.py` to left-out errors, except `outside`, which is assumed.
TIME_UNCERTAINTY = TimeUncertainty(mxu=0.119, memory=0.187, network=0.149, outside=1.1)


# ---- The joint fit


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
    narrow_efficiency: float = 0.917  # of a doubled int8 or fp8 rate, on top of `mxu_efficiency`
    gather_row_seconds: float = 5.27e-08  # to scatter a row; gathers have their own constant
    ici_efficiency: float = 0.949  # of a link's usable rate
    reduce_efficiency: float = 0.563  # on top of that, for collectives that add
    dcn_efficiency: float = 0.358  # of a NIC's rate, for collectives
    dcn_round_seconds: float = 0.000502  # the latency of each round of a DCN collective


TUNINGS = {
    "v4": Tuning(
        mxu_efficiency=0.757,
        vector_ops_per_second=4.29e12,
        overlap=0.898,
        collective_start_seconds=2e-06,
        hbm_efficiency=0.849,
    ),
    "v5e": Tuning(
        mxu_efficiency=0.806,
        vector_ops_per_second=5.19e12,
        overlap=0.786,
        collective_start_seconds=1.05e-06,
        hbm_efficiency=0.957,
    ),
    "v5p": Tuning(
        mxu_efficiency=0.823,
        vector_ops_per_second=1.34e13,
        overlap=0.774,
        collective_start_seconds=2.01e-06,
        hbm_efficiency=0.887,
    ),
    "v6e": Tuning(
        mxu_efficiency=0.863,
        vector_ops_per_second=7.99e12,
        overlap=0.733,
        collective_start_seconds=2.01e-06,
        hbm_efficiency=0.82,
    ),
    "tpu7x": Tuning(
        mxu_efficiency=0.784,
        vector_ops_per_second=6.23e12,
        overlap=0.945,
        collective_start_seconds=9.15e-06,
        hbm_efficiency=0.827,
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

# ---- Compile times


@dataclass(frozen=True)
class CompileRates:
    """The TPU compiler's time for each distinct kernel, on any chip."""

    matmul_seconds: float
    reduction_seconds: float
    pallas_seconds: float  # times the square root of the kernel's instructions


# Fitted to kernels.csv by `benchmarks/compile_times.py`, whose left-out errors give the factor.
COMPILE_RATES = CompileRates(matmul_seconds=0.39, reduction_seconds=0.12, pallas_seconds=0.038)
COMPILE_UNCERTAINTY_FACTOR = 4.3
MOST_MEASURED_KERNELS = 40  # distinct ones, in a program of kernels.csv

# Assumed: no measured program is small enough, or has enough plain kernels, to show these.
COMPILE_BASE_SECONDS = 0.05
COMPILE_OTHER_KERNEL_SECONDS = 0.01
