"""Errors that reach the client as a request's status."""

import re
import traceback

import grpc
from google.protobuf.message import DecodeError

from byways.cluster.errors import FleetError, UnsupportedError
from byways.proxy.protocol import Message

# pathwaysutils takes any of these in an error's text for a lost slice, and retries for ever.
_SLICE_LOSS_WORDS = re.compile("DATA_LOSS|DEADLINE_EXCEEDED|NOT_FOUND|INTERNAL")


class RequestError(Exception):
    def __init__(self, status: str, message: str) -> None:
        """`status` is the name of a gRPC status code."""
        super().__init__(message)
        self.status, self.message = status, message

    def fill(self, status: Message) -> None:
        status.code = grpc.StatusCode[self.status].value[0]
        status.message = _SLICE_LOSS_WORDS.sub(
            lambda word: word[0].lower().replace("_", " "), self.message
        )


def as_request_error(error: BaseException) -> RequestError:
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
