"""What a warm worker is asked and answers, and the driver's end of one."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection as Channel

from byways._client.script import Script
from byways._client.template import Crash, Import
from byways._launcher.fleet import FleetOptions
from byways._launcher.watchdog import (
    Limits,
    Stop,
)
from byways._launcher.workspace import Footprint
from byways.cluster.errors import FleetError
from byways.programs.timeline.events import Event

_BOOTSTRAP = "from byways._launcher.worker_process import main; main()"
_EXIT_WALL_SECONDS = 2


@dataclass(frozen=True)
class Case:
    """One run of a script.

    With `limits` it is a trial: it runs in a copy of the working folder, is given up if it will
    never end, and yields its events in place of result files.
    """

    script: Script
    options: FleetOptions
    limits: Limits | None = None
    imports: Sequence[Import] | None = None  # to make ahead; None starts it as `byways run` does


@dataclass(frozen=True)
class Outcome:
    """How a case ended. Its node may share no disk with the driver's."""

    exit_status: int
    wall_seconds: float
    imports: Sequence[Import]  # that the script made before it used the fleet
    files: Mapping[str, bytes] = field(default_factory=dict)
    # The rest is for trials.
    events: Sequence[Event] = ()
    clock_ns: int = 0
    stop: Stop | None = None
    crash: Crash | None = None
    output: str = ""  # the script's last lines, since it last started
    stack: str = ""  # of its threads, if it was stopped
    launcher_output: str = ""
    fleet_error: str | None = None
    longest_blocked_wall_seconds: float = 0
    footprint: Footprint = field(default_factory=Footprint)


@dataclass(frozen=True)
class Site:
    """Where the cases run. A node that lacks one of the folders uses its own."""

    working_folder: str
    temporary_folder: str
    environment: Mapping[str, str]  # on top of the node's


class WarmWorker:
    """The driver's end. The process, and all that it started, ends when this is closed or dies."""

    def __init__(self, site: Site) -> None:
        self._socket, their_end = socket.socketpair()
        arguments = [str(their_end.fileno()), site.temporary_folder]
        with their_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, *arguments],
                cwd=site.working_folder if os.path.isdir(site.working_folder) else None,
                env={**os.environ, **site.environment},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[their_end.fileno()],
                process_group=0,  # Ctrl-C is the driver's to handle
            )
        self._channel = Channel(os.dup(self._socket.fileno()))

    def run(self, case: Case) -> Outcome:
        try:
            self._channel.send(case)
            outcome: Outcome = self._channel.recv()
        except (EOFError, OSError):
            raise FleetError("a worker's process was lost; did memory run out?") from None
        return outcome

    def close(self) -> None:
        """Another thread may be in `run`."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_WALL_SECONDS)
        with contextlib.suppress(ProcessLookupError, PermissionError):  # all have ended
            os.killpg(self._process.pid, signal.SIGKILL)  # a worker that died has left its run
