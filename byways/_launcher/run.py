"""`byways run`: a fleet for the length of one script."""

import contextlib
import functools
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NoReturn, Protocol

import psutil
import structlog
from rich.console import Console

from byways._client.command import libtpu_init_args
from byways._client.connection import Endpoint
from byways._client.script import Launch, Script
from byways._launcher import crash_watch, terminal
from byways._launcher.fleet import FleetOptions, OnPage, RunningFleet, StartingFleet, starting_fleet
from byways._launcher.ray_runtime import end_processes, joining_environment
from byways._launcher.working_folder import is_ray_job
from byways._report.text import describe_run
from byways.cluster.errors import FleetError
from byways.programs import start_gate

_POLL_WALL_SECONDS = 0.1
_FORWARD_AFTER_WALL_SECONDS = 1  # a terminal's Ctrl-C has reached the script by itself
_DISCONNECT_WALL_SECONDS = 5
_DRAIN_AFTER_CRASH_WALL_SECONDS = 0.5

_log = structlog.get_logger()


class ScriptProcess(Protocol):
    """The part of `subprocess.Popen` that the launcher uses."""

    pid: int
    returncode: int | Any

    def poll(self) -> int | None: ...

    def wait(self, timeout: float) -> int: ...

    def send_signal(self, number: int, /) -> None: ...

    def kill(self) -> None: ...


StartScript = Callable[[Launch, Mapping[str, str]], ScriptProcess]


def _start_afresh(launch: Launch, environment: Mapping[str, str]) -> ScriptProcess:
    assert launch.lifeline is not None
    return subprocess.Popen(launch.command(), env=environment, pass_fds=[launch.lifeline])


class _Signals:
    """Notes the signals that ask the run to end, and says how long each part of ending may take.

    While the fleet starts, a signal aborts that. Later ones are only noted, so that the results
    are written and Ray ends.
    """

    def __init__(self) -> None:
        self.received: list[int] = []
        self.aborts = True
        self.first_wall_seconds = 0.0
        self.listen()

    def listen(self) -> None:
        signal.signal(signal.SIGINT, self._receive)
        signal.signal(signal.SIGTERM, self._receive)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal.SIGHUP, self._receive)

    @property
    def script_grace_wall_seconds(self) -> float:
        if len(self.received) > 1:
            return 0
        return 0.5 if self._is_job_stopped else 10

    @property
    def drain_wall_seconds(self) -> float:
        if not self.received:
            return 600
        return 0.7 if self._is_job_stopped else 5

    @property
    def _is_job_stopped(self) -> bool:
        """`ray job stop` kills this process 3 s after its SIGTERM."""
        return signal.SIGTERM in self.received and is_ray_job()

    def _receive(self, number: int, _: FrameType | None) -> None:
        self.received.append(number)
        self.first_wall_seconds = self.first_wall_seconds or time.monotonic()
        if self.aborts:
            self.aborts = False
            raise KeyboardInterrupt


def run(
    script: Script,
    options: FleetOptions,
    *,
    start_script: StartScript = _start_afresh,
    on_page: OnPage | None = None,
) -> int:
    """Returns the script's exit status. Sweeps and hunts pass a quicker `start_script`."""
    terminal.configure_logs(options.out)
    signals = _Signals()
    script_run = _ScriptRun(script, options, start_script, signals)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="byways-", ignore_cleanup_errors=True) as folder,
            terminal.showing_progress(script_run.progress),
            starting_fleet(options) as starting,
            contextlib.closing(script_run),
        ):
            fleet = script_run.begin(starting, folder, on_page)
            if options.embedded:
                crash_watch.on_crash(functools.partial(_save_after_crash, fleet, folder))
            status = script_run.wait(fleet)
            if not signals.received:
                fleet.call("wait_for_clients", _DISCONNECT_WALL_SECONDS)
            summary = fleet.finish(status, signals.drain_wall_seconds)
    except KeyboardInterrupt:
        return 128 + (signals.received or [signal.SIGINT])[0]
    _print_ending(summary, status, script)
    is_case = on_page is not None  # of a sweep, which moves the results and says where
    if not (fleet.recorder.write_error or is_case):
        _log.info(f"Results are in {options.out}; open report.html there")
    return status or (1 if summary["fleet_error"] or fleet.recorder.write_error else 0)


def become_tenant(script: Script, endpoint: Endpoint, seed: int) -> NoReturn:
    """Replaces this process with the script. The service has the fleet and keeps the results."""
    command = Launch(endpoint=endpoint, script=script, lifeline=None).command()
    os.execve(command[0], command, script.environment({**os.environ, "BYWAYS_SEED": str(seed)}))


def _save_after_crash(fleet: RunningFleet, temporary_folder: str, kind: str) -> None:
    fleet.error = (
        f"the embedded fleet crashed in native code, such as XLA ({kind}); without --embedded, "
        "each host is a process of its own"
    )
    _log.error(fleet.error)
    fleet.finish(None, _DRAIN_AFTER_CRASH_WALL_SECONDS)
    if fleet.options.out and not fleet.recorder.write_error:
        _log.info(f"Results up to then are in {fleet.options.out}")
    shutil.rmtree(temporary_folder, ignore_errors=True)


