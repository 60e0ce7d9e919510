"""The server's side of HTTP/2 without TLS (RFC 9113), as far as gRPC uses it.

JAX makes a call for each shard that it uploads, and two for each that it reads. grpcio's server
passes each step of a call between threads, which took most of the controller's time. Here a call
stays on the event loop, and all that one turn of the loop sends leaves in one write.
"""

import asyncio
import socket
import struct
from collections import deque
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Protocol, cast

import hpack

Headers = Mapping[bytes, bytes]

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME_HEADER = struct.Struct(">IBI")  # the length in 3 bytes and the kind in 1; flags; stream
_SETTING = struct.Struct(">HI")
_STREAM_MASK = 2**31 - 1

_DEFAULT_WINDOW_BYTES = 65_535
_DEFAULT_FRAME_BYTES = 16_384
_STREAM_WINDOW_BYTES = 4 * 2**20  # the most that a client can send ahead of its reader
_CONNECTION_WINDOW_BYTES = 2**30
_MAX_HEADER_BYTES = 2**16

# Flags.
_END_STREAM = _ACK = 0x1
_END_HEADERS = 0x4
_PADDED = 0x8
_PRIORITY = 0x20


class _Kind(IntEnum):
    """The kinds of frame that need an action. Any other is ignored."""

    DATA = 0
    HEADERS = 1
    RST_STREAM = 3
    SETTINGS = 4
    PING = 6
    WINDOW_UPDATE = 8
    CONTINUATION = 9


class _Setting(IntEnum):
    """The settings that either side acts on."""

    INITIAL_WINDOW_SIZE = 4
    MAX_FRAME_SIZE = 5
    GRPC_ALLOW_TRUE_BINARY_METADATA = 0xFE03  # which spares both sides base64 and Huffman codes


class _ProtocolError(Exception):
    """The client has broken the protocol, so its connection is closed."""


class Receiver(Protocol):
    """Takes what arrives on one stream."""

    def take_data(self, data: bytes, *, is_last: bool) -> None: ...

    def take_reset(self) -> None:
        """The client has cancelled the stream, or has gone."""


class Stream:
    """One request and its response. What it sends waits here until the client has room for it."""

    def __init__(self, connection: "Connection", number: int, window_bytes: int) -> None:
        self.number = number
        self.window_bytes = window_bytes  # that the client will still accept
        self.unread_bytes = 0  # since the client was last given room
        self.is_request_complete = False
        self.unsent: deque[memoryview] = deque()
        self.trailers: bytes | None = None
        self.emptied: asyncio.Future[None] | None = None
        self._connection = connection

    def send_headers(self, block: bytes) -> None:
        self._connection.write_frame(_Kind.HEADERS, _END_HEADERS, self.number, block)

    def send_data(self, data: bytes) -> None:
        self.unsent.append(memoryview(data))
        self._connection.pump(self)

    def end(self, trailers: bytes) -> None:
        self.trailers = trailers
        self._connection.pump(self)

    async def drain(self) -> None:
        """Waits until the client has had room for all that was sent."""
        if self.unsent:
            self.emptied = asyncio.get_running_loop().create_future()
            await self.emptied

    def note_read(self) -> None:
        """All that has arrived is taken care of, so the client may send more."""
        if self.unread_bytes >= _STREAM_WINDOW_BYTES // 2:
            self._connection.give_room(self.number, self.unread_bytes)
            self.unread_bytes = 0


