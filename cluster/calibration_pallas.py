"""The constants of the price of a Pallas kernel."""

from dataclasses import dataclass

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
