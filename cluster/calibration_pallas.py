"""The constants of the price of a Pallas kernel."""

from dataclasses import dataclass

# Fitted once, for all chips, to the Pallas rows of the kernels and layers that were measured.
# What one vector register costs, in units of `CoreTuning.register_seconds`.
ARITHMETIC_COST = 0.02
TRANSCENDENTAL_COST = 1.0
LOAD_COST = 0.048
STORE_COST = 0.15
SHUFFLE_COST = 0.2
VECTOR_SERIAL_SHARE = 0.21  # of the shorter of matmuls and vector work, which the other cannot hide
COPY_SERIAL_SHARE = 0.19  # likewise, of the shorter of a step's body and its copies
STEP_SECONDS = 0.2e-6  # for each step of a grid, even one that is skipped
COPY_START_SECONDS = 0.01e-6
WEIGHT_LOAD_SHARE = 0.43  # a tile of weights loads in the time of this share of a square matmul


@dataclass(frozen=True, kw_only=True)
class CoreTuning:
    """How quickly one TensorCore runs a kernel's body."""

    # The defaults are assumed, for chips with no measured kernels.
    mxu_efficiency: float = 0.95  # of the peak, with both operands in VMEM
    register_seconds: float = 1e-9


# Fitted for each chip, to the same rows.
CORE_TUNINGS = {
    "v5p": CoreTuning(mxu_efficiency=1.0, register_seconds=0.59e-9),
    "v6e": CoreTuning(mxu_efficiency=0.78, register_seconds=0.61e-9),
    "tpu7x": CoreTuning(mxu_efficiency=0.77, register_seconds=0.54e-9),
}
