"""Runs a command, such as a shell launcher, so that the JAX programs it starts get the fleet.

This process stands where the script's would, and ends all that the command started. Each Python
loads `startup/sitecustomize.py` from PYTHONPATH, which calls `join`. A launcher may replace
PYTHONPATH, so `python` and `python3` are small scripts on PATH that put that folder back.
"""

import contextlib
import ctypes
import fcntl
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import IO

import psutil

from byways._client import script
from byways._client.connection import Connection
from byways._client.script import Launch
from byways.cluster.errors import UnsupportedError

OWN_PYTHON_NAMES = ("python", "python3", f"python3.{sys.version_info.minor}")

_STARTUP_FOLDER = str(Path(__file__).with_name("startup"))
# JAX refuses this as a platform, and prints it. Otherwise a Python that was missed would use CPUs.
_MISSED = "byways cannot reach this Python: start it as plain python3 and without -E -I or -S"
_CANNOT_EXECUTE = 126  # as in a shell
_PR_SET_CHILD_SUBREAPER = 36
_POLL_WALL_SECONDS = 0.05
_FORWARD_CTRL_C_AFTER_WALL_SECONDS = 1  # a terminal's has reached them all by itself
_LINGER_WALL_SECONDS = 2  # as for a `tee` to finish writing
_LINGER_AFTER_SIGNAL_WALL_SECONDS = 10  # a shell ends at once, while its Python saves

# The files in the command's folder. `sitecustomize.py` makes the last two.
_LAUNCH = "launch.json"
_LIFELINE = "lifeline"  # locked for as long as this process lives
_FLEET = "fleet"  # locked by the Python that is connected
_JOINED = "joined"
_STARTED = "started"
_CPU = "cpu"
_LIBTPU_INIT_ARGS = "libtpu_init_args"  # in the launch's folder, which lasts longer


def supervise(launch: Launch) -> int:
    """Returns the command's exit status."""
    if sys.platform == "linux":  # so that orphans stay among this process's children
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with (
        tempfile.TemporaryDirectory(prefix="byways-", dir=launch.temporary_folder) as name,
        Path(name, _LIFELINE).open("w") as lifeline,
    ):
        folder = Path(name)
        fcntl.lockf(lifeline, fcntl.LOCK_EX)
        (folder / _LAUNCH).write_text(launch.to_json())
        _write_pythons(folder / "bin")
        try:
            status = _Command(launch, _environment(folder)).wait()
        except OSError as error:
            print(f"byways: error: {launch.script.program}: {error.strerror}", file=sys.stderr)
            status = _CANNOT_EXECUTE
        finally:
            _kill_descendants()
        if status == 0 and not (folder / _JOINED).exists():
            _warn(f"Nothing used the fleet, since {_why_none_joined(folder)}")
        return status


def join(folder: str, main_module: str | None) -> None:
    """Gives a Python that the command has started all that a script gets."""
    launch = Launch.from_json(Path(folder, _LAUNCH).read_text())
    Path(folder, _JOINED).touch()
    if launch.temporary_folder is not None:
        with Path(launch.temporary_folder, _LIBTPU_INIT_ARGS).open("a") as file:
            print(os.environ.get("LIBTPU_INIT_ARGS", ""), file=file)
    threading.Thread(target=_die_with_supervisor, args=[folder], daemon=True).start()
    own = replace(
        launch.script, kind="module" if main_module else "file", program=main_module or ""
    )
    script.patch(own, _SoleConnection(launch, Path(folder, _FLEET).open("a")))  # noqa: SIM115
    if threading.current_thread() is threading.main_thread():
        script.begin(own)


def libtpu_init_args(temporary_folder: str) -> str:
    """Those of all the Pythons that joined."""
    path = Path(temporary_folder, _LIBTPU_INIT_ARGS)
    return path.read_text() if path.exists() else ""


class _SoleConnection(Connection):
    """Two programs at once would move one clock, in an order that depends on wall time."""

    def __init__(self, launch: Launch, lock: IO[str]) -> None:
        super().__init__(launch.endpoint)
        self._lock = lock

    def _connect(self) -> object:
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise UnsupportedError(
                "another of the launcher's Pythons is using the fleet, and one program drives all "
                "its hosts; start them one after the other, or give this one JAX_PLATFORMS=cpu"
            ) from None
        return super()._connect()


