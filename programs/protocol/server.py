"""The gRPC service. It has no authentication, so it listens on loopback unless told not to."""

import asyncio
import contextlib
import itertools
import json
import pickle
import secrets
from typing import Any

from google.protobuf.message import DecodeError

from byways.cluster.errors import ConfigError
from byways.programs import callback_messages
from byways.programs.callback_messages import CHANNEL_HEADER
from byways.programs.controller.client import Client
from byways.programs.controller.errors import RequestError
from byways.programs.controller.state import FleetState
from byways.programs.protocol import rpc, side_channel
from byways.programs.protocol.handles import HostBuffers
from byways.programs.protocol.messages import SERVICE, message_type
from byways.programs.protocol.session import Session
from byways.programs.runtime import ram

_STORE_HEADER = "ifrt-proxy-grpc-host-buffer-store-metadata-bin"
_SESSION_HEADER = "ifrt-proxy-grpc-ifrt-session-metadata-bin"
_CHUNK_BYTES = 2**20
_STOP_WALL_SECONDS = 5
_MAX_SESSIONS = 128
_MAX_TENANT_MESSAGE_BYTES = 256 * 2**20  # a program travels as one message
_VERSIONS = {"protocol_version": range(16, 29), "ifrt_serdes_version_number": range(8)}
_EMPTY_MESSAGE = b""


