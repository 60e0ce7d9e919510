"""gRPC calls over `http2`: their messages, metadata and statuses."""

import asyncio
import base64
import struct
import urllib.parse
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from byways.programs.controller.errors import RequestError
from byways.programs.protocol import http2
from byways.programs.protocol.errors import STATUS_NAMES, as_request_error

Handler = Callable[["Call"], Coroutine[Any, Any, None]]

_MESSAGE_HEADER = struct.Struct(">?I")  # whether it is compressed, and its length
_RESPONSE_HEADERS = http2.encode_headers({":status": "200", "content-type": "application/grpc"})
_SUCCESS = http2.encode_headers({"grpc-status": "0"})
_MAX_STATUS_BYTES = 2000  # clients refuse long metadata
_MESSAGES_PER_TURN = 16  # after which a busy call lets the others have the event loop
_BACKLOG = 1024


class Call:
    """One call of a method. Iterating over it gives the client's messages.

    Its handler ends it by returning, or by raising a `RequestError`. If the client cancels it or
    leaves, the handler is cancelled.
    """

    def __init__(
        self, stream: http2.Stream, headers: http2.Headers, handler: Handler, max_bytes: int | None
    ) -> None:
        self._stream = stream
        self._headers = headers
        self._max_bytes = max_bytes
        self._partial = bytearray()
        self._messages: deque[bytes] = deque()
        self._taken = 0
        self._ending: Exception | None = None  # raised after the last message
        self._arrived: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[None] | None = self._loop.create_task(self._serve(handler))

    def metadata(self, key: str) -> bytes:
        value = self._headers.get(key.encode(), b"")
        if not key.endswith("-bin"):
            return value
        return value[1:] if value.startswith(b"\0") else base64.b64decode(value + b"==")

    async def request(self) -> bytes:
        """The message of a method that takes one."""
        messages = [message async for message in self]
        if len(messages) != 1:
            raise RequestError("INVALID_ARGUMENT", "Byways: this method takes one message.")
        return messages[0]

    def send(self, message: bytes) -> None:
        self._stream.send_data(_MESSAGE_HEADER.pack(0, len(message)) + message)

    async def drain(self) -> None:
        """Waits until the client has had room for all that was sent."""
        await self._stream.drain()

    def __aiter__(self) -> "Call":
        return self

    async def __anext__(self) -> bytes:
        self._taken += 1
        if self._messages and self._taken % _MESSAGES_PER_TURN == 0:
            await asyncio.sleep(0)
        while not self._messages:
            if self._ending is not None:
                raise self._ending
            self._stream.note_read()
            self._arrived = self._loop.create_future()
            await self._arrived
        return self._messages.popleft()

    def take_data(self, data: bytes, *, is_last: bool) -> None:
        if self._ending is None:
            self._partial += data
            self._split_messages()
        if is_last:
            self._ending = self._ending or StopAsyncIteration()
        if self._arrived is not None and not self._arrived.done():
            self._arrived.set_result(None)

    def take_reset(self) -> None:
        if self._task is not None:
            self._loop.call_soon(self._task.cancel)  # once it has started, so that it cleans up

    def _split_messages(self) -> None:
        data = self._partial
        while len(data) >= _MESSAGE_HEADER.size:
            is_compressed, length = _MESSAGE_HEADER.unpack_from(data)
            self._ending = self._refuse(length, is_compressed=is_compressed)
            end = _MESSAGE_HEADER.size + length
            if self._ending is not None or end > len(data):
                return
            self._messages.append(bytes(memoryview(data)[_MESSAGE_HEADER.size : end]))
            del data[:end]

    def _refuse(self, length: int, *, is_compressed: bool) -> RequestError | None:
        if is_compressed:
            return RequestError("UNIMPLEMENTED", "Byways: send messages without compression.")
        if self._max_bytes is not None and length > self._max_bytes:
            return RequestError(
                "RESOURCE_EXHAUSTED",
                f"Byways: a message of {length:,} bytes is larger than the {self._max_bytes:,} "
                "that a tenant may send; pass large constants to a program as arguments",
            )
        return None

    async def _serve(self, handler: Handler) -> None:
        self._stream.send_headers(_RESPONSE_HEADERS)
        try:
            await handler(self)
        except Exception as error:
            self._stream.end(_trailers_of(as_request_error(error)))
        else:
            self._stream.end(_SUCCESS)
        finally:
            self._task = self._ending = None  # each refers to this call, and so to its bytes


class Server:
    """Serves `handlers`, by the path of each one's method, on the running event loop."""

    def __init__(self, handlers: Mapping[str, Handler], max_message_bytes: int | None) -> None:
        self._handlers = {path.encode(): handler for path, handler in handlers.items()}
        self._max_message_bytes = max_message_bytes
        self._connections: weakref.WeakSet[http2.Connection] = weakref.WeakSet()
        self._listener: asyncio.Server | None = None

    async def start(self, host: str, port: int) -> int:
        """Returns the port. Port 0 is any that is free."""
        loop = asyncio.get_running_loop()
        self._listener = await loop.create_server(self._connect, host, port, backlog=_BACKLOG)
        chosen: int = self._listener.sockets[0].getsockname()[1]
        return chosen

    def stop(self) -> None:
        """Disconnects every client, which cancels its calls."""
        if self._listener is not None:
            self._listener.close()
        for connection in list(self._connections):
            connection.close()

    def _connect(self) -> http2.Connection:
        connection = http2.Connection(self._accept)
        self._connections.add(connection)
        return connection

    def _accept(self, stream: http2.Stream, headers: http2.Headers) -> Call:
        handler = self._handlers.get(headers.get(b":path", b""), _refuse_method)
        return Call(stream, headers, handler, self._max_message_bytes)


async def _refuse_method(call: Call) -> None:
    raise RequestError("UNIMPLEMENTED", "Byways: there is no such method.")


def _trailers_of(error: RequestError) -> bytes:
    text = error.message.encode(errors="backslashreplace")[:_MAX_STATUS_BYTES]
    return http2.encode_headers(
        {
            "grpc-status": str(STATUS_NAMES.index(error.status)),
            "grpc-message": urllib.parse.quote(text, safe=" "),
        }
    )
