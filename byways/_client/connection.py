"""This process's one connection to a proxy, shared by JAX and by Byways' own calls."""

import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any

from byways.programs.compiler import client as xla
from byways.proxy import side_channel

_CONNECT_TIMEOUT_WALL_SECONDS = 30
_QUEUED_AFTER_WALL_SECONDS = 3


class Connection:
    """Connects on first use, so that a script can still configure JAX before it imports it."""

    def __init__(self, target: str, tpu: str, slices: int, wish_json: str | None = None) -> None:
        """`wish_json` is what a tenant asks of `byways serve`."""
        self.target, self.tpu, self.slices, self.wish_json = target, tpu, slices, wish_json
        self.pid = os.getpid()  # a forked child inherits this object, but cannot use it
        self._serials = itertools.count()
        self._lock, self._naming = threading.Lock(), threading.Lock()
        self._client: Any = None
        self._device: Any = None

    def client(self) -> Any:
        with self._lock:
            if self._client is None:
                self._client = self._connect()
                self._device = self._client.devices()[0]
            return self._client

    def _connect(self) -> Any:
        """On another thread, so that Ctrl-C reaches a tenant in the queue."""
        data = {side_channel.WISH_KEY: self.wish_json.encode()} if self.wish_json else {}
        connected: Future[Any] = Future()

        def connect() -> None:
            try:
                connected.set_result(xla.connect(self.target, _CONNECT_TIMEOUT_WALL_SECONDS, data))
            except Exception as error:
                connected.set_exception(error)

        threading.Thread(target=connect, daemon=True).start()
        if self.wish_json and not wait([connected], _QUEUED_AFTER_WALL_SECONDS).done:
            print("byways: waiting for slices; `byways status` shows the queue", file=sys.stderr)
        return connected.result()

    def wait_any(self, groups: Sequence[list[Any]]) -> int:
        """Only JAX knows an array's handle, so each group is named by a copy between two calls."""
        import jax

        with self._naming:
            try:
                for index, arrays in enumerate(groups):
                    self.call(kind="group", index=index)
                    jax.device_put(arrays, [x.sharding for x in arrays], may_alias=False)
            except BaseException:
                self.call(kind="cancel_groups")
                raise
            return self.call(kind="wait_any")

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
            with contextlib.suppress(RuntimeError):  # if the fleet failed, the first error tells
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
