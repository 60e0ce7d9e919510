"""The language of faults, as in `slice-down slice=1 at=5s for=90s`."""

import difflib
import math
import re
from dataclasses import dataclass
from typing import Any

from byways.cluster.errors import ConfigError
from byways.cluster.units import SECONDS, SHARE, quantity, whole_number

_LINK = ("leaf", "spine", "plane?")
_SWITCH = ("leaf?", "spine?", "plane?")

# Each kind's own keys; those with a question mark are optional.
FABRIC_KINDS = {
    "link-down": _LINK,
    "link-flap": (*_LINK, "period"),
    "link-lossy": ("leaf?", "spine?", "plane?", "loss"),
    "link-slow": ("leaf?", "spine?", "plane?", "factor"),
    "switch-reboot": _SWITCH,
    "switch-drop": _SWITCH,
    "nic-down": ("host", "slice?", "plane?"),
    "dcn-slow": ("slice?", "factor"),
    "dcn-partition": ("slice",),
}
SLICE_KINDS = {
    "ici-link-down": ("slice", "chip", "axis"),
    "cube-down": ("slice",),
    "slice-down": ("slice",),
    "host-down": ("slice", "host?"),
    "host-stall": ("slice", "host?"),
    "preempt": ("slice", "notice?"),
    "straggler": ("slice", "host?", "factor"),
    "hot-chip": ("slice", "chip", "factor"),
    "corrupt": ("slice", "chip", "bit?"),
}
_KINDS = SLICE_KINDS | FABRIC_KINDS
_TRIGGERS = ("at", "step", "during", "nth", "mtbf")
_DURATIONS = ("at", "for", "mtbf", "period", "notice")
_MAX_FLAPS = 10_000
_WORD = re.compile(r"""\w+="[^"]*"|\w+='[^']*'|\S+""")  # a value in quotes may have spaces

ANY_SLICE = -1  # `slice=any`: drawn from the seed each time that the fault strikes


@dataclass(frozen=True)
class Fault:
    """One simulated failure: what breaks, where, when and for how long.

    A place that is None means all such places, or the first host. With `step` or `during`,
    `at_seconds` counts from the start of that span, unless the fault waits for its end.
    """

    text: str
    kind: str
    at_seconds: float = 0
    for_seconds: float = math.inf
    step: int | None = None
    during: str | None = None
    nth: int = 1
    at_span_end: bool = False
    mtbf_seconds: float | None = None
    slice: int | None = None
    host: int | None = None
    chip: int | None = None
    axis: int | None = None
    plane: int | None = None
    leaf: int | None = None
    spine: int | None = None
    leaves: range | None = None  # the slice's own, once a `dcn-` fault is placed on a fabric
    bit: int | None = None  # of an element, from the least significant
    period_seconds: float = math.inf
    notice_seconds: float = 30  # assumed
    loss: float = 1
    factor: float = 1  # how many times slower

    @property
    def end_seconds(self) -> float:
        return self.at_seconds + self.for_seconds

    @property
    def is_timed(self) -> bool:
        return self.step is None and self.during is None and self.mtbf_seconds is None

    def check_below(self, key: str, count: int) -> None:
        if (index := getattr(self, key)) is not None and index >= count:
            raise ConfigError(
                f"fault '{self.text}': there is no {key} {index}; valid are 0 to {count - 1}"
            )


def parse_fault(text: str) -> Fault:
    try:
        return _parse(text)
    except ValueError as error:
        raise ConfigError(f"fault '{text}': {error}") from None