class Connection(asyncio.Protocol):
    """One client's socket. `accept` is called for each stream that the client opens."""

    def __init__(self, accept: Callable[[Stream, Headers], Receiver]) -> None:
        self._accept = accept
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._decoder = hpack.Decoder(_MAX_HEADER_BYTES)
        self._input = bytearray()
        self._output: list[bytes | memoryview] = []
        self._has_preface = False
        self._header_block = b""
        self._header_flags = 0
        self._last_stream = 0
        self._streams: dict[int, tuple[Stream, Receiver]] = {}
        self._blocked: dict[Stream, None] = {}  # that wait for room
        self._unread_bytes = 0
        self._window_bytes = _DEFAULT_WINDOW_BYTES
        self._stream_window_bytes = _DEFAULT_WINDOW_BYTES
        self._frame_bytes = _DEFAULT_FRAME_BYTES

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # So that a tenant whose machine has vanished loses its slices in the end.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        settings = {
            _Setting.INITIAL_WINDOW_SIZE: _STREAM_WINDOW_BYTES,
            _Setting.MAX_FRAME_SIZE: _STREAM_WINDOW_BYTES,
            _Setting.GRPC_ALLOW_TRUE_BINARY_METADATA: 1,
        }
        payload = b"".join(_SETTING.pack(*setting) for setting in settings.items())
        self.write_frame(_Kind.SETTINGS, 0, 0, payload)
        self.give_room(0, _CONNECTION_WINDOW_BYTES - _DEFAULT_WINDOW_BYTES)

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = None
        for number in list(self._streams):
            self._reset(number)

    def close(self) -> None:
        if self._transport is not None:
            self._flush()
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._input += data
        try:
            self._take_frames()
        except (_ProtocolError, hpack.HPACKError, struct.error, IndexError):
            self.close()

    def write_frame(self, kind: _Kind, flags: int, number: int, data: bytes | memoryview) -> None:
        if not self._output:
            self._loop.call_soon(self._flush)
        self._output += (_FRAME_HEADER.pack(len(data) << 8 | kind, flags, number), data)

    def give_room(self, number: int, size_bytes: int) -> None:
        self.write_frame(_Kind.WINDOW_UPDATE, 0, number, size_bytes.to_bytes(4))

    def pump(self, stream: Stream) -> None:
        """Sends as much of the stream's response as the client has room for."""
        if stream.number not in self._streams:
            stream.unsent.clear()
            return
        while stream.unsent:
            room_bytes = min(self._window_bytes, stream.window_bytes, self._frame_bytes)
            if room_bytes <= 0:
                self._blocked[stream] = None
                return
            data = stream.unsent.popleft()
            if len(data) > room_bytes:
                stream.unsent.appendleft(data[room_bytes:])
                data = data[:room_bytes]
            self._window_bytes -= len(data)
            stream.window_bytes -= len(data)
            self.write_frame(_Kind.DATA, 0, stream.number, data)
        if stream.emptied is not None and not stream.emptied.done():
            stream.emptied.set_result(None)
        if stream.trailers is not None:
            self._close_stream(stream, stream.trailers)

    def _close_stream(self, stream: Stream, trailers: bytes) -> None:
        self.write_frame(_Kind.HEADERS, _END_HEADERS | _END_STREAM, stream.number, trailers)
        if not stream.is_request_complete:
            self.write_frame(_Kind.RST_STREAM, 0, stream.number, bytes(4))  # with no error
        del self._streams[stream.number]

    def _flush(self) -> None:
        output, self._output = self._output, []
        if output and self._transport is not None and not self._transport.is_closing():
            self._transport.write(b"".join(output))

    def _take_frames(self) -> None:
        data = self._input
        start = 0
        if not self._has_preface:
            if not _PREFACE.startswith(data[: len(_PREFACE)]):
                raise _ProtocolError
            if len(data) < len(_PREFACE):
                return
            self._has_preface = True
            start = len(_PREFACE)
        with memoryview(data) as view:
            while len(data) - start >= _FRAME_HEADER.size:
                length_and_kind, flags, number = _FRAME_HEADER.unpack_from(data, start)
                length, kind = divmod(length_and_kind, 256)
                end = start + _FRAME_HEADER.size + length
                if end > len(data):
                    break
                self._take_frame(
                    kind, flags, number & _STREAM_MASK, bytes(view[end - length : end])
                )
                start = end
        del data[:start]

    def _take_frame(self, kind: int, flags: int, number: int, payload: bytes) -> None:
        match kind:
            case _Kind.DATA:
                self._take_data(flags, number, payload)
            case _Kind.HEADERS:
                self._header_flags = flags
                self._header_block = b""
                block = _unpadded(flags, payload)
                self._take_headers(flags, number, block[5:] if flags & _PRIORITY else block)
            case _Kind.CONTINUATION:
                self._take_headers(flags, number, payload)
            case _Kind.WINDOW_UPDATE:
                self._take_room(number, int.from_bytes(payload) & _STREAM_MASK)
            case _Kind.RST_STREAM:
                self._reset(number)
            case _Kind.SETTINGS if not flags & _ACK:
                self._take_settings(payload)
            case _Kind.PING if not flags & _ACK:
                self.write_frame(_Kind.PING, _ACK, 0, payload)

    def _take_data(self, flags: int, number: int, payload: bytes) -> None:
        self._unread_bytes += len(payload)
        if self._unread_bytes >= _CONNECTION_WINDOW_BYTES // 2:
            self.give_room(0, self._unread_bytes)
            self._unread_bytes = 0
        if number not in self._streams:  # it has been answered
            return
        stream, receiver = self._streams[number]
        stream.unread_bytes += len(payload)
        if stream.unread_bytes > _STREAM_WINDOW_BYTES:
            raise _ProtocolError
        stream.is_request_complete = bool(flags & _END_STREAM)
        receiver.take_data(_unpadded(flags, payload), is_last=stream.is_request_complete)

    def _take_headers(self, flags: int, number: int, part: bytes) -> None:
        self._header_block += part
        if len(self._header_block) > _MAX_HEADER_BYTES or number <= self._last_stream:
            raise _ProtocolError
        if not flags & _END_HEADERS:
            return
        self._last_stream = number
        headers = cast(
            list[tuple[bytes, bytes]], self._decoder.decode(self._header_block, raw=True)
        )
        stream = Stream(self, number, self._stream_window_bytes)
        self._streams[number] = (stream, self._accept(stream, dict(headers)))
        if self._header_flags & _END_STREAM:
            self._take_data(_END_STREAM, number, b"")

    def _take_settings(self, payload: bytes) -> None:
        for setting, value in _SETTING.iter_unpack(payload):
            if setting == _Setting.MAX_FRAME_SIZE:
                self._frame_bytes = value
            elif setting == _Setting.INITIAL_WINDOW_SIZE:
                for stream, _ in self._streams.values():
                    stream.window_bytes += value - self._stream_window_bytes
                self._stream_window_bytes = value
        self.write_frame(_Kind.SETTINGS, _ACK, 0, b"")
        self._pump_blocked()

    def _take_room(self, number: int, size_bytes: int) -> None:
        if number == 0:
            self._window_bytes += size_bytes
            self._pump_blocked()
        elif number in self._streams:
            stream, _ = self._streams[number]
            stream.window_bytes += size_bytes
            self.pump(stream)

    def _pump_blocked(self) -> None:
        blocked, self._blocked = self._blocked, {}
        for stream in blocked:
            self.pump(stream)

    def _reset(self, number: int) -> None:
        if number in self._streams:
            _, receiver = self._streams.pop(number)
            receiver.take_reset()


def encode_headers(headers: Mapping[str, str]) -> bytes:
    """The block refers to no earlier one, so it can be sent again on any connection."""
    fields = [hpack.NeverIndexedHeaderTuple(name, value) for name, value in headers.items()]
    return hpack.Encoder().encode(fields, huffman=False)


def _unpadded(flags: int, payload: bytes) -> bytes:
    return payload[1 : len(payload) - payload[0]] if flags & _PADDED else payload
