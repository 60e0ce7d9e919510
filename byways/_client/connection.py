"""This process's one connection to a controller, shared by JAX and by Byways' own calls."""

import contextlib
import itertools
import json
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from byways._client.callbacks import CallbackServer
from byways.programs.compiler import client as xla
from byways.programs.protocol import side_channel

_CONNECT_TIMEOUT_WALL_SECONDS = 30
_QUEUED_AFTER_WALL_SECONDS = 3


@dataclass(frozen=True)
class Endpoint:
    """Where a fleet is served, and what it has."""

    target: str  # grpc://HOST:PORT
    tpu: str
    slices: int
    shapes_only: bool
    tenant_request_json: str | None = None  # what a tenant asks of `byways serve`
    out: str | None = None  # the results folder


class Connection:
    """Carries calls to a fleet. It connects on first use, so a script can configure JAX first."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.pid = os.getpid()  # a forked child inherits this object, but cannot use it
        self.open_client: Any = None  # JAX's, once it has connected
        self._device: Any = None
        self._span_keys = itertools.count()
        self._connecting = threading.Lock()
        self._naming = threading.Lock()
        self._callbacks: CallbackServer | None = None
        self._naming_plugins: dict[int, Any] = {}  # by the number of shards that they take

    def client(self) -> Any:
        with self._connecting:
            if self.open_client is None:
                self.open_client = self._connect()
                self._device = self.open_client.devices()[0]
            return self.open_client

    @property
    def callbacks(self) -> CallbackServer:
        with self._connecting:
            if self._callbacks is None:
                self._callbacks = CallbackServer(self.endpoint.target)
            return self._callbacks

    def holds(self, array: Any) -> bool:
        """Whether the array is on this fleet, and not on a local CPU."""
        return next(iter(array.sharding.device_set)).client is self.open_client

    def wait_any(
        self,
        groups: Sequence[list[Any]],
        deadline_ns: int | None = None,
        *,
        is_for_threads: bool = False,
    ) -> int | None:
        """Returns the index of the first group to be ready, or None at the deadline."""
        with self._naming:
            for index, arrays in enumerate(groups):
                self.call(kind="group", index=index)
                self._name(arrays)
            choice: int | None = self.call(
                kind="wait_any", deadline_ns=deadline_ns, is_for_threads=is_for_threads
            )
            return choice

    def sleep(self, duration_ns: int, name: str = "sleep") -> int:
        """Lets simulated time pass for all threads, and returns the clock in nanoseconds."""
        clock_ns: int = self.call(kind="sleep", duration_ns=duration_ns, name=name)
        return clock_ns

    def sync(self) -> bool:
        """Waits until all earlier requests have been applied. False if the fleet has ended."""
        try:
            self.call(kind="sync")
        except RuntimeError:
            return False
        return True

    @contextlib.contextmanager
    def span(self, name: str, labels: str | None, kind: str = "begin") -> Iterator[None]:
        key = next(self._span_keys)
        self.call(kind=kind, name=name, key=key, labels=labels)
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):  # if the fleet failed, the first error tells
                self.call(kind="fail", name=name, key=key)
            raise
        self.call(kind="end", name=name, key=key)

    def call(self, **call: Any) -> Any:
        import numpy as np

        client = self.client()
        try:
            client.get_default_layout(
                np.dtype("int8"), side_channel.encode_call(call), self._device
            )
        except RuntimeError as error:
            return side_channel.decode_reply(error)
        raise AssertionError("the server is not Byways")

    def _connect(self) -> Any:
        """On another thread, so that Ctrl-C reaches a tenant in the queue."""
        request = self.endpoint.tenant_request_json
        data = {side_channel.TENANT_KEY: request.encode()} if request else {}
        connected: Future[Any] = Future()

        def connect() -> None:
            try:
                client = xla.connect(self.endpoint.target, _CONNECT_TIMEOUT_WALL_SECONDS, data)
            except Exception as error:
                connected.set_exception(error)
            else:
                connected.set_result(client)

        threading.Thread(target=connect, daemon=True).start()
        if request and not wait([connected], _QUEUED_AFTER_WALL_SECONDS).done:
            print("byways: waiting for slices; `byways status` shows the queue", file=sys.stderr)
        return connected.result()

    def _name(self, arrays: Sequence[Any]) -> None:
        """Shows the controller their handles, by passing them to a program that does nothing."""
        for shards, alike in itertools.groupby(arrays, lambda array: array.sharding.num_devices):
            if shards not in self._naming_plugins:
                ids = [device.id for device in self.client().devices()[:shards]]
                text = json.dumps({side_channel.NAMING_PLUGIN: {"device_ids": ids}})
                self._naming_plugins[shards] = xla.compile_plugin(self.client(), text)
            xla.run_plugin(self._naming_plugins[shards], list(alike))


_current: Connection | None = None


def current() -> Connection | None:
    return _current if _current is not None and _current.pid == os.getpid() else None


def set_current(connection: Connection) -> None:
    global _current
    _current = connection
