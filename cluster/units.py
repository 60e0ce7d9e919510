"""Quantities as people write them: `90s`, `800Gbps`, `16 GiB`, `1e-3`."""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from pydantic import BeforeValidator

SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "m": 60.0}
SECONDS |= {"h": 3600.0, "d": 86400.0}
BYTES = {"b": 1.0}
BYTES |= {f"{prefix}b": 1e3**power for power, prefix in enumerate("kmgt", 1)}
BYTES |= {f"{prefix}ib": 1024.0**power for power, prefix in enumerate("kmgt", 1)}
GBPS = {
    f"{prefix}{unit}": scale
    for prefix, scale in (("m", 1e-3), ("g", 1.0), ("t", 1e3))
    for unit in ("", "bps", "bit/s", "b/s")
}
SHARE = {"%": 0.01}

_QUANTITY = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(\S*)")


def quantity(text: str, units: Mapping[str, float], bare: float = 1) -> float:
    """In the unit whose scale is 1. A number with no unit is in units of `bare`."""
    match = _QUANTITY.fullmatch(text.strip().replace("_", ""))
    if match is None or (match[2] and match[2].lower() not in units):
        raise ValueError(f"expected a number, with one of the units {', '.join(units)} or none")
    # Letter case does not matter, except where it would turn bits into bytes.
    if units is GBPS and re.search("B(/s|ps)$", match[2]):
        raise ValueError(f"{match[2]} may mean bytes or bits; write the rate in Gbps")
    if units is BYTES and re.fullmatch("[KMGT]i?b", match[2]):
        raise ValueError(f"{match[2]} may mean bits or bytes; write {match[2][:-1]}B for bytes")
    number = float(match[1]) * (units[match[2].lower()] if match[2] else bare)
    if not math.isfinite(number):
        raise ValueError("expected a finite number")
    return number


def _field(units: Mapping[str, float], unit: float, whole: bool, value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if not isinstance(value, str):
        return value
    number = float(f"{quantity(value, units, unit) / unit:.15g}")
    return round(number) if whole else number


# For fields whose names give their unit. Each also takes text with any unit of its kind.
IN_SECONDS = BeforeValidator(partial(_field, SECONDS, 1, False))
IN_MICROSECONDS = BeforeValidator(partial(_field, SECONDS, 1e-6, False))
IN_BYTES = BeforeValidator(partial(_field, BYTES, 1, True))
IN_GBPS = BeforeValidator(partial(_field, GBPS, 1, False))


def size_text(size_bytes: float) -> str:
    if size_bytes >= BYTES["gib"]:
        return f"{size_bytes / BYTES['gib']:,.2f} GiB"
    return f"{size_bytes / BYTES['mib']:,.2f} MiB"
