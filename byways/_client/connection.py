"""This process's one connection to a proxy, shared by JAX and by Byways' own calls."""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator
from typing import Any

from byways.programs.xla import client as xla
from byways.proxy import side_channel

_CONNECT_TIMEOUT_WALL_SECONDS = 30


class Connection:
    """Connects on first use, so that a script can still configure JAX before it imports it."""

    def __init__(self, target: str, tpu: str, slices: int) -> None:
        self.target, self.tpu, self.slices = target, tpu, slices
        self.pid = os.getpid()  # a forked child inherits this object, but cannot use it
        self._serials = itertools.count()
        self._lock = threading.Lock()
        self._client: Any = None
        self._device: Any = None

    def client(self) -> Any:
        with self._lock:
            if self._client is None:
                self._client = xla.connect(self.target, _CONNECT_TIMEOUT_WALL_SECONDS)
                self._device = self._client.devices()[0]
            return self._client

    def sleep(self, duration_ns: int) -> int:
        """Lets simulated time pass, and returns the clock in nanoseconds."""
        return self.call(kind="sleep", duration_ns=duration_ns)

    @contextlib.contextmanager
    def span(self, name: str, labels: str | None, kind: str = "begin") -> Iterator[None]:
        key = next(self._serials)
        self.call(kind=kind, name=name, key=key, labels=labels)
        try:
            yield
        except BaseException:
            with contextlib.suppress(
                RuntimeError
            ):  # if the fleet has failed, the first error tells
                self.call(kind="fail", name=name, key=key)
            raise
        self.call(kind="end", name=name, key=key)

    def call(self, **call: Any) -> int:
        import numpy as np

        client, dims = self.client(), side_channel.encode_call(next(self._serials), call)
        layout = client.get_default_layout(np.dtype("int8"), dims, self._device)
        return side_channel.decode_reply(layout)


_current: Connection | None = None


def current() -> Connection | None:
    return _current if _current is not None and _current.pid == os.getpid() else None


def set_current(connection: Connection) -> None:
    global _current
    _current = connection
