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
from byways._launcher import terminal
from byways._launcher.service import FleetOptions, prepare_folder, running_fleet
from byways.cluster.config import Config
from byways.cluster.config_loader import Setting, load_config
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


@dataclass(frozen=True)
class _Started:
    options: FleetOptions
    process: subprocess.Popen[str]


_started: _Started | None = None


def start(request: Request) -> None:
    global _started
    chosen = [("fleet.tpu", request.tpu), ("fleet.slices", request.slices)]
    file = None if request.config is None else Path(request.config)
    config = load_config(file, [Setting(key, value, _ORIGIN) for key, value in chosen])
    if _started is None and (link := connection.current()):
        _check_same_fleet(request, link)
        return
    out = None if request.out is None else Path(request.out).absolute()
    options = FleetOptions(config, bool(request.shapes_only), out)
    if _started and _started.options == options and _started.process.poll() is None:
        return
    if _started:
        _stop(_started.process)
    if out is not None:
        prepare_folder(out, "out")
    process, target = _spawn(options)
    _started = _Started(options, process)
    import jax  # noqa: F401  (so that it is adapted now, and not once for each fleet)

    adaptations.adapt_jax(connection.Connection(target, config.fleet.tpu, config.fleet.slices))


def _check_same_fleet(request: Request, link: connection.Connection) -> None:
    tpu, slices = request.tpu or link.tpu, request.slices or link.slices
    if (parse_slice(tpu), slices) != (parse_slice(link.tpu), link.slices):
        raise ConfigError(
            f"byways.start asks for {slices} x {tpu}, but `byways run` has started {link.slices} x "
            f"{link.tpu}; pass it --tpu {tpu} --slices {slices}, or run the script with python"
        )


def _spawn(options: FleetOptions) -> tuple[subprocess.Popen[str], str]:
    """The server ends when its input closes, as it does however this process ends."""
    answers, answer_end = os.pipe()
    settings = options.config.model_dump_json(), options.shapes_only, str(options.out or "")
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps([*settings, answer_end])],
        stdin=subprocess.PIPE,
        text=True,
        pass_fds=[answer_end],
        start_new_session=True,  # interrupting a notebook's cell must not end its fleet
    )
    os.close(answer_end)
    atexit.register(_stop, process)
    timeout_wall_seconds = 3 * options.config.ray.start_timeout_wall_seconds  # Ray, slices, hosts
    with open(answers) as file:
        ready = select.select([file], [], [], timeout_wall_seconds)[0]
        answer = json.loads((ready and file.readline()) or "{}")
    if "target" not in answer:
        _stop(process)
        raise FleetError(answer.get("error", "the fleet did not start; see its output on stderr"))
    return process, answer["target"]


def _stop(process: subprocess.Popen[str]) -> None:
    try:
        process.communicate(
            "\n" if process.stdin and not process.stdin.closed else None, _STOP_WALL_SECONDS
        )
    except subprocess.TimeoutExpired:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def serve() -> None:
    config, shapes_only, out, answer_end = json.loads(sys.argv[1])
    options = FleetOptions(
        Config.model_validate_json(config), shapes_only, Path(out) if out else None
    )
    os.set_inheritable(answer_end, False)
    terminal.configure_logs(options.out)
    with open(answer_end, "w", buffering=1) as answers:
        try:
            with running_fleet(options) as fleet:
                print(json.dumps({"target": fleet.server.target}), file=answers)
                sys.stdin.readline()
                fleet.finish(None, _DRAIN_WALL_SECONDS)
        except BywaysError as error:
            print(json.dumps({"error": str(error)}), file=answers)
