"""Starts scripts by forking a template, which spares each run its imports."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection as Channel
from pathlib import Path

import psutil

from byways._client import template
from byways._client.file_watch import Boundary
from byways._client.script import Launch
from byways._client.template import Setup, Start
from byways.cluster.errors import FleetError


class Template:
    """The launcher's end of a template process, which runs one script at a time."""

    def __init__(self, setup: Setup, working_folder: str, environment: Mapping[str, str]) -> None:
        self.setup = setup
        script = setup.launch.script
        self.requests, their_end = socket.socketpair()
        with their_end:
            self._process = subprocess.Popen(
                [*script.python_command(template.BOOTSTRAP), str(their_end.fileno())],
                cwd=working_folder,
                env=script.environment(environment),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[their_end.fileno()],
            )
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pickle.dump(setup, pipe)

    def await_ready(self) -> bool:
        """False if the libraries cannot be imported ahead of the script."""
        return bool(self.requests.recv(16))

    def scripts(self) -> list[psutil.Process]:
        """The script that is running, and then its own children."""
        try:
            return psutil.Process(self._process.pid).children(recursive=True)
        except psutil.Error:
            return []

    def stop(self) -> None:
        self.requests.close()
        self._process.kill()
        self._process.wait()


@dataclass(frozen=True)
class Starter:
    """A `StartScript` for one run. Unless it `keeps_output`, a restart empties `output`."""

    template: Template
    working_folder: str
    output: Path
    notes: Path
    boundary: Boundary | None
    keeps_output: bool

    def __call__(self, launch: Launch, environment: Mapping[str, str]) -> "ForkedScript":
        assert launch.lifeline is not None
        if not self.keeps_output:
            self.output.write_bytes(b"")
        own_end, their_end = socket.socketpair()
        with their_end:
            socket.send_fds(self.template.requests, [b"s"], [their_end.fileno(), launch.lifeline])
        channel = Channel(own_end.detach())
        start = Start(
            launch=launch,
            environment=dict(environment),
            working_folder=self.working_folder,
            output=self.output,
            notes=self.notes,
            boundary=self.boundary,
        )
        channel.send(start)
        return ForkedScript(channel)


class ForkedScript:
    """A `ScriptProcess` whose parent is the template, which passes on its exit status."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.pid = self._receive()
        self.returncode: int | None = None

    def poll(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout: float) -> int:
        if self.returncode is None:
            if not self._channel.poll(timeout):
                raise subprocess.TimeoutExpired("the script", timeout)
            self.returncode = self._receive()
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def _receive(self) -> int:
        try:
            number: int = self._channel.recv()
        except (EOFError, OSError):
            raise FleetError("the process that starts the script was lost") from None
        return number
