"""`byways run`: a fleet for the length of one script."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from types import FrameType
from typing import NoReturn

import psutil
import structlog
from rich.console import Console

from byways._client.connection import Connection
from byways._client.script import Launch
from byways._launcher import terminal
from byways._launcher.ray_runtime import end_processes, joining_environment
from byways._launcher.service import FleetOptions, RunningFleet, running_fleet
from byways._report.text import describe_run
from byways.cluster.errors import FleetError
from byways.programs import graph
from byways.proxy.errors import RequestError

_BOOTSTRAP = "__import__('byways._client.script', fromlist=['main']).main()"
_POLL_WALL_SECONDS = 0.2
_FORWARD_AFTER_WALL_SECONDS = 1  # a terminal's Ctrl-C has reached the script by itself
_KILL_AFTER_WALL_SECONDS = 10
_DRAIN_WALL_SECONDS = 600
_HURRIED_DRAIN_WALL_SECONDS = 5

_log = structlog.get_logger()


@dataclass(frozen=True)
class Script:
    program: str
    is_module: bool
    arguments: tuple[str, ...]
    wall_clock: bool


class _Signals:
    """Aborts the start. After that it only counts, so that results are written and Ray ends."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self.abort = True
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self.receive)

    def receive(self, number: int, _: FrameType | None) -> None:
        self.received.append(number)
        if self.abort:
            self.abort = False
            raise KeyboardInterrupt


def run(script: Script, options: FleetOptions) -> int:
    """Returns the script's exit status."""
    environment = {**os.environ, "BYWAYS_SEED": str(options.config.seed)}  # before Ray changes it
    terminal.configure_logs(options.out)
    signals = _Signals()
    try:
        with (
            tempfile.TemporaryDirectory(prefix="byways-") as scratch,
            running_fleet(options) as fleet,
        ):
            environment |= {"BYWAYS_SCRATCH": scratch, **joining_environment()}
            signals.abort = False
            signal.signal(signal.SIGTERM, signals.receive)  # Ray has replaced it
            status = _run_with_restarts(script, fleet, environment, signals)
            fleet.server.wait_for_clients(_HURRIED_DRAIN_WALL_SECONDS)
            fleet.server.stop()
            hurried = bool(signals.received)
            summary = fleet.finish(
                status, _HURRIED_DRAIN_WALL_SECONDS if hurried else _DRAIN_WALL_SECONDS
            )
    except KeyboardInterrupt:
        return 128 + (signals.received or [signal.SIGINT])[0]
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    for part in describe_run(summary):
        console.print(part)
    if status == 0 and not summary["computations"] and not summary["transfers"]:
        _log.warning("The script ran nothing on the fleet. If it sets JAX_PLATFORMS, remove that")
    if summary["fleet_error"]:
        _log.error(summary["fleet_error"])
    _log.info(f"Results are in {options.out}; open report.html there")
    return status or int(bool(summary["fleet_error"]))


def become_tenant(script: Script, link: Connection, seed: int) -> NoReturn:
    """Replaces this process with the script. The service has the fleet and keeps the results."""
    os.execve(
        sys.executable, _command(script, link, None), {**os.environ, "BYWAYS_SEED": str(seed)}
    )


def _command(script: Script, link: Connection, lifeline: int | None) -> list[str]:
    fleet = link.target, link.tpu, link.slices, link.wish_json
    launch = Launch(*fleet, script.program, script.is_module, script.wall_clock, lifeline)
    return [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps(asdict(launch)), *script.arguments]


def _run_with_restarts(
    script: Script, fleet: RunningFleet, environment: Mapping[str, str], signals: _Signals
) -> int:
    """Only the multi-controller baseline restarts a script."""
    dispatcher, most = fleet.service.dispatcher, fleet.service.config.recovery.max_restarts
    for restarts in itertools.count():
        status = _run_script(script, fleet, environment, signals)
        if dispatcher.restart_cause is None or signals.received:
            break
        if restarts == most:
            _log.error(f"Giving up, since {dispatcher.restart_cause}; raise recovery.max_restarts")
            return 1
        _log.info(f"Restarting the script, since {dispatcher.restart_cause}")
        fleet.server.wait_for_clients(_HURRIED_DRAIN_WALL_SECONDS)
        try:
            dispatcher.ask(graph.Restart(dispatcher.new_id())).result()
        except (RequestError, FleetError) as error:
            _log.error(str(error))
            return 1
        dispatcher.restart_cause = None
    return status


def _run_script(
    script: Script, fleet: RunningFleet, environment: Mapping[str, str], signals: _Signals
) -> int:
    chosen, (lifeline, held_end) = fleet.service.config.fleet, os.pipe()
    command = _command(script, Connection(fleet.server.target, chosen.tpu, chosen.slices), lifeline)
    process = subprocess.Popen(command, env=environment, pass_fds=[lifeline])
    try:
        _watch(process, fleet, signals)
    finally:
        os.close(lifeline)
        os.close(held_end)
    if process.returncode < 0 and not (signals.received or fleet.service.dispatcher.restart_cause):
        _log.error(f"The script was ended by {signal.Signals(-process.returncode).name}")
    if process.returncode == -signal.SIGKILL and signals.received:
        return 128 + signals.received[0]
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _watch(process: subprocess.Popen[bytes], fleet: RunningFleet, signals: _Signals) -> None:
    recorder, signalled_wall_seconds, forwarded = fleet.service.recorder, None, False
    with terminal.progress() as show:
        while process.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_WALL_SECONDS)
            show(recorder.wall_seconds, recorder.clock_ns / 1e9, recorder.program_runs)
            if fleet.service.dispatcher.restart_cause is not None:
                process.kill()
            if not signals.received:
                continue
            signalled_wall_seconds = signalled_wall_seconds or time.monotonic()
            waited_wall_seconds = time.monotonic() - signalled_wall_seconds
            if len(signals.received) > 1 or waited_wall_seconds > _KILL_AFTER_WALL_SECONDS:
                with contextlib.suppress(psutil.Error):
                    end_processes(psutil.Process(process.pid).children(recursive=True))
                process.kill()
            elif waited_wall_seconds > _FORWARD_AFTER_WALL_SECONDS and not forwarded:
                forwarded = True
                process.send_signal(signals.received[0])
