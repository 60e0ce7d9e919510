"""A shortcut for calls between two actors on one Linux machine.

A Ray call costs each side about half a millisecond of CPU, and a script that waits for a result
pays for two in a row. This carries the same calls over a Unix socket, for a tenth of that.
"""

import contextlib
import os
import pickle
import socket
import struct
import sys
import threading
import traceback
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from byways.cluster.errors import BywaysError

_HEADER = struct.Struct("QI")  # the pickle's length, and the number of arrays that follow it
_LENGTH = struct.Struct("Q")
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


@dataclass(frozen=True)
class Crash:
    """The answer to a call that hit a bug."""

    trace: str


class Listener:
    """Applies to `actor` the calls that arrive under `name`, from this user's processes only."""

    def __init__(self, actor: object, name: str) -> None:
        self._actor = actor
        self.crash: str | None = None  # the traceback of a call that raised
        if sys.platform == "linux":
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.bind(f"\0{name}")
            self._socket.listen()
            threading.Thread(target=self._accept_all, daemon=True).start()

    def _accept_all(self) -> None:
        while True:
            connection, _ = self._socket.accept()
            if _is_same_user(connection):
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()
            else:
                connection.close()

    def _serve(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as stream:
            try:
                while True:
                    self._apply(connection, *_receive(stream))
            except (EOFError, ConnectionError):  # the caller has died, which its watcher will see
                pass
            except Exception:
                self.crash = traceback.format_exc()

    def _apply(
        self, connection: socket.socket, method: str, arguments: tuple[Any, ...], is_awaited: bool
    ) -> None:
        if not is_awaited:
            getattr(self._actor, method)(*arguments)
            return
        try:
            answer = getattr(self._actor, method)(*arguments)
        except BywaysError as error:
            answer = error
        except Exception:
            answer = Crash(traceback.format_exc())
        _send(connection, answer)


class Sender:
    """The calling end. It blocks only on a receiver that is frozen, until that one is killed."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._answers = connection.makefile("rb")
        self._lock = threading.Lock()
        self.is_broken = False

    def send(self, method: str, arguments: tuple[Any, ...]) -> None:
        with self._lock:
            try:
                _send(self._connection, (method, arguments, False))
            except OSError:
                self.is_broken = True

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """Returns the method's result, the `BywaysError` that it raised, or a `Crash`."""
        with self._lock:
            _send(self._connection, (method, arguments, True))
            return _receive(self._answers)


def connect(name: str) -> Sender | None:
    """None if the actor is on another machine, or has yet to start."""
    if sys.platform == "linux":
        connection = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(OSError):
            connection.connect(f"\0{name}")
            if _is_same_user(connection):
                return Sender(connection)
        connection.close()
    return None


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return bool(user == os.getuid())


def _send(connection: socket.socket, message: object) -> None:
    arrays: list[pickle.PickleBuffer] = []
    data = pickle.dumps(message, protocol=5, buffer_callback=arrays.append)
    connection.sendall(_HEADER.pack(len(data), len(arrays)) + data)
    for array in map(pickle.PickleBuffer.raw, arrays):
        connection.sendall(_LENGTH.pack(len(array)))
        connection.sendall(array)


def _receive(stream: BinaryIO) -> Any:
    length, count = _HEADER.unpack(_read(stream, _HEADER.size))
    data = _read(stream, length)
    arrays = [_read(stream, *_LENGTH.unpack(_read(stream, _LENGTH.size))) for _ in range(count)]
    return pickle.loads(data, buffers=arrays)


def _read(stream: Any, size_bytes: int) -> memoryview:
    data = np.empty(size_bytes, np.uint8).data
    if stream.readinto(data) < size_bytes:
        raise EOFError
    return data
