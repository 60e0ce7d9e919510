"""Whether a peak fits in a device's HBM."""

from typing import Literal

from byways.cluster.calibration import TEMPORARIES_OVERESTIMATED, TEMPORARIES_UNDERESTIMATED
from byways.cluster.units import size_text
from byways.programs.cost.memory import Buffer

Verdict = Literal["fits", "too close to call", "overflows"]


def peak_range(peak_bytes: int, temporary_bytes: int) -> tuple[int, int]:
    """Only the temporaries are uncertain, since the compiler decides their lifetimes."""
    return (
        peak_bytes - round(TEMPORARIES_OVERESTIMATED * temporary_bytes),
        peak_bytes + round(TEMPORARIES_UNDERESTIMATED * temporary_bytes),
    )


def verdict(peak_bytes: int, temporary_bytes: int, capacity_bytes: int) -> Verdict:
    """It fits if the top of its range does, and overflows only if the bottom does."""
    low_bytes, high_bytes = peak_range(peak_bytes, temporary_bytes)
    if low_bytes > capacity_bytes:
        return "overflows"
    return "fits" if high_bytes <= capacity_bytes else "too close to call"


def buffer_text(buffer: Buffer) -> str:
    return f"{size_text(buffer.size_bytes):>12}  {buffer.label}  {buffer.source}".rstrip()
