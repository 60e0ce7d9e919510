"""The one parser of numbers as people write them: `90s`, `800Gbps`, `16 GiB`, `1e-3`, `15T`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

Units = Mapping[str, float]  # from a unit's case-folded name to its size

NO_UNITS: Units = {}
SECONDS: Units = {
    "ns": 1e-9,
    "us": 1e-6,
    "\N{GREEK SMALL LETTER MU}s": 1e-6,  # the micro sign folds to this too
    "ms": 1e-3,
    "s": 1.0,
    "sec": 1.0,
    "min": 60.0,
    "m": 60.0,
    "h": 3600.0,
    "d": 86400.0,
}
BYTES: Units = {
    "b": 1.0,
    **{f"{prefix}b": 1e3**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024.0**power for power, prefix in enumerate("kmgt", 1)},
}
GBPS: Units = {
    f"{prefix}{unit}": scale
    for prefix, scale in (("m", 1e-3), ("g", 1.0), ("t", 1e3))
    for unit in ("", "bps", "bit/s", "b/s")
}
SHARE: Units = {"%": 0.01}
MULTIPLES: Units = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
DOLLARS: Units = {**MULTIPLES, "usd": 1.0}

_QUANTITY = re.compile(r"(?P<number>[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)\s*(?P<unit>\S*)")
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}(?:(?:[,'\s]\d{3})+|(?:\.\d{3}){2,})(?![\d,])")


def quantity(text: str, units: Units = NO_UNITS, bare: float = 1) -> float:
    """Reads a number, in the unit whose size is 1. One with no unit is in units of `bare`."""
    match = _QUANTITY.fullmatch(_plain_digits(text, units))
    if match is None or (match["unit"] and match["unit"].casefold() not in units):
        raise ValueError(_expectation(text, units))
    unit = match["unit"]
    # Letter case does not matter, except where it would turn bits into bytes.
    if units is GBPS and re.search("B(/s|ps)$", unit):
        raise ValueError(f"{unit} may mean bytes or bits; write the rate in Gbps")
    if units is BYTES and re.fullmatch("[KMGT]i?b", unit):
        raise ValueError(f"{unit} may mean bits or bytes; write {unit[:-1]}B for bytes")
    number = float(match["number"]) * (units[unit.casefold()] if unit else bare)
    if not math.isfinite(number):
        raise ValueError("expected a finite number")
    return number


def whole_number(text: str, units: Units = NO_UNITS) -> int:
    """Reads a count such as `8`, `8.0` or `1e3`. With `units`, it rounds: `0.1 KiB` is 102."""
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text.strip()):
        raise ValueError("its point may mark thousands; write it with none")
    try:
        number = quantity(text, units)
    except ValueError:
        if units or "," in text:  # these messages say more
            raise
        raise ValueError("expected an integer") from None
    if not units and not number.is_integer():
        raise ValueError("expected an integer")
    return round(number)


def _plain_digits(text: str, units: Units) -> str:
    """Drops a dollar sign, and the marks between thousands if they can mean nothing else."""
    text = text.strip().replace("_", "").replace("\N{MINUS SIGN}", "-")
    has_dollar_sign = units is DOLLARS and text.startswith("$")
    if has_dollar_sign:
        text = text.removeprefix("$")
    grouped = _GROUPED_DIGITS.match(text)
    if grouped is None:
        return text
    may_be_decimal_comma = grouped[0].count(",") == 1 and "." not in text and not has_dollar_sign
    if may_be_decimal_comma:
        return text
    return re.sub(r"\D", "", grouped[0]) + text[grouped.end() :]


def _expectation(text: str, units: Units) -> str:
    if "," in text:
        return "expected a number with no comma: write a point for decimals, and none for thousands"
    if not units:
        return "expected a number"
    return f"expected a number, with one of the units {', '.join(units)} or none"


@dataclass(frozen=True, eq=False)
class FieldUnit:
    """Marks the unit of a `Section`'s field, which then takes text in any unit of that kind."""

    units: Units
    size: float = 1

    def read(self, text: str) -> float:
        number = quantity(text, self.units, bare=self.size) / self.size
        return float(f"{number:.15g}")  # so that 0.1ms is exactly 100 microseconds


IN_SECONDS = FieldUnit(SECONDS)
IN_MICROSECONDS = FieldUnit(SECONDS, size=1e-6)
IN_BYTES = FieldUnit(BYTES)
IN_GBPS = FieldUnit(GBPS)
IN_DOLLARS = FieldUnit(DOLLARS)


def size_text(size_bytes: float) -> str:
    if size_bytes >= BYTES["gib"]:
        return f"{size_bytes / BYTES['gib']:,.2f} GiB"
    return f"{size_bytes / BYTES['mib']:,.2f} MiB"
