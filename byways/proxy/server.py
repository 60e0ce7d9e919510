"""The gRPC service. It has no authentication, so it listens on loopback unless told not to."""

import contextlib
import itertools
import json
import math
import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from byways.cluster.errors import ConfigError
from byways.proxy import side_channel
from byways.proxy.context import Service
from byways.proxy.errors import RequestError
from byways.proxy.protocol import SERVICE, Message, message_type
from byways.proxy.session import Session
from byways.proxy.status import describe_status

_STORE_HEADER = "ifrt-proxy-grpc-host-buffer-store-metadata-bin"
_SESSION_HEADER = "ifrt-proxy-grpc-ifrt-session-metadata-bin"
_CHUNK_BYTES = 2**20
_STOP_WALL_SECONDS = 5
_MAX_SESSIONS = 128  # each keeps a thread, and as many again serve their bytes
_OPTIONS = (
    ("grpc.max_receive_message_length", 256 * 2**20),  # a program travels as one message
    ("grpc.max_send_message_length", -1),
    ("grpc.so_reuseport", 0),
)


def _type(name: str) -> Any:
    return message_type(f"ifrt.proxy.{name}")


def _header(context: grpc.ServicerContext, key: str, type_name: str) -> Message:
    return _type(type_name).FromString(dict(context.invocation_metadata()).get(key, b""))


def _joined(chunks: Iterator[Message], most_bytes: float) -> bytearray | RequestError:
    """Reads an upload that is too large to its end, since JAX disconnects if one is refused."""
    data, size_bytes = bytearray(), 0
    for chunk in chunks:
        size_bytes += len(part := chunk.data)
        data += part if size_bytes <= most_bytes else b""
    if size_bytes <= most_bytes:
        return data
    return RequestError(
        "RESOURCE_EXHAUSTED",
        f"Byways: a shard of {size_bytes:,} bytes is over tenants.max_upload_bytes, which is "
        f"{most_bytes:,}; shard it further, or raise that",
    )


class ProxyServer:
    def __init__(self, service: Service, host: str, port: int) -> None:
        """Port 0 is any that is free."""
        self._service = service
        self._numbers = itertools.count(1)
        self._sessions: dict[int, Session] = {}
        self._left = threading.Condition()
        handlers = [self._handlers(), self._status_handler()]
        self._server = grpc.server(
            ThreadPoolExecutor(2 * _MAX_SESSIONS), handlers, options=_OPTIONS
        )
        try:
            self.address = f"{host}:{self._server.add_insecure_port(f'{host}:{port}')}"
        except RuntimeError:
            raise ConfigError(f"cannot listen on {host}:{port}; pass another --port") from None
        self.target = f"grpc://{self.address}"
        self._server.start()

    def wait_for_clients(self, timeout_wall_seconds: float | None) -> None:
        """Waits until every client has left, and all that it sent has been applied."""
        with self._left:
            self._left.wait_for(lambda: not self._sessions, timeout_wall_seconds)

    def stop(self) -> None:
        """After it has refused an oversized message, gRPC may never finish stopping."""
        self._server.stop(grace=0).wait(_STOP_WALL_SECONDS)

    def _handlers(self) -> grpc.GenericRpcHandler:
        unary: Any = grpc.unary_unary_rpc_method_handler
        methods = {
            "GetVersion": (unary, self._version),
            "IfrtSession": (grpc.stream_stream_rpc_method_handler, self._session),
            "HostBufferStore": (grpc.stream_unary_rpc_method_handler, self._store),
            "HostBufferLookup": (grpc.unary_stream_rpc_method_handler, self._lookup),
            "HostBufferDelete": (unary, self._delete),
        }
        handlers = {}
        for name, (make_handler, method) in methods.items():
            stem = "Ifrt" if name == "IfrtSession" else f"Grpc{name}"
            codecs = _type(f"{stem}Request").FromString, _type(f"{stem}Response").SerializeToString
            handlers[name] = make_handler(method, *codecs)
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    def _status_handler(self) -> grpc.GenericRpcHandler:
        def status(request: bytes, context: grpc.ServicerContext) -> bytes:
            return json.dumps(describe_status(self._service)).encode()

        _, service, method = side_channel.STATUS_METHOD.split("/")
        handler: Any = grpc.unary_unary_rpc_method_handler(status)
        return grpc.method_handlers_generic_handler(service, {method: handler})

    def _version(self, request: Message, context: grpc.ServicerContext) -> Message:
        """The client's newest, since it cannot serialize programs at its oldest."""
        return _type("GrpcGetVersionResponse")(version=request.max_version)

    def _session(
        self, requests: Iterator[Message], context: grpc.ServicerContext
    ) -> Iterator[Message]:
        if len(self._sessions) >= _MAX_SESSIONS:
            reason = f"Byways: {_MAX_SESSIONS} clients are connected, which is the most; try later"
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
        session_id = 1 + secrets.randbits(62)  # so that nobody guesses their way to its buffers
        greeting = _header(context, _SESSION_HEADER, "GrpcIfrtSessionMetadata")
        wish_json = greeting.initialization_data.attributes[side_channel.WISH_KEY].string_value
        session = Session(self._service, session_id, next(self._numbers), wish_json)
        self._sessions[session_id] = session
        context.add_callback(session.client.buffers.close)

        def read() -> None:
            with contextlib.suppress(grpc.RpcError):  # the client left without a goodbye
                session.serve(requests)
            with self._left:
                del self._sessions[session_id]
                self._left.notify_all()

        threading.Thread(target=read, daemon=True).start()
        return session.responses()

    def _store(self, chunks: Iterator[Message], context: grpc.ServicerContext) -> Message:
        metadata = _header(context, _STORE_HEADER, "GrpcHostBufferStoreMetadata")
        if (session := self._sessions.get(metadata.session_id)) is None:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "Byways: there is no such session")
        most_bytes = self._service.config.tenants.max_upload_bytes
        data: bytearray | RequestError = RequestError("CANCELLED", "The upload broke off.")
        try:
            data = _joined(chunks, most_bytes if self._service.tenants else math.inf)
        finally:  # the request that uses it is waiting
            session.client.buffers.store_upload(metadata.handle, data)
        return _type("GrpcHostBufferStoreResponse")()

    def _lookup(self, request: Message, context: grpc.ServicerContext) -> Iterator[Message]:
        session = self._sessions.get(request.session_id)
        if session is None or request.handle not in session.client.buffers.downloads:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "Byways: there is no such buffer")
        data = session.client.buffers.downloads[request.handle]
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = bytes(data[start : start + _CHUNK_BYTES])
            yield _type("GrpcHostBufferLookupResponse")(data=chunk)

    def _delete(self, request: Message, context: grpc.ServicerContext) -> Message:
        if session := self._sessions.get(request.session_id):
            session.client.buffers.downloads.pop(request.handle, None)
        return _type("GrpcHostBufferDeleteResponse")()
