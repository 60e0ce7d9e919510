"""One client's stream: applies its requests in order, and answers each when it can."""

import queue
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from byways.cluster.errors import ConfigError, UnsupportedError
from byways.cluster.fault_checks import checked_fault
from byways.programs import graph
from byways.proxy import side_channel
from byways.proxy.array_requests import ArrayRequests
from byways.proxy.context import Client, Pending, Service, then
from byways.proxy.devices import describe_fleet
from byways.proxy.dispatcher import Outcome
from byways.proxy.errors import RequestError, as_request_error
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
    def __init__(self, service: Service, session_id: int) -> None:
        self._id, self._service = session_id, service
        self.client = Client(service)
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
            self._responses.put(None)

    def responses(self) -> Iterator[Message]:
        return iter(self._responses.get, None)

    def init(self, request: Message, response: Message) -> None:
        response.session_id = self._id
        describe_fleet(self._service.config.hardware, response)

    def get_default_layout(self, request: Message, response: Message) -> Pending:
        call, dispatcher = side_channel.decode_call(request.dims), self._service.dispatcher
        if call is None:
            order = ",".join(map(str, reversed(range(len(request.dims)))))
            response.serialized_pjrt_layout = f"{{{order}}}".encode()
            return None
        if call["kind"] != "sleep":
            dispatcher.add(
                self._fault(call["text"]) if call["kind"] == "inject" else graph.Mark(**call)
            )
            response.serialized_pjrt_layout = side_channel.encode_reply(0)
            return None

        def reply(outcome: Outcome) -> None:
            response.serialized_pjrt_layout = side_channel.encode_reply(outcome.clock_ns)

        return then(dispatcher.ask(graph.Sleep(dispatcher.new_id(), call["duration_ns"])), reply)

    def _fault(self, text: str) -> graph.Inject:
        try:
            fault = checked_fault(text, self._service.config)
        except ConfigError as error:
            raise RequestError("INVALID_ARGUMENT", str(error)) from None
        self._service.recorder.expect_fault(text)
        return graph.Inject(fault)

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
