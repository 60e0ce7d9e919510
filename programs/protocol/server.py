"""The gRPC service. It has no authentication, so it listens on loopback unless told not to."""

import asyncio
import contextlib
import itertools
import json
import pickle
import secrets
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from byways.cluster.errors import ConfigError
from byways.programs import callback_messages
from byways.programs.callback_messages import CHANNEL_HEADER, Reply
from byways.programs.controller.client import Client
from byways.programs.controller.errors import RequestError
from byways.programs.controller.state import FleetState
from byways.programs.protocol import side_channel
from byways.programs.protocol.messages import SERVICE, Message, message_type
from byways.programs.protocol.session import Session
from byways.programs.runtime import ram
from byways.programs.runtime.instructions import SMALL_BYTES

_Context = grpc.aio.ServicerContext[Any, Any]

_STORE = f"/{SERVICE}/HostBufferStore"
_LOOKUP = f"/{SERVICE}/HostBufferLookup"
_STORE_METADATA = "GrpcHostBufferStoreMetadata"
_STORE_HEADER = "ifrt-proxy-grpc-host-buffer-store-metadata-bin"
_SESSION_HEADER = "ifrt-proxy-grpc-ifrt-session-metadata-bin"
_CHUNK_BYTES = 2**20
_STOP_WALL_SECONDS = 5
_MAX_SESSIONS = 128
_MAX_TENANT_MESSAGE_BYTES = 256 * 2**20  # a program travels as one message
_VERSIONS = {"protocol_version": range(16, 29), "ifrt_serdes_version_number": range(8)}
_NO_LIMIT = 2**31 - 1

# Each shard is a call of its own, and a client starts as many at once as it has shards. By
# default gRPC cancels calls once about a thousand wait, and JAX then disconnects.
_OPTIONS = {
    "grpc.server.max_pending_requests": _NO_LIMIT,
    "grpc.server.max_pending_requests_hard_limit": _NO_LIMIT,
    "grpc.server_max_unrequested_time_in_server": 86_400,
    "grpc.max_send_message_length": -1,
    "grpc.so_reuseport": 0,
}


