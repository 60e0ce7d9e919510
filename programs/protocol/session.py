"""One client's stream of requests."""

import asyncio
from collections.abc import Awaitable, Callable

from byways.cluster.errors import UnsupportedError
from byways.programs.controller.client import Client
from byways.programs.controller.errors import RequestError
from byways.programs.protocol import side_channel
from byways.programs.protocol.array_requests import ArrayRequests
from byways.programs.protocol.devices import describe_fleet
from byways.programs.protocol.errors import as_request_error, write_status
from byways.programs.protocol.handles import Handles, Pending
from byways.programs.protocol.messages import Message, message_type
from byways.programs.protocol.own_calls import answer_call
from byways.programs.protocol.program_requests import ProgramRequests
from byways.programs.protocol.rpc import Call

_Handler = Callable[[Message, Message], Awaitable[Pending]]

_UNSUPPORTED = {
    "deserialize_loaded_executable": "loading a serialized executable; compile it again",
    "cancel_execution": "cancelling an execution; let it finish",
    "hash_values": "hashing arrays on their devices; read them and hash the NumPy arrays",
}
_RESULT_FIELDS = ("result_handle", "result_handles", "result_array_handle")


class Session:
    """Applies a client's requests in the order that they came, and answers each when it can."""

    def __init__(self, call: Call, client: Client, secret: int, tenant_request_json: bytes) -> None:
        """The client quotes `secret` when it sends or fetches bytes."""
        self._call = call
        self._client = client
        self._secret = secret
        self._tenant_request_json = tenant_request_json
        self._is_greeted = False
        self.handles = Handles(client)
        self._programs = ProgramRequests(self.handles)
        self._servers = (ArrayRequests(self.handles), self._programs, self)
        self._unanswered: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        """Returns when the client has left. However that happens, all that it held is released."""
        envelope_type = message_type("ifrt.proxy.IfrtRequest")
        try:
            async for message in self._call:
                await self._apply(envelope_type.FromString(message))
        finally:
            for task in self._unanswered:
                task.cancel()
            self._programs.close()
            self._client.leave()

    async def init(self, request: Message, response: Message) -> Pending:
        """Under `byways serve`, the answer waits until the client has its slices."""
        if self._is_greeted:
            raise RequestError("FAILED_PRECONDITION", "Byways: the session is open already.")
        self._is_greeted = True

        async def welcome() -> None:
            await self._client.join(self._tenant_request_json)
            response.session_id = self._secret
            describe_fleet(self._client.fleet.config.hardware, self._client.seat.slices, response)

        return welcome()

    async def get_default_layout(self, request: Message, response: Message) -> Pending:
        if (call := side_channel.decode_call(request.dims)) is not None:
            return answer_call(self.handles, call)
        order = ",".join(map(str, reversed(range(len(request.dims)))))
        response.serialized_pjrt_layout = f"{{{order}}}".encode()
        return None

    async def _apply(self, envelope: Message) -> None:
        kind = (envelope.WhichOneof("request") or "unknown").removesuffix("_request")
        request = getattr(envelope, f"{kind}_request", None)
        reply = message_type("ifrt.proxy.IfrtResponse")()
        reply.response_metadata.op_id = envelope.request_metadata.op_id
        try:
            handler = self._handler(kind)
            response = getattr(reply, f"{kind}_response")
            response.SetInParent()
            pending = await handler(request, response)
        except Exception as error:
            self.handles.poison(_result_handles(kind, request), as_request_error(error))
            self._refuse(reply, error)
            return
        if pending is None:
            self._call.send(reply.SerializeToString())
        else:
            task = asyncio.create_task(self._answer_later(reply, pending))
            self._unanswered.add(task)
            task.add_done_callback(self._unanswered.discard)

    def _handler(self, kind: str) -> _Handler:
        if "destruct" not in kind:
            self._client.fleet.check_working()
        if not self._client.seat.slices and kind != "init":
            raise RequestError("FAILED_PRECONDITION", "Byways: the session has no slices yet.")
        for server in self._servers:
            handler: _Handler | None = getattr(server, kind, None)
            if handler is not None:
                return handler
        what = _UNSUPPORTED.get(kind, f"the request {kind}; use jax.jit and jax.device_put")
        raise UnsupportedError(f"there is no support for {what}")

    async def _answer_later(self, reply: Message, pending: Awaitable[object]) -> None:
        try:
            await pending
        except Exception as error:
            self._refuse(reply, error)
        else:
            self._call.send(reply.SerializeToString())

    def _refuse(self, reply: Message, error: Exception) -> None:
        reply.ClearField("response")  # the client ignores the status if there is a response
        write_status(reply.response_metadata.status, error)
        self._call.send(reply.SerializeToString())


def _result_handles(kind: str, request: Message) -> list[int]:
    names = ("array_handle", "array_handles") if kind.startswith("make_") else _RESULT_FIELDS
    fields = [getattr(request, name) for name in names if hasattr(request, name)]
    return [handle for f in fields for handle in ([f] if isinstance(f, int) else f) if handle]