def _parse(text: str) -> Fault:
    kind, *pairs = _WORD.findall(text) or [""]
    kind = kind.lower().replace("_", "-")
    if kind not in _KINDS:
        near = difflib.get_close_matches(kind, _KINDS, n=3) or _KINDS
        raise ValueError(f"there is no kind {kind!r}; valid are {', '.join(near)}")
    given = _read_pairs(kind, pairs)
    _check_keys(kind, given)
    if kind == "switch-reboot":
        given.setdefault("for", 120)  # published: MRC paper, arXiv 2605.04333
    if given.get("at") == "end":
        given |= {"at": 0, "at_span_end": True}
    fields = {f"{key}_seconds" if key in _DURATIONS else key: given[key] for key in given}
    return Fault(text=text, kind=kind, **fields)


def _read_pairs(kind: str, pairs: list[str]) -> dict[str, Any]:
    keys = [*(key.rstrip("?") for key in _KINDS[kind]), *_TRIGGERS, "for"]
    given: dict[str, Any] = {}
    for pair in pairs:
        key, _, value = pair.partition("=")
        key = key.lower()
        if "=" not in pair and list(given)[-1:] == ["during"]:
            raise ValueError(
                f"expected KEY=VALUE at {pair!r}; if it is part of the span's name, "
                f"write during={given['during']}-{pair}"
            )
        if key not in keys or not value or key in given:
            raise ValueError(
                f"expected KEY=VALUE at {key!r}, once each; valid keys are {', '.join(keys)}"
            )
        try:
            given[key] = _value(key, value)
        except ValueError as error:
            raise ValueError(f"{key} is {value!r}: {error}") from None
    return given


def _check_keys(kind: str, given: dict[str, Any]) -> None:
    if missing := [key for key in _KINDS[kind] if not key.endswith("?") and key not in given]:
        raise ValueError(f"{kind} needs {' and '.join(f'{key}=' for key in missing)}")
    if kind.startswith("switch") and ("leaf" in given) == ("spine" in given):
        raise ValueError(f"{kind} needs either leaf= or spine=")
    has_span = bool(given.keys() & {"step", "during"})
    has_end = "for" in given or kind == "corrupt"
    if "mtbf" in given and (has_span or not has_end):
        raise ValueError("mtbf= needs for=, and goes with neither step= nor during=")
    if "nth" in given and not has_span:
        raise ValueError("nth= needs during= or step=, as in during=checkpoint nth=2")
    if given.get("at") == "end" and not has_span:
        raise ValueError("at=end needs during= or step=, to say which span's end")
    if kind == "link-flap" and given.get("for", math.inf) > _MAX_FLAPS * given["period"]:
        raise ValueError(f"link-flap needs for=, of at most {_MAX_FLAPS:,} periods")


def _value(key: str, text: str) -> Any:
    if key == "during":
        if not (name := text.strip("\"'")):
            raise ValueError("valid is a span's name, such as checkpoint")
        return name
    if key == "at" and text.lower() == "end":
        return "end"
    if key in _DURATIONS:
        seconds = quantity(text, SECONDS)
        least_seconds = 0 if key in ("at", "notice") else 1e-9
        if not least_seconds <= seconds <= 1e9:
            raise ValueError("valid are times above 0 and up to 1e9 s, such as 90s or 5ms")
        return seconds
    if key == "loss":
        if not 0 < (loss := quantity(text, SHARE)) <= 1:
            raise ValueError("valid are shares above 0 and up to 1, such as 0.01 or 1%")
        return loss
    if key == "factor":
        if not 1 <= (factor := quantity(text, {"x": 1})) <= 1e6:
            raise ValueError("valid is how many times slower, from 1")
        return factor
    if key == "axis":
        if text.lower() not in ("x", "y", "z"):
            raise ValueError("valid are x, y and z")
        return "xyz".index(text.lower())
    if key == "slice" and text.lower() == "any":
        return ANY_SLICE
    number = whole_number(text)
    if key == "nth" and number < 1:
        raise ValueError("valid are whole numbers from 1, which is the first")
    if key == "bit" and not 0 <= number < 64:
        raise ValueError("valid are 0, which is the least significant, to 63")
    if number < 0:
        raise ValueError("valid are whole numbers from 0")
    return number
