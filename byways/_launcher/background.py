"""`byways.start`: a fleet in a second process, since a server in the client's own would hang."""

import atexit
import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from byways._client import clocks, connection, patches
from byways._client.connection import Connection, Endpoint
from byways._launcher import remote, terminal
from byways._launcher.fleet import FleetOptions, running_fleet
from byways._report.folder import prepare_folder
from byways.cluster.config.fault_checks import check_faults
from byways.cluster.config.loader import Setting, load_config
from byways.cluster.errors import BywaysError, ConfigError, FleetError
from byways.cluster.slice_names import parse_slice
from byways.programs.compiler.client import hide_errors
from byways.programs.controller.pool import TenantRequest

_BOOTSTRAP = "from byways._launcher.background import keep_fleet; keep_fleet()"
_STOP_WALL_SECONDS = 60
_DRAIN_WALL_SECONDS = 40
_ORIGIN = "byways.start"
_OPTIONS = TypeAdapter(FleetOptions)


@dataclass(frozen=True)
class StartRequest:
    """The arguments of `byways.start`, for a fleet of this process's own."""

    tpu: str | None
    slices: int | None
    config: str | os.PathLike[str] | None
    out: str | os.PathLike[str] | None
    shapes_only: bool
    strict: bool
    embedded: bool


class _FleetProcess:
    """The process that keeps a fleet. It ends when it is sent a line, or when this one dies."""

    def __init__(self, options: FleetOptions) -> None:
        self.options = options
        answers, answer_end = os.pipe()
        arguments = [_OPTIONS.dump_json(options).decode(), str(answer_end)]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, *arguments],
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=[answer_end],
            start_new_session=True,  # interrupting a notebook's cell must not end its fleet
        )
        os.close(answer_end)
        self._answers = open(answers)  # noqa: SIM115
        try:
            # The timeout applies in turn to Ray, to the slices and to their hosts.
            answer = self._answer(3 * options.config.ray.start_timeout_wall_seconds)
            if "target" not in answer:
                raise FleetError(answer.get("error", "the fleet did not start; see stderr"))
        except BaseException:
            self._end()
            raise
        chosen = options.config.fleet
        self.link = Connection(
            Endpoint(
                answer["target"],
                tpu=chosen.tpu,
                slices=chosen.slices,
                shapes_only=options.shapes_only,
                out=str(options.out) if options.out else None,
            )
        )
        atexit.register(self.stop)

    def stop(self) -> None:
        """Returns once the results are written and Ray has ended."""
        atexit.unregister(self.stop)
        if self.link.pid == os.getpid() and not self._answers.closed:
            self.link.sync()
            hide_errors()
            self._end()

    def _end(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.write(b"\n")
        if not self._answer(_STOP_WALL_SECONDS):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._answers.close()

    def _answer(self, timeout_wall_seconds: float) -> dict[str, str]:
        ready, _, _ = select.select([self._answers], [], [], timeout_wall_seconds)
        line = self._answers.readline() if ready else ""
        answer: dict[str, str] = json.loads(line or "{}")
        return answer


_own_fleet: _FleetProcess | None = None


def start(request: StartRequest) -> None:
    global _own_fleet
    settings = [
        Setting("fleet.tpu", request.tpu, _ORIGIN),
        Setting("fleet.slices", request.slices, _ORIGIN),
    ]
    config = check_faults(load_config(_path(request.config), settings))
    if _own_fleet is None and (link := connection.current()):
        _check_same_fleet(request, link.endpoint)
        return
    if config.controller.mode == "multi":
        raise ConfigError("controller.mode is multi, which restarts scripts; use `byways run`")
    options = FleetOptions(
        config=config,
        shapes_only=request.shapes_only,
        strict=request.strict,
        embedded=request.embedded,
        out=_path(request.out),
    )
    if _own_fleet is not None:
        if _own_fleet.options == options and _own_fleet.link.sync():
            return
        _own_fleet.stop()
    if options.out is not None:
        options = replace(options, out=prepare_folder(options.out, "out"))
    _own_fleet = _FleetProcess(options)
    _use(_own_fleet.link)


def join(server: str, tpu: str | None, request: TenantRequest) -> None:
    endpoint = remote.tenant_endpoint(server, tpu, request)
    if current := connection.current():
        if current.endpoint == endpoint:
            return
        raise ConfigError("this process has another fleet already; start it again to be a tenant")
    link = Connection(endpoint)
    link.client()  # waits in the queue
    _use(link)


def keep_fleet() -> None:
    """The second process's whole life."""
    options = _OPTIONS.validate_json(sys.argv[1])
    answer_end = int(sys.argv[2])
    os.set_inheritable(answer_end, False)  # noqa: FBT003
    terminal.configure_logs(options.out)

    def answer(**fields: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(answer_end, json.dumps(fields).encode() + b"\n")

    try:
        with running_fleet(options) as fleet:
            answer(target=fleet.target)
            sys.stdin.readline()
            fleet.finish(None, _DRAIN_WALL_SECONDS)
    except BywaysError as error:
        answer(error=str(error))
    else:
        answer(state="ended")


def _path(given: str | os.PathLike[str] | None) -> Path | None:
    return None if given is None else Path(given).absolute()


def _use(link: Connection) -> None:
    is_first = connection.current() is None
    patches.use_fleet(link)
    import jax  # noqa: F401  (which applies the patches)

    if is_first:
        clocks.simulate_clocks(None)


def _check_same_fleet(request: StartRequest, given: Endpoint) -> None:
    tpu = request.tpu or given.tpu
    slices = request.slices or given.slices
    if parse_slice(tpu) != parse_slice(given.tpu) or slices != given.slices:
        raise ConfigError(
            f"byways.start asks for {slices} x {tpu}, but this process was given {given.slices} x "
            f"{given.tpu}; pass `byways run` --tpu {tpu} --slices {slices}, or run the script with "
            "python"
        )
