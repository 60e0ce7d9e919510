"""The gRPC service. It has no authentication, so it listens on loopback only."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from byways.proxy.context import Service
from byways.proxy.protocol import SERVICE, Message, message_type, parse
from byways.proxy.session import Session

_STORE_HEADER = "ifrt-proxy-grpc-host-buffer-store-metadata-bin"
_CHUNK_BYTES = 2**20
_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # a program travels as one message
    ("grpc.max_send_message_length", -1),
    ("grpc.so_reuseport", 0),
)


def _type(name: str) -> Any:
    return message_type(f"ifrt.proxy.{name}")


class ProxyServer:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._session_ids = itertools.count(1)
        self._sessions: dict[int, Session] = {}
        self._readers: list[threading.Thread] = []
        self._server = grpc.server(ThreadPoolExecutor(32), [self._handlers()], options=_OPTIONS)
        self.target = f"grpc://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def wait_for_clients(self, timeout_wall_seconds: float | None) -> None:
        """Waits until every client has left, and all that it sent has been applied."""
        for reader in self._readers:
            reader.join(timeout_wall_seconds)

    def stop(self) -> None:
        self._server.stop(grace=None)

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

    def _version(self, request: Message, context: grpc.ServicerContext) -> Message:
        """The client's newest, since it cannot serialize programs at its oldest."""
        return _type("GrpcGetVersionResponse")(version=request.max_version)

    def _session(
        self, requests: Iterator[Message], context: grpc.ServicerContext
    ) -> Iterator[Message]:
        session_id = next(self._session_ids)
        self._sessions[session_id] = session = Session(self._service, session_id)
        context.add_callback(session.client.buffers.close)

        def read() -> None:
            with contextlib.suppress(grpc.RpcError):  # the client left without a goodbye
                session.serve(requests)
            del self._sessions[session_id]

        self._readers.append(reader := threading.Thread(target=read, daemon=True))
        reader.start()
        return session.responses()

    def _store(self, chunks: Iterator[Message], context: grpc.ServicerContext) -> Message:
        header = next(value for key, value in context.invocation_metadata() if key == _STORE_HEADER)
        assert isinstance(header, bytes)
        metadata = parse("ifrt.proxy.GrpcHostBufferStoreMetadata", header)
        data = b"".join(chunk.data for chunk in chunks)
        if session := self._sessions.get(metadata.session_id):
            session.client.buffers.store_upload(metadata.handle, data)
        return _type("GrpcHostBufferStoreResponse")()

    def _lookup(self, request: Message, context: grpc.ServicerContext) -> Iterator[Message]:
        data = self._sessions[request.session_id].client.buffers.downloads[request.handle]
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = bytes(data[start : start + _CHUNK_BYTES])
            yield _type("GrpcHostBufferLookupResponse")(data=chunk)

    def _delete(self, request: Message, context: grpc.ServicerContext) -> Message:
        if session := self._sessions.get(request.session_id):
            session.client.buffers.downloads.pop(request.handle, None)
        return _type("GrpcHostBufferDeleteResponse")()
