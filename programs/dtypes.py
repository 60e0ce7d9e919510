"""Element types, which go by their NumPy names everywhere in Byways."""

import json
import math
import re
from functools import cache

import numpy as np
from numpy.typing import NDArray

TOKEN = "token"  # orders effects and carries no data
STRING = "string"  # only for colocated Python

_SPECIAL = {
    "pred": "bool",
    "i1": "bool",
    "bf16": "bfloat16",
    "tf32": "float32",
    "c64": "complex64",
    "c128": "complex128",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
    "token": TOKEN,
}
_FAMILIES = {"s": "int", "i": "int", "u": "uint", "ui": "uint", "f": "float"}


@cache
def dtype_name(spelling: str) -> str:
    """The NumPy name for XLA's or MLIR's spelling, such as `S32`, `ui8` or `f8E4M3FN`."""
    spelling = spelling.lower()
    match = re.fullmatch(r"(ui|[siuf])(\d+)(e\w+)?", spelling)
    if spelling in _SPECIAL or match is None:
        return _SPECIAL.get(spelling, spelling)
    family, width, variant = match.groups()
    return f"{_FAMILIES[family]}{width}" + (f"_{variant}" if variant else "")


@cache
def numpy_dtype(name: str) -> np.dtype[np.generic]:
    if name == TOKEN:
        return np.dtype(bool)
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes  # which takes most of a second, so only for the types that NumPy lacks

    dtype: np.dtype[np.generic] = np.dtype(getattr(ml_dtypes, name, name))
    return dtype


@cache
def bits(name: str) -> int:
    """An element's size on a TPU, where types narrower than a byte are packed."""
    width = re.search(r"\d+", name)
    return int(width[0]) if width else 0 if name == TOKEN else 8


def size_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    return (math.prod(shape) * bits(dtype) + 7) // 8


def pack_strings(texts: list[str]) -> NDArray[np.uint8]:
    """A shard of strings travels as the bytes of a JSON list."""
    return np.frombuffer(json.dumps(texts).encode(), np.uint8)
