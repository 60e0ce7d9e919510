"""Runs the user's script as Python would, with the fleet as its backend."""

import atexit
import json
import os
import runpy
import signal
import sys
import threading
from dataclasses import asdict, dataclass
from types import TracebackType

from byways._client import clocks, connection, host_cpu, patches
from byways._client.callers import Callers
from byways._client.connection import Connection, Endpoint
from byways._client.threads import primitives, turns
from byways.cluster.errors import ConfigError

_BOOTSTRAP = "__import__('byways._client.script', fromlist=['main']).main()"


@dataclass(frozen=True)
class Script:
    """What the user asked to run."""

    program: str  # a file, or a module's name
    is_module: bool
    arguments: tuple[str, ...]
    wall_clock: bool
    host_time: bool = False

    def __post_init__(self) -> None:
        if self.wall_clock and self.host_time:
            raise ConfigError("--host-time needs the simulated clock; leave out --wall-clock")


@dataclass(frozen=True)
class Launch:
    """All that the script's process is told. The launcher holds the other end of `lifeline`."""

    endpoint: Endpoint
    script: Script
    lifeline: int | None

    def command(self) -> list[str]:
        return [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps(asdict(self))]

    @classmethod
    def from_command(cls) -> "Launch":
        fields = json.loads(sys.argv[1])
        return cls(Endpoint(**fields["endpoint"]), Script(**fields["script"]), fields["lifeline"])


def main() -> None:
    launch = Launch.from_command()
    prepare(launch)
    execute(launch)


def prepare(launch: Launch) -> None:
    """Makes the patches. It neither connects nor starts a thread, so that a fork may follow."""
    script = launch.script
    sys.argv[:] = [script.program, *script.arguments]
    if script.host_time:
        host_cpu.start_charging()
    patches.use_fleet(Connection(launch.endpoint))
    atexit.register(_send_last_requests)
    if not script.wall_clock:
        callers = Callers(script.program.split(".")[0] if script.is_module else "__main__")
        primitives.install(callers)
        clocks.simulate_clocks(callers)
    sys.excepthook = _print_without_own_frames
    if script.is_module:
        sys.path.insert(0, os.getcwd())
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(script.program)))


def execute(launch: Launch) -> None:
    script = launch.script
    if launch.lifeline is not None:
        os.set_inheritable(launch.lifeline, False)  # noqa: FBT003
        threading.Thread(target=_die_with_launcher, args=[launch.lifeline], daemon=True).start()
    if not script.wall_clock:
        turns.begin()
        host_cpu.begin()
    if script.is_module:
        runpy._run_module_as_main(script.program)  # type: ignore[attr-defined]
    else:
        _run_file(os.path.abspath(script.program))


def _send_last_requests() -> None:
    """Disconnecting would drop those that the controller has yet to read."""
    link = connection.current()
    if link and link.open_client is not None:
        link.sync()


def _run_file(path: str) -> None:
    """Unlike `runpy.run_path`, this leaves the script as `__main__` for its threads and atexit."""
    namespace = vars(sys.modules["__main__"])
    namespace["__file__"] = path
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, namespace)


def _die_with_launcher(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.kill(os.getpid(), signal.SIGKILL)


def _print_without_own_frames(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    own = ("<string>", "<frozen runpy>", __file__)
    while trace is not None and trace.tb_frame.f_code.co_filename in own:
        trace = trace.tb_next
    sys.__excepthook__(kind, error.with_traceback(trace), trace)
