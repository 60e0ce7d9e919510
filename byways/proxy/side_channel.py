"""Byways' own calls, carried in requests for default layouts so as to stay in order with JAX's.

A call's "shape" is a marker, a serial number (the client caches layouts) and then JSON, seven
bytes to a dimension. The reply is the size of the layout's tile. Scripts import this module, so
it loads nothing heavy.
"""

import json
from collections.abc import Sequence
from typing import Any

WISH_KEY = "byways"  # in a client's initialization data: JSON for what it asks of a service
STATUS_METHOD = "/byways.Fleet/Status"  # a gRPC method beside the protocol's, which returns JSON

_MARKER = int.from_bytes(b"byways")
_BYTES_PER_DIMENSION = 7


def encode_call(serial: int, call: dict[str, Any]) -> tuple[int, ...]:
    text = json.dumps(call).encode()
    starts = range(0, len(text), _BYTES_PER_DIMENSION)
    words = (int.from_bytes(text[i : i + _BYTES_PER_DIMENSION], "little") for i in starts)
    return (_MARKER, serial, *words)


def decode_call(dims: Sequence[int]) -> dict[str, Any] | None:
    """None for a real shape."""
    if len(dims) < 3 or dims[0] != _MARKER:
        return None
    text = b"".join(word.to_bytes(_BYTES_PER_DIMENSION, "little") for word in dims[2:])
    call: dict[str, Any] = json.loads(text.rstrip(b"\0"))
    return call


def encode_reply(value: int) -> bytes:
    return f"{{0:T({value + 1})}}".encode()  # a tile cannot be empty


def decode_reply(layout: object) -> int:
    return int(str(layout).partition("T(")[2].partition(")")[0]) - 1
