"""Turns any error into a request's status."""

import re
import traceback

from google.protobuf.message import DecodeError

from byways.cluster.errors import FleetError, UnsupportedError
from byways.programs.controller.errors import RequestError
from byways.programs.protocol.messages import Message

# gRPC's statuses, in the order of their numbers.
STATUS_NAMES = (
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
)

# pathwaysutils takes any of these in an error's text for a lost slice, and retries for ever.
_SLICE_LOSS_WORDS = re.compile("DATA_LOSS|DEADLINE_EXCEEDED|NOT_FOUND|INTERNAL")


def write_status(status: Message, error: BaseException) -> None:
    error = as_request_error(error)
    text = _SLICE_LOSS_WORDS.sub(lambda word: word[0].lower().replace("_", " "), error.message)
    status.code = STATUS_NAMES.index(error.status)
    status.message = text.encode(errors="backslashreplace").decode()


def as_request_error(error: BaseException) -> RequestError:
    """The result has no traceback, so keeping it keeps nothing else alive."""
    match error:
        case RequestError():
            return RequestError(error.status, error.message)
        case UnsupportedError():
            return RequestError("UNIMPLEMENTED", f"Byways: {error}")
        case FleetError():
            return RequestError("UNAVAILABLE", f"Byways: {error}")
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, ValueError | LookupError | DecodeError):
        hint = "If stock JAX sent it, please report this bug"
        return RequestError(
            "INVALID_ARGUMENT", f"Byways cannot read this request. {hint}:\n{trace}"
        )
    return RequestError("UNKNOWN", f"Byways hit a bug; please report it:\n{trace}")
