"""Byways' own calls, carried in requests for default layouts so as to stay in order with JAX's.

A call's "shape" is a marker and then JSON, seven bytes to a dimension. The reply is JSON too, in an
error's message, since the client would keep a successful answer in a cache for ever. Scripts import
this module, so it loads nothing heavy.
"""

import json
from collections.abc import Sequence
from typing import Any

TENANT_KEY = "byways"  # in a client's initialization data: JSON for what it asks of a service
STATUS_METHOD = "/byways.Fleet/Status"  # a gRPC method beside the protocol's, which returns JSON
NAMING_PLUGIN = "bywaysNameArrays"  # the plugin program that `wait_any` runs on its arrays
REPLY_STATUS = "ALREADY_EXISTS"  # which no real error has

_MARKER = int.from_bytes(b"byways")
_BYTES_PER_DIMENSION = 7


def encode_call(call: dict[str, Any]) -> tuple[int, ...]:
    text = json.dumps(call).encode()
    starts = range(0, len(text), _BYTES_PER_DIMENSION)
    words = (int.from_bytes(text[i : i + _BYTES_PER_DIMENSION], "little") for i in starts)
    return (_MARKER, *words)


def decode_call(dims: Sequence[int]) -> dict[str, Any] | None:
    """None for a real shape."""
    if len(dims) < 2 or dims[0] != _MARKER:
        return None
    text = b"".join(word.to_bytes(_BYTES_PER_DIMENSION, "little") for word in dims[1:])
    call: dict[str, Any] = json.loads(text.rstrip(b"\0"))
    return call


def decode_reply(error: RuntimeError) -> Any:
    """Raises `error` again if it is a real one."""
    status, _, text = str(error).partition(": ")
    if status != REPLY_STATUS:
        raise error
    return json.JSONDecoder().raw_decode(text)[0]