class _Command:
    """The running command, to whose processes signals are passed on, since a shell would not."""

    def __init__(self, launch: Launch, environment: dict[str, str]) -> None:
        self._signal: int | None = None
        self._forward_at_wall_seconds = float("inf")
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._receive)
        self._is_abandoned = threading.Event()
        if launch.lifeline is not None:
            threading.Thread(target=self._watch, args=[launch.lifeline], daemon=True).start()
        words = [launch.script.program, *launch.script.arguments]
        self._process = subprocess.Popen(words, env=environment)

    def wait(self) -> int:
        while self._process.poll() is None:
            if not self._pause():
                return 128 + signal.SIGKILL
        linger = _LINGER_AFTER_SIGNAL_WALL_SECONDS if self._signal else _LINGER_WALL_SECONDS
        deadline_wall_seconds = time.monotonic() + linger
        while (left := _descendants()) and self._pause():
            if time.monotonic() > deadline_wall_seconds:
                _warn(f"Ending {_name(left[0])}, which the launcher left running; `wait` for it")
                break
        status = self._process.returncode
        if status < 0 and self._signal is None:
            _warn(f"The command was ended by {signal.Signals(-status).name}")
        return status if status >= 0 else 128 - status

    def _pause(self) -> bool:
        """False once the `byways` command has gone."""
        if self._signal is not None and time.monotonic() >= self._forward_at_wall_seconds:
            self._forward_at_wall_seconds = float("inf")
            for process in _descendants():
                with contextlib.suppress(psutil.Error):
                    process.send_signal(self._signal)
        return not self._is_abandoned.wait(_POLL_WALL_SECONDS)

    def _receive(self, number: int, _: object) -> None:
        if number != self._signal:
            self._signal = number
            delay = _FORWARD_CTRL_C_AFTER_WALL_SECONDS if number == signal.SIGINT else 0
            self._forward_at_wall_seconds = time.monotonic() + delay

    def _watch(self, lifeline: int) -> None:
        os.read(lifeline, 1)
        self._is_abandoned.set()


def _write_pythons(folder: Path) -> None:
    folder.mkdir()
    for name in OWN_PYTHON_NAMES:
        (folder / name).write_text(
            "#!/bin/sh\n"
            f'export PYTHONPATH={shlex.quote(_STARTUP_FOLDER)}"${{PYTHONPATH:+:$PYTHONPATH}}"\n'
            f'exec {shlex.quote(sys.executable)} "$@"\n'
        )
        (folder / name).chmod(0o700)


def _environment(folder: Path) -> dict[str, str]:
    def with_first(entry: str, name: str) -> str:
        return os.pathsep.join(filter(None, [entry, os.environ.get(name)]))

    return {
        **os.environ,
        "PATH": with_first(str(folder / "bin"), "PATH"),
        "PYTHONPATH": with_first(_STARTUP_FOLDER, "PYTHONPATH"),
        "JAX_PLATFORMS": _MISSED,
        "TPU_SKIP_MDS_QUERY": "true",
        "BYWAYS_COMMAND_FOLDER": str(folder),
        "BYWAYS_PYTHON_PREFIX": sys.prefix,
    }


def _why_none_joined(folder: Path) -> str:
    if (folder / _CPU).exists():
        return "the launcher sets JAX_PLATFORMS=cpu; remove that"
    if (folder / _STARTED).exists():
        return "no Python that the launcher started imported JAX; a Python's own children get CPUs"
    return (
        "the launcher started no Python that Byways can reach; start it as plain `python3`, and "
        "not through a container, ssh, sudo or `env -i`"
    )


def _die_with_supervisor(folder: str) -> None:
    with contextlib.suppress(FileNotFoundError), Path(folder, _LIFELINE).open() as lifeline:
        fcntl.lockf(lifeline, fcntl.LOCK_SH)
    os.kill(os.getpid(), signal.SIGKILL)


def _descendants() -> list[psutil.Process]:
    living = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


def _kill_descendants() -> None:
    """More than once, since a shell may start another meanwhile."""
    deadline_wall_seconds = time.monotonic() + _LINGER_WALL_SECONDS
    while (left := _descendants()) and time.monotonic() < deadline_wall_seconds:
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(_POLL_WALL_SECONDS)


def _name(process: psutil.Process) -> str:
    try:
        return shlex.join(process.cmdline())[:200]
    except psutil.Error:
        return f"process {process.pid}"


def _warn(text: str) -> None:
    print(f"byways: warning: {text}", file=sys.stderr)
