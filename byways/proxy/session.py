"""One client's stream: applies its requests in order, and answers each when it can."""

import queue
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from byways.cluster.errors import UnsupportedError
from byways.programs import graph
from byways.proxy import side_channel
from byways.proxy.array_requests import ArrayRequests
from byways.proxy.context import Client, Pending, Service, then
from byways.proxy.devices import describe_fleet
from byways.proxy.errors import RequestError, as_request_error
from byways.proxy.own_calls import answer_call
from byways.proxy.program_requests import ProgramRequests
from byways.proxy.protocol import Message, message_type

_Handler = Callable[[Message, Message], Pending]

_UNSUPPORTED = {
    "deserialize_loaded_executable": "loading a serialized executable; compile it again",
    "cancel_execution": "cancelling an execution; let it finish",
    "hash_values": "hashing arrays on their devices; read them and hash the NumPy arrays",
}
_RESULT_FIELDS = ("result_handle", "result_handles", "result_array_handle")


class Session:
    def __init__(self, service: Service, session_id: int, number: int, wish_json: bytes) -> None:
        """`session_id` is the client's secret. `number` is its name, as a tenant."""
        self._id, self._service, self._greeted = session_id, service, False
        self._wish_json = wish_json
        self.client = Client(service, number if service.tenants else graph.OWNER)
        self._programs = ProgramRequests(self.client)
        self._owners = (ArrayRequests(self.client), self._programs, self)
        self._responses: queue.SimpleQueue[Message | None] = queue.SimpleQueue()

    def serve(self, requests: Iterable[Message]) -> None:
        """Returns when the client has left, and all that it held is released."""
        try:
            for request in requests:
                self._apply(request)
        finally:
            self.client.arrays.clear()
            self._programs.close()
            if self._service.tenants:
                self._service.tenants.leave(self.client.tenant)
            self._responses.put(None)

    def responses(self) -> Iterator[Message]:
        return iter(self._responses.get, None)

    def init(self, request: Message, response: Message) -> Pending:
        """Under `byways serve`, the answer waits until the client has its slices."""
        if self._greeted:
            raise RequestError("FAILED_PRECONDITION", "Byways: the session is open already.")
        self._greeted, config = True, self._service.config

        def welcome(slices: tuple[int, ...]) -> None:
            response.session_id, self.client.slices = self._id, slices
            describe_fleet(config.hardware, slices, response)

        if self._service.tenants is None:
            welcome(tuple(range(config.fleet.slices)))
            return None
        return then(self._service.tenants.admit(self.client.tenant, self._wish_json), welcome)

    def get_default_layout(self, request: Message, response: Message) -> Pending:
        if (call := side_channel.decode_call(request.dims)) is not None:
            return answer_call(self.client, call, response)
        order = ",".join(map(str, reversed(range(len(request.dims)))))
        response.serialized_pjrt_layout = f"{{{order}}}".encode()
        return None

    def _apply(self, envelope: Message) -> None:
        kind = (envelope.WhichOneof("request") or "unknown").removesuffix("_request")
        request = getattr(envelope, f"{kind}_request", None)
        reply = message_type("ifrt.proxy.IfrtResponse")()
        reply.response_metadata.op_id = envelope.request_metadata.op_id
        try:
            handler = self._handler(kind)
            response = getattr(reply, f"{kind}_response")
            response.SetInParent()
            pending: Future[Any] | None = handler(request, response)
        except Exception as error:
            self.client.arrays.poison(_result_handles(kind, request), as_request_error(error))
            self._answer(reply, error)
        else:
            if pending is None:
                self._answer(reply, None)
            else:
                pending.add_done_callback(lambda done: self._answer(reply, done.exception()))

    def _handler(self, kind: str) -> _Handler:
        if self._service.dispatcher.failure.done() and "destruct" not in kind:
            raise self._service.dispatcher.failure.result().with_traceback(None)
        if not self.client.slices and kind != "init":
            raise RequestError("FAILED_PRECONDITION", "Byways: the session has no slices yet.")
        for owner in self._owners:
            if hasattr(owner, kind):
                handler: _Handler = getattr(owner, kind)
                return handler
        what = _UNSUPPORTED.get(kind, f"the request {kind}; use jax.jit and jax.device_put")
        raise UnsupportedError(f"there is no support for {what}")

    def _answer(self, reply: Message, error: BaseException | None) -> None:
        if error is not None:
            reply.ClearField("response")  # the client ignores the status if there is a response
            as_request_error(error).fill(reply.response_metadata.status)
        self._responses.put(reply)


def _result_handles(kind: str, request: Message) -> list[int]:
    names = ("array_handle", "array_handles") if kind.startswith("make_") else _RESULT_FIELDS
    fields = [getattr(request, name) for name in names if hasattr(request, name)]
    return [handle for f in fields for handle in ([f] if isinstance(f, int) else f)]
