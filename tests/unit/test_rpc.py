"""The controller's gRPC server, against grpcio's own client."""

import asyncio
import queue
import random
import socket
import threading

import grpc
import pytest
import uvloop

from byways.programs.controller.errors import RequestError
from byways.programs.protocol import rpc

MAX_BYTES = 12 * 2**20


class Service:
    def __init__(self):
        self.cancelled = threading.Event()
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        handlers = {"/echo": self.echo, "/metadata": self.metadata, "/refuse": self.refuse}
        self._server = rpc.Server(handlers, MAX_BYTES)
        started = asyncio.run_coroutine_threadsafe(self._server.start("127.0.0.1", 0), self._loop)
        self.port = started.result()

    def channel(self, **options):
        options = {"max_receive_message_length": -1, "enable_http_proxy": 0, **options}
        named = [(f"grpc.{name}", value) for name, value in options.items()]
        return grpc.insecure_channel(f"127.0.0.1:{self.port}", named)

    def stop(self):
        self._loop.call_soon_threadsafe(self._server.stop)

    async def echo(self, call):
        try:
            async for message in call:
                call.send(message)
                await call.drain()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise

    async def metadata(self, call):
        await call.request()
        call.send(call.metadata("key-bin"))

    async def refuse(self, call):
        raise RequestError("PERMISSION_DENIED", (await call.request()).decode())


@pytest.fixture
def service():
    yield (service := Service())
    service.stop()


@pytest.mark.parametrize(
    "options", [{}, {"http2.bdp_probe": 0, "http2.lookahead_bytes": 1000}], ids=["wide", "narrow"]
)
def test_messages_of_any_size_come_back_in_order_on_many_calls(options, service):
    data = random.Random(0).randbytes(MAX_BYTES)
    sizes = [0, 1, 16_379, 16_384, 65_536, *range(200), MAX_BYTES, 5]
    messages = [data[:size] for size in sizes]
    with service.channel(**options) as channel:
        calls = [channel.stream_stream("/echo")(iter(messages), timeout=60) for _ in range(3)]
        assert all(list(call) == messages for call in calls)


@pytest.mark.parametrize("true_binary", [0, 1])
def test_binary_metadata_arrives_whole(true_binary, service):
    with service.channel(**{"http2.true_binary": true_binary}) as channel:
        for value in (b"", b"\0", b"\0\xff", bytes(range(256)) * 100):
            call = channel.unary_unary("/metadata")
            assert call(b"", metadata=[("key-bin", value)], timeout=60) == value


@pytest.mark.parametrize(
    ("method", "message", "status", "details"),
    [
        ("/refuse", "100% naïve\nline".encode(), "PERMISSION_DENIED", "100% naïve\nline"),
        ("/echo", bytes(MAX_BYTES + 1), "RESOURCE_EXHAUSTED", "larger than"),
        ("/other", b"", "UNIMPLEMENTED", "no such method"),
    ],
    ids=["by its handler", "too large", "unknown"],
)
def test_a_refused_call_says_why_and_spares_the_connection(
    method, message, status, details, service
):
    with service.channel() as channel:
        with pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary(method)(message, timeout=60)
        assert refusal.value.code().name == status
        assert details in refusal.value.details()
        assert channel.unary_unary("/echo")(b"next", timeout=60) == b"next"


@pytest.mark.parametrize("ending", ["cancel", "close", "stop"])
def test_a_handler_is_cancelled_with_its_call(ending, service):
    requests = queue.SimpleQueue()
    with service.channel() as channel:
        call = channel.stream_stream("/echo")(iter(requests.get, None), timeout=60)
        requests.put(b"first")
        assert next(call) == b"first"
        {"cancel": call.cancel, "close": channel.close, "stop": service.stop}[ending]()
        assert service.cancelled.wait(60)
    requests.put(None)


def test_a_browser_is_disconnected(service):
    with socket.create_connection(("127.0.0.1", service.port), timeout=60) as browser:
        browser.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert b"HTTP" not in browser.makefile("rb").read()