class ProtocolServer(grpc.GenericRpcHandler):
    """Accepts JAX's proxy clients, and gives each a session with the fleet."""

    def __init__(self, fleet: FleetState) -> None:
        self._fleet = fleet
        self._client_numbers = itertools.count(1)
        self._sessions: dict[int, Session] = {}  # by secret
        self._is_empty = asyncio.Event()
        self._is_empty.set()
        most_bytes = _MAX_TENANT_MESSAGE_BYTES if fleet.settings.is_shared else -1
        options = _OPTIONS | {"grpc.max_receive_message_length": most_bytes}
        self._server = grpc.aio.server(handlers=[self], options=list(options.items()))
        unary: Any = grpc.unary_unary_rpc_method_handler
        self._handlers = {
            f"/{SERVICE}/GetVersion": _handler(unary, self._version, "GrpcGetVersion"),
            f"/{SERVICE}/IfrtSession": _handler(
                grpc.stream_stream_rpc_method_handler, self._session, "Ifrt"
            ),
            _STORE: _handler(
                grpc.stream_unary_rpc_method_handler, self._store, "GrpcHostBufferStore"
            ),
            _LOOKUP: _handler(
                grpc.unary_stream_rpc_method_handler, self._lookup, "GrpcHostBufferLookup"
            ),
            f"/{SERVICE}/HostBufferDelete": _handler(unary, self._delete, "GrpcHostBufferDelete"),
            side_channel.STATUS_METHOD: unary(self._status),
            callback_messages.METHOD: grpc.stream_stream_rpc_method_handler(
                self._callbacks, pickle.loads, pickle.dumps
            ),
        }
        self._small_store = _handler(unary, self._store_one_chunk, "GrpcHostBufferStore")
        self._small_lookup = _handler(unary, self._lookup_one_chunk, "GrpcHostBufferLookup")

    async def start(self, host: str, port: int) -> str:
        """Returns HOST:PORT. Port 0 is any that is free."""
        try:
            port = self._server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            raise ConfigError(f"cannot listen on {host}:{port}; pass another --port") from None
        await self._server.start()
        return f"{host}:{port}"

    async def wait_for_clients(self, timeout_wall_seconds: float | None) -> None:
        """Waits until every client has left, and what it held is released."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_empty.wait(), timeout_wall_seconds)

    async def stop(self) -> None:
        """After it has refused an oversized message, gRPC may never finish stopping."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._server.stop(grace=None), _STOP_WALL_SECONDS)
        await self.wait_for_clients(_STOP_WALL_SECONDS)

    def service(self, call: grpc.HandlerCallDetails) -> Any:
        """Chooses a call's handler. gRPC spends half as long on one that expects one message."""
        if call.method == _STORE:
            metadata = _header(call.invocation_metadata, _STORE_HEADER, _STORE_METADATA)
            if 0 < metadata.buffer_size <= SMALL_BYTES:
                return self._small_store
        elif call.method == _LOOKUP:
            buffers = (session.handles.buffers for session in self._sessions.values())
            if not any(each.has_large_downloads for each in buffers):
                return self._small_lookup
        return self._handlers.get(call.method)

    async def _status(self, request: bytes, context: _Context) -> bytes:
        return json.dumps(self._fleet.describe()).encode()

    async def _version(self, request: Message, context: _Context) -> Message:
        """The newest that both have, since a client cannot serialize programs at its oldest."""
        response = _type("GrpcGetVersionResponse")()
        for field, known in _VERSIONS.items():
            oldest = getattr(request.min_version, field)
            newest = getattr(request.max_version, field)
            if newest < known[0] or oldest > known[-1]:
                await context.abort(
                    grpc.StatusCode.INVALID_ARGUMENT,
                    f"Byways speaks {field} {known[0]} to {known[-1]}, and this client {oldest} to "
                    f"{newest}; install the jax that Byways has, or upgrade Byways",
                )
            setattr(response.version, field, min(newest, known[-1]))
        return response

    async def _callbacks(self, replies: AsyncIterable[Reply], context: _Context) -> None:
        secret = str(dict(tuple(context.invocation_metadata() or ()))[CHANNEL_HEADER])
        channel = self._fleet.callback_channels[secret]

        async def send_calls() -> None:
            while True:
                await context.write(await channel.calls.get())

        sending = asyncio.create_task(send_calls())
        try:
            async for reply in replies:
                channel.answer(reply)
        finally:
            sending.cancel()
            channel.close()
            del self._fleet.callback_channels[secret]

    async def _session(self, requests: AsyncIterable[Message], context: _Context) -> None:
        if len(self._sessions) >= _MAX_SESSIONS:
            reason = f"Byways: {_MAX_SESSIONS} clients are connected, which is the most; try later"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
        greeting = _header(
            context.invocation_metadata(), _SESSION_HEADER, "GrpcIfrtSessionMetadata"
        )
        asked = greeting.initialization_data.attributes[side_channel.TENANT_KEY].string_value
        secret = 1 + secrets.randbits(62)  # so that nobody guesses their way to its buffers
        session = Session(Client(self._fleet, next(self._client_numbers)), secret, asked)
        self._sessions[secret] = session
        self._is_empty.clear()
        try:
            await session.serve(requests, context.write)
        except DecodeError as error:
            reason = f"Byways: an error in deserializing a request: {error}"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, reason)
        finally:
            del self._sessions[secret]
            if not self._sessions:
                self._is_empty.set()

    async def _store(self, chunks: AsyncIterable[Message], context: _Context) -> Message:
        """It reads a refused upload to its end, since JAX disconnects if the call itself fails."""
        metadata = _header(context.invocation_metadata(), _STORE_HEADER, _STORE_METADATA)
        buffers = (await self._session_of(metadata.session_id, context)).handles.buffers
        refusal = self._refuse_upload(metadata.buffer_size)
        data = bytearray()
        try:
            async for chunk in chunks:
                if refusal is None and len(data) < metadata.buffer_size:
                    data += chunk.data
        finally:  # the request that uses it is waiting
            if refusal is None and len(data) != metadata.buffer_size:
                refusal = RequestError("CANCELLED", "Byways: the upload broke off.")
            buffers.store_upload(metadata.handle, refusal or data)
        return _type("GrpcHostBufferStoreResponse")()

    async def _store_one_chunk(self, chunk: Message, context: _Context) -> Message:
        async def chunks() -> AsyncIterator[Message]:
            yield chunk

        return await self._store(chunks(), context)

    def _refuse_upload(self, size_bytes: int) -> RequestError | None:
        if size_bytes > (most_bytes := self._fleet.tenancy.max_upload_bytes):
            return RequestError(
                "RESOURCE_EXHAUSTED",
                f"Byways: a shard of {size_bytes:,} bytes is over tenants.max_upload_bytes, which "
                f"is {most_bytes:,}; shard it further, or raise that",
            )
        shortage = ram.check_room("an upload", 2 * size_bytes)  # here, and on its host
        return RequestError.of(shortage) if shortage else None

    async def _lookup(self, request: Message, context: _Context) -> AsyncIterator[Message]:
        data = await self._download(request, context)
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = bytes(data[start : start + _CHUNK_BYTES])
            yield _type("GrpcHostBufferLookupResponse")(data=chunk)

    async def _lookup_one_chunk(self, request: Message, context: _Context) -> Message:
        data = await self._download(request, context)
        return _type("GrpcHostBufferLookupResponse")(data=bytes(data))

    async def _download(self, request: Message, context: _Context) -> memoryview:
        buffers = (await self._session_of(request.session_id, context)).handles.buffers
        if (data := buffers.download(request.handle)) is None:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "Byways: no such buffer")
        return data

    async def _delete(self, request: Message, context: _Context) -> Message:
        if session := self._sessions.get(request.session_id):
            session.handles.buffers.withdraw(request.handle)
        return _type("GrpcHostBufferDeleteResponse")()

    async def _session_of(self, secret: int, context: _Context) -> Session:
        if secret not in self._sessions:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "Byways: no such session")
        return self._sessions[secret]


def _type(name: str) -> Any:
    return message_type(f"ifrt.proxy.{name}")


def _handler(make: Any, method: Any, stem: str) -> Any:
    return make(
        method,
        request_deserializer=_type(f"{stem}Request").FromString,
        response_serializer=_type(f"{stem}Response").SerializeToString,
    )


def _header(headers: Any, key: str, type_name: str) -> Message:
    return _type(type_name).FromString(dict(tuple(headers or ())).get(key, b""))
