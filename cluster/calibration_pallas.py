"""The constants of the price of a Pallas kernel."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class CoreTuning:
    """How quickly one TensorCore runs a kernel's body. Times are for one vector register."""

    arithmetic_seconds: float = 0.15e-9
    transcendental_seconds: float = 0.5e-9
    load_seconds: float = 0.2e-9
    store_seconds: float = 0.4e-9
    shuffle_seconds: float = 2e-9
    serial_share: float = 0.5  # of the shorter of matmuls and vector work, which is not hidden
    weight_rows: float = 128  # a tile of weights takes as long to load as this many rows to pass
    step_seconds: float = 0.35e-6
    copy_seconds: float = 0.02e-6


CORE_TUNINGS: dict[str, CoreTuning] = {}
