"""`byways.start`: a fleet in a second process, since a proxy in the client's own would hang."""

import atexit
import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from byways._client import adaptations, connection
from byways._launcher import remote, terminal
from byways._launcher.service import FleetOptions, prepare_folder, running_fleet
from byways.cluster.config.fault_checks import check_faults
from byways.cluster.config.loader import Setting, load_config
from byways.cluster.config.schema import Config
from byways.cluster.errors import BywaysError, ConfigError, FleetError
from byways.cluster.slice_names import parse_slice

_BOOTSTRAP = "from byways._launcher.background import serve; serve()"
_STOP_WALL_SECONDS = 60
_DRAIN_WALL_SECONDS = 40
_ORIGIN = "byways.start"


@dataclass(frozen=True)
class Request:
    tpu: str | None
    slices: int | None
    config: str | os.PathLike[str] | None
    out: str | os.PathLike[str] | None
    shapes_only: bool


def start(request: Request) -> None:
    chosen = [("fleet.tpu", request.tpu), ("fleet.slices", request.slices)]
    file = None if request.config is None else Path(request.config)
    config = check_faults(
        load_config(file, [Setting(key, value, _ORIGIN) for key, value in chosen])
    )
    if not _servers and (link := connection.current()):
        _check_same_fleet(request, link)
        return
    if config.controller.mode == "multi":
        raise ConfigError("controller.mode is multi, which restarts scripts; use `byways run`")
    out = None if request.out is None else Path(request.out).absolute()
    options = FleetOptions(config, bool(request.shapes_only), out)
    if _servers and _servers[-1].options == options and _servers[-1].works():
        return
    if _servers:
        _servers[-1].stop()
    if out is not None:
        prepare_folder(out, "out")
    _servers.append(_Server(options))
    _adapt(_servers[-1].link)


def join(server: str, tpu: str | None, wish: remote.Wish) -> None:
    link, current = remote.tenant_connection(server, tpu, wish), connection.current()
    if current and (current.target, current.wish_json) == (link.target, link.wish_json):
        return
    if current:
        raise ConfigError("this process has another fleet already; start it again to be a tenant")
    link.client()  # waits in the queue
    _adapt(link)


def _adapt(link: connection.Connection) -> None:
    is_first = connection.current() is None
    adaptations.adapt_jax(link, import_now=True)
    if is_first:
        adaptations.adapt_libraries()
        adaptations.adapt_clocks(None)


def _check_same_fleet(request: Request, link: connection.Connection) -> None:
    tpu, slices = request.tpu or link.tpu, request.slices or link.slices
    if (parse_slice(tpu), slices) != (parse_slice(link.tpu), link.slices):
        raise ConfigError(
            f"byways.start asks for {slices} x {tpu}, but this process was given {link.slices} x "
            f"{link.tpu}; pass `byways run` --tpu {tpu} --slices {slices}, or run the script with "
            "python"
        )


class _Server:
    """It ends its fleet when it is sent a line, or when this process dies."""

    def __init__(self, options: FleetOptions) -> None:
        self.options = options
        answers, answer_end = os.pipe()
        settings = options.config.model_dump_json(), options.shapes_only, str(options.out or "")
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps([*settings, answer_end])],
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=[answer_end],
            start_new_session=True,  # interrupting a notebook's cell must not end its fleet
        )
        os.close(answer_end)
        self._answers = open(answers)  # noqa: SIM115
        chosen = options.config.fleet
        try:
            # The timeout applies in turn to Ray, to the slices and to their hosts.
            answer = self._answer(3 * options.config.ray.start_timeout_wall_seconds)
            if "target" not in answer:
                raise FleetError(answer.get("error", "the fleet did not start; see stderr"))
        except BaseException:
            self._end()
            raise
        self.link = connection.Connection(answer["target"], chosen.tpu, chosen.slices)
        atexit.register(self.stop)

    def stop(self) -> None:
        """Returns once the results are written and Ray has ended."""
        atexit.unregister(self.stop)
        if self.link.pid == os.getpid() and not self._answers.closed:
            self.works()  # every earlier request has arrived once this is answered
            self._end()

    def works(self) -> bool:
        try:
            return self.link.sleep(0) >= 0
        except RuntimeError:
            return False

    def _end(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.write(b"\n")
        if not self._answer(_STOP_WALL_SECONDS):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._answers.close()

    def _answer(self, timeout_wall_seconds: float) -> dict[str, str]:
        ready = select.select([self._answers], [], [], timeout_wall_seconds)[0]
        answer: dict[str, str] = json.loads((ready and self._answers.readline()) or "{}")
        return answer


_servers: list[_Server] = []  # the last is the one in use


def serve() -> None:
    config, shapes_only, out, answer_end = json.loads(sys.argv[1])
    folder = Path(out) if out else None
    options = FleetOptions(Config.model_validate_json(config), shapes_only, folder)
    os.set_inheritable(answer_end, False)
    terminal.configure_logs(folder)

    def answer(**fields: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(answer_end, json.dumps(fields).encode() + b"\n")

    try:
        with running_fleet(options) as fleet:
            answer(target=fleet.server.target)
            sys.stdin.readline()
            fleet.finish(None, _DRAIN_WALL_SECONDS)
    except BywaysError as error:
        answer(error=str(error))
        return
    answer(state="ended")
    # The client has yet to release its arrays, and would log an error for each if nobody answered.
    fleet.server.wait_for_clients(None)
    os._exit(0)
