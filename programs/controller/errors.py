"""The error that a client's request ends with."""

from byways.programs.graph import Failure


class RequestError(Exception):
    """Reaches the script as a `JaxRuntimeError`. `status` is the name of a gRPC status code."""

    def __init__(self, status: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message

    @classmethod
    def of(cls, failure: Failure) -> "RequestError":
        return cls(failure.status, f"Byways: {failure.message}")