class ProtocolServer:
    """Accepts JAX's proxy clients, and gives each a session with the fleet."""

    def __init__(self, fleet: FleetState) -> None:
        self._fleet = fleet
        self._client_numbers = itertools.count(1)
        self._sessions: dict[int, Session] = {}  # by secret
        self._is_empty = asyncio.Event()
        self._is_empty.set()
        _type("IfrtRequest")  # so that an unknown jaxlib is refused now
        handlers = {
            f"/{SERVICE}/GetVersion": self._version,
            f"/{SERVICE}/IfrtSession": self._session,
            f"/{SERVICE}/HostBufferStore": self._store,
            f"/{SERVICE}/HostBufferLookup": self._lookup,
            f"/{SERVICE}/HostBufferDelete": self._delete,
            side_channel.STATUS_METHOD: self._status,
            callback_messages.METHOD: self._callbacks,
        }
        most_bytes = _MAX_TENANT_MESSAGE_BYTES if fleet.settings.is_shared else None
        self._server = rpc.Server(handlers, most_bytes)

    @property
    def has_clients(self) -> bool:
        return not self._is_empty.is_set()

    async def start(self, host: str, port: int) -> str:
        """Returns HOST:PORT. Port 0 is any that is free."""
        try:
            port = await self._server.start(host.strip("[]"), port)
        except OSError:
            raise ConfigError(f"cannot listen on {host}:{port}; pass another --port") from None
        return f"{host}:{port}"

    async def wait_for_clients(self, timeout_wall_seconds: float | None) -> None:
        """Waits until every client has left, and what it held is released."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_empty.wait(), timeout_wall_seconds)

    async def stop(self) -> None:
        self._server.stop()
        await self.wait_for_clients(_STOP_WALL_SECONDS)

    async def _status(self, call: rpc.Call) -> None:
        await call.request()
        call.send(json.dumps(self._fleet.describe()).encode())

    async def _version(self, call: rpc.Call) -> None:
        """The newest that both have, since a client cannot serialize programs at its oldest."""
        request = _type("GrpcGetVersionRequest").FromString(await call.request())
        response = _type("GrpcGetVersionResponse")()
        for field, known in _VERSIONS.items():
            oldest = getattr(request.min_version, field)
            newest = getattr(request.max_version, field)
            if newest < known[0] or oldest > known[-1]:
                raise RequestError(
                    "INVALID_ARGUMENT",
                    f"Byways speaks {field} {known[0]} to {known[-1]}, and this client {oldest} to "
                    f"{newest}; install the jax that Byways has, or upgrade Byways",
                )
            setattr(response.version, field, min(newest, known[-1]))
        call.send(response.SerializeToString())

    async def _callbacks(self, call: rpc.Call) -> None:
        secret = call.metadata(CHANNEL_HEADER).decode()
        channel = self._fleet.callback_channels[secret]

        async def send_calls() -> None:
            while True:
                call.send(pickle.dumps(await channel.calls.get()))

        sending = asyncio.create_task(send_calls())
        try:
            async for reply in call:
                channel.answer(pickle.loads(reply))
        finally:
            sending.cancel()
            channel.close()
            del self._fleet.callback_channels[secret]

    async def _session(self, call: rpc.Call) -> None:
        if len(self._sessions) >= _MAX_SESSIONS:
            reason = f"Byways: {_MAX_SESSIONS} clients are connected, which is the most; try later"
            raise RequestError("RESOURCE_EXHAUSTED", reason)
        greeting = _type("GrpcIfrtSessionMetadata").FromString(call.metadata(_SESSION_HEADER))
        asked = greeting.initialization_data.attributes[side_channel.TENANT_KEY].string_value
        secret = 1 + secrets.randbits(62)  # so that nobody guesses their way to its buffers
        session = Session(call, Client(self._fleet, next(self._client_numbers)), secret, asked)
        self._sessions[secret] = session
        self._is_empty.clear()
        try:
            await session.serve()
        except DecodeError as error:
            reason = f"Byways: an error in deserializing a request: {error}"
            raise RequestError("INVALID_ARGUMENT", reason) from None
        finally:
            del self._sessions[secret]
            if not self._sessions:
                self._is_empty.set()

    async def _store(self, call: rpc.Call) -> None:
        """It reads a refused upload to its end, since JAX disconnects if the call itself fails."""
        metadata = _type("GrpcHostBufferStoreMetadata").FromString(call.metadata(_STORE_HEADER))
        buffers = self._buffers_of(metadata.session_id)
        refusal = self._refuse_upload(metadata.buffer_size)
        data = bytearray()
        try:
            async for chunk in call:
                if refusal is None and len(data) < metadata.buffer_size:
                    data += _type("GrpcHostBufferStoreRequest").FromString(chunk).data
        finally:  # the request that uses it is waiting
            if refusal is None and len(data) != metadata.buffer_size:
                refusal = RequestError("CANCELLED", "Byways: the upload broke off.")
            buffers.store_upload(metadata.handle, refusal or data)
        call.send(_EMPTY_MESSAGE)

    def _refuse_upload(self, size_bytes: int) -> RequestError | None:
        if size_bytes > (most_bytes := self._fleet.tenancy.max_upload_bytes):
            return RequestError(
                "RESOURCE_EXHAUSTED",
                f"Byways: a shard of {size_bytes:,} bytes is over tenants.max_upload_bytes, which "
                f"is {most_bytes:,}; shard it further, or raise that",
            )
        shortage = ram.check_room("an upload", 2 * size_bytes)  # here, and on its host
        return RequestError.of(shortage) if shortage else None

    async def _lookup(self, call: rpc.Call) -> None:
        request = _type("GrpcHostBufferLookupRequest").FromString(await call.request())
        data = self._buffers_of(request.session_id).downloads.get(request.handle)
        if data is None:
            raise RequestError("FAILED_PRECONDITION", "Byways: no such buffer")
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = bytes(data[start : start + _CHUNK_BYTES])
            call.send(_type("GrpcHostBufferLookupResponse")(data=chunk).SerializeToString())
            await call.drain()

    async def _delete(self, call: rpc.Call) -> None:
        request = _type("GrpcHostBufferDeleteRequest").FromString(await call.request())
        if session := self._sessions.get(request.session_id):
            session.handles.buffers.downloads.pop(request.handle, None)
        call.send(_EMPTY_MESSAGE)

    def _buffers_of(self, secret: int) -> HostBuffers:
        if secret not in self._sessions:
            raise RequestError("FAILED_PRECONDITION", "Byways: no such session")
        return self._sessions[secret].handles.buffers


def _type(name: str) -> Any:
    return message_type(f"ifrt.proxy.{name}")