def _print_ending(summary: Mapping[str, Any], status: int, script: Script) -> None:
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    for part in describe_run(summary):
        console.print(part)
    if status == 0 and not summary["computations"] and not summary["transfers"]:
        if script.kind == "command":  # which has said why, if it knows
            _log.warning("The command ran nothing on the fleet")
        else:
            _log.warning(
                "The script ran nothing on the fleet. If it sets JAX_PLATFORMS, remove that. "
                "If it starts the Python that trains, run that one: a script's children get CPUs"
            )
    if summary["fleet_error"]:
        _log.error(summary["fleet_error"])


class _ScriptRun:
    """The script's process, from before its fleet is ready until its last restart has ended."""

    def __init__(
        self, script: Script, options: FleetOptions, start_script: StartScript, signals: _Signals
    ) -> None:
        self._script = script
        self._options = options
        self._start_script = start_script
        self._signals = signals
        # Before Ray changes it.
        self._environment = script.environment(
            {**os.environ, "BYWAYS_SEED": str(options.config.seed)}
        )
        self._temporary_folder: str | None = None
        self._fleet: RunningFleet | None = None
        self._process: ScriptProcess | None = None
        self._lifeline: tuple[int, ...] = ()  # a pipe, whose closing ends the script
        self._stage: str | None = "loading Byways" if options.embedded else "starting Ray"

    def progress(self) -> terminal.Progress:
        if (fleet := self._fleet) is None:
            return terminal.Progress(self._stage or "")
        return terminal.Progress(
            activity=self._stage or fleet.activity,
            simulated_seconds=fleet.recorder.clock_ns / 1e9,
            program_runs=fleet.recorder.program_runs,
        )

    def begin(self, starting: StartingFleet, folder: str, on_page: OnPage | None) -> RunningFleet:
        """The script runs while the actors start, up to its first use of a device."""
        self._signals.listen()  # Ray has replaced a handler
        self._stage = "starting the controller and the hosts"
        self._temporary_folder = folder
        os.mkdir(scratch := os.path.join(folder, "scratch"))
        self._environment |= {"BYWAYS_SCRATCH": scratch, **start_gate.environment(folder)}
        if not self._options.embedded:
            self._environment |= joining_environment()
        with start_gate.closed(folder):
            try:
                self._start(starting.target)
                self._fleet = starting.await_ready(on_page=on_page)
            except BaseException:
                self.close()  # or it would go on, and fail to connect
                raise
            self._signals.aborts = False
        self._stage = None
        return self._fleet

    def wait(self, fleet: RunningFleet) -> int:
        """Returns the script's exit status."""
        status = self._wait_with_restarts(fleet)
        self._stage = "finishing the timeline and writing the results"
        assert self._temporary_folder is not None
        exported = libtpu_init_args(self._temporary_folder)
        fleet.recorder.libtpu_init_args = exported or self._environment.get("LIBTPU_INIT_ARGS", "")
        return status

    def close(self) -> None:
        if self._process is not None and self._process.poll() is None:
            _kill_with_children(self._process)
        ends, self._lifeline = self._lifeline, ()
        for end in ends:
            os.close(end)

    def _wait_with_restarts(self, fleet: RunningFleet) -> int:
        """Only the multi-controller baseline restarts a script."""
        for restarts in itertools.count():
            status = self._wait_once(fleet)
            if fleet.restart_cause is None or self._signals.received:
                break
            if restarts == self._options.config.recovery.max_restarts:
                _log.error(f"Giving up, since {fleet.restart_cause}; raise recovery.max_restarts")
                return 1
            _log.info(f"Restarting the script, since {fleet.restart_cause}")
            try:
                fleet.await_restart(_DISCONNECT_WALL_SECONDS)
            except FleetError as error:
                _log.error(str(error))
                return 1
            self._start(fleet.target)
        return status

    def _start(self, target: str) -> None:
        chosen = self._options.config.fleet
        endpoint = Endpoint(
            target=target,
            tpu=chosen.tpu,
            slices=chosen.slices,
            shapes_only=self._options.shapes_only,
            out=str(self._options.out) if self._options.out else None,
        )
        self._lifeline = os.pipe()
        launch = Launch(
            endpoint=endpoint,
            script=self._script,
            lifeline=self._lifeline[0],
            temporary_folder=self._temporary_folder,
        )
        self._process = self._start_script(launch, self._environment)

    def _wait_once(self, fleet: RunningFleet) -> int:
        process = self._process
        assert process is not None
        received = self._signals.received
        _watch(process, fleet, self._signals)
        self.close()
        if process.returncode < 0 and not (received or fleet.restart_cause):
            _log.error(f"The script was ended by {signal.Signals(-process.returncode).name}")
        if process.returncode == -signal.SIGKILL and received:
            return 128 + received[0]
        return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _watch(process: ScriptProcess, fleet: RunningFleet, signals: _Signals) -> None:
    is_forwarded = False
    while process.poll() is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_WALL_SECONDS)
        if fleet.restart_cause is not None:
            _kill_with_children(process)
        elif signals.received:
            waited_wall_seconds = time.monotonic() - signals.first_wall_seconds
            if waited_wall_seconds > signals.script_grace_wall_seconds:
                _kill_with_children(process)
            elif waited_wall_seconds > _FORWARD_AFTER_WALL_SECONDS and not is_forwarded:
                is_forwarded = True
                process.send_signal(signals.received[0])


def _kill_with_children(process: ScriptProcess) -> None:
    children = []
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    end_processes(children)
