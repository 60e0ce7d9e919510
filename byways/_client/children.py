"""Keeps the script's child processes, such as data loaders, off its fleet.

A child that starts afresh gets JAX's CPU backend. One that is forked inherits the connection but
not the threads behind it, so it gets an error wherever it would use the fleet.
"""

import contextlib
import ctypes
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import wrapt

from byways._client import connection
from byways.cluster.errors import UnsupportedError
from byways.programs.compiler import client as xla

_PLATFORMS = "JAX_PLATFORMS"


def keep_off_the_fleet(fleet_platforms: str) -> None:
    # Libraries in this process read `os.environ`, and must find the proxy there. Children inherit
    # the C environment, which `putenv` changes alone.
    os.putenv(_PLATFORMS, "cpu")
    _watch_for_children(fleet_platforms)


@cache
def _watch_for_children(fleet_platforms: str) -> None:
    def popen(start: Callable[..., None], _: object, args: Any, kwargs: dict[str, Any]) -> None:
        """For a child that is given a copy of `os.environ`."""
        environment = kwargs.get("env")
        if environment and environment.get(_PLATFORMS) == fleet_platforms:
            kwargs["env"] = {**environment, _PLATFORMS: "cpu"}
        start(*args, **kwargs)

    wrapt.wrap_function_wrapper(subprocess, "Popen.__init__", popen)
    fork = _Fork()
    os.register_at_fork(
        before=fork.prepare, after_in_parent=fork.end_in_parent, after_in_child=fork.end_in_child
    )


class _Fork:
    """Takes the script through a fork."""

    def __init__(self) -> None:
        self._link: connection.Connection | None = None
        self._client_objects: list[Any] = []

    def prepare(self) -> None:
        self._link = connection.current()
        if self._link and self._link.open_client is not None:
            self._client_objects = xla.live_objects(self._link.open_client)

    def end_in_parent(self) -> None:
        self._client_objects = []

    def end_in_child(self) -> None:
        if self._link is None:
            return
        os.environ[_PLATFORMS] = "cpu"
        if self._client_objects:
            # Their destructors would take the client's locks and use its socket.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._client_objects))
            self._client_objects = []
            _close_sockets_to(self._link.endpoint.target)
            xla.refuse_all_work(_refuse)
        elif jax := sys.modules.get("jax"):
            jax.config.update("jax_platforms", "cpu")


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedError(
        "a forked process cannot use its parent's JAX, here or on a TPU; convert arrays with "
        "np.asarray before the fork, or start workers with multiprocessing's 'spawn' method"
    )


def _close_sockets_to(target: str) -> None:
    """Their numbers stay taken, so that whatever still writes to them reaches nothing."""
    port = int(target.rpartition(":")[2])
    with open(os.devnull, "r+b") as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):  # most are not sockets
                inherited = socket.socket(fileno=descriptor)
                try:
                    peer = inherited.getpeername()
                finally:
                    inherited.detach()
                if isinstance(peer, tuple) and peer[1] == port:
                    os.dup2(nothing.fileno(), descriptor)
