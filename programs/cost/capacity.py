"""Whether a peak fits in a device's HBM."""

from typing import Literal

from byways.cluster.calibration import HBM_UNCERTAINTY
from byways.cluster.units import size_text
from byways.programs.cost.memory import Buffer

Verdict = Literal["fits", "too close to call", "overflows"]


def verdict(peak_bytes: int, temporary_bytes: int, capacity_bytes: int) -> Verdict:
    """Only the temporaries are uncertain, since the compiler decides their lifetimes."""
    margin_bytes = min(HBM_UNCERTAINTY * peak_bytes, temporary_bytes)
    if peak_bytes - margin_bytes > capacity_bytes:
        return "overflows"
    if peak_bytes + margin_bytes <= capacity_bytes:
        return "fits"
    return "too close to call"


def buffer_text(buffer: Buffer) -> str:
    return f"{size_text(buffer.size_bytes):>12}  {buffer.label}  {buffer.source}".rstrip()
