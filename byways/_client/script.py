"""Runs the user's script as Python would, with the fleet as its backend."""

import atexit
import json
import os
import runpy
import signal
import sys
import threading
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from types import TracebackType
from typing import Literal

from byways._client import clocks, connection, host_cpu, patches
from byways._client.callers import Callers, module_of
from byways._client.connection import Connection, Endpoint
from byways._client.threads import primitives, turns
from byways.cluster.errors import ConfigError

_BOOTSTRAP = "__import__('byways._client.script', fromlist=['main']).main()"
_PACKAGE_PARENT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Script:
    """What the user asked to run."""

    program: str  # a file, a module's name, the code of `python -c`, or a command's first word
    kind: Literal["file", "module", "code", "command"]
    arguments: tuple[str, ...]
    wall_clock: bool = False
    host_time: bool = False
    assignments: tuple[str, ...] = ()  # to variables, as NAME=VALUE
    python: str | None = None  # the default is the one that runs Byways
    python_options: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.wall_clock and self.host_time:
            raise ConfigError("--host-time needs the simulated clock; leave out --wall-clock")

    @property
    def name(self) -> str:
        """For lists of runs and tenants."""
        if self.kind == "command":
            return " ".join([os.path.basename(self.program), *self.arguments[:1]])
        return "python -c" if self.kind == "code" else self.program

    def python_command(self, code: str) -> list[str]:
        python = self.python or sys.executable
        return [python, *self.python_options, "-P", "-c", code]

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """A new PYTHONPATH still leads to Byways, if the inherited one did."""
        assigned = dict(assignment.split("=", 1) for assignment in self.assignments)
        old_path = inherited.get("PYTHONPATH", "").split(os.pathsep)
        is_on_path = any(entry and Path(entry).absolute() == _PACKAGE_PARENT for entry in old_path)
        if "PYTHONPATH" in assigned and is_on_path:
            assigned["PYTHONPATH"] += f"{os.pathsep}{_PACKAGE_PARENT}"
        return {**inherited, **assigned}


@dataclass(frozen=True)
class Launch:
    """All that the script's process is told. The launcher holds the other end of `lifeline`."""

    endpoint: Endpoint
    script: Script
    lifeline: int | None
    temporary_folder: str | None = None  # which the launcher removes, however the script ends

    def command(self) -> list[str]:
        return [*self.script.python_command(_BOOTSTRAP), self.to_json()]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Launch":
        fields = json.loads(text)
        fields["endpoint"] = Endpoint(**fields["endpoint"])
        fields["script"] = Script(**fields["script"])
        return cls(**fields)


def main() -> None:
    launch = Launch.from_json(sys.argv[1])
    prepare(launch)
    execute(launch)


def prepare(launch: Launch) -> None:
    """It neither connects nor starts a thread, so that a fork may follow."""
    script = launch.script
    if script.kind == "command":
        return
    sys.argv[:] = ["-c" if script.kind == "code" else script.program, *script.arguments]
    patch(script, Connection(launch.endpoint))
    sys.excepthook = _print_without_own_frames
    if not {"-I", "-P"} & set(script.python_options):
        sys.path.insert(0, _first_import_folder(script))


def patch(script: Script, link: Connection) -> None:
    """Gives this process the fleet, and the script's code its simulated clocks and threads."""
    if script.host_time:
        host_cpu.start_charging()
    patches.use_fleet(link)
    atexit.register(_send_last_requests)
    if not script.wall_clock:
        callers = Callers(script.program.split(".")[0] if script.kind == "module" else "__main__")
        primitives.install(callers)
        clocks.simulate_clocks(callers)


def begin(script: Script) -> None:
    """The script starts now, on this thread."""
    if not script.wall_clock:
        turns.begin()
        host_cpu.begin()


def execute(launch: Launch) -> None:
    script = launch.script
    if script.kind == "command":
        from byways._client import command  # which imports this module

        sys.exit(command.supervise(launch))
    if launch.lifeline is not None:
        os.set_inheritable(launch.lifeline, False)  # noqa: FBT003
        threading.Thread(target=_die_with_launcher, args=[launch.lifeline], daemon=True).start()
    begin(script)
    if script.kind == "module":
        runpy._run_module_as_main(script.program)  # type: ignore[attr-defined]
    elif script.kind == "code":
        code = compile(script.program, "<string>", "exec", dont_inherit=True)
        exec(code, vars(sys.modules["__main__"]))
    else:
        _run_file(os.path.abspath(script.program))


def _first_import_folder(script: Script) -> str:
    if script.kind == "file":
        return os.path.dirname(os.path.realpath(script.program))
    return os.getcwd() if script.kind == "module" else ""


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
    if trace is not None and trace.tb_frame.f_code.co_filename == "<string>":  # the bootstrap
        trace = trace.tb_next
    own = ("<frozen runpy>", __file__)
    while trace is not None and trace.tb_frame.f_code.co_filename in own:
        trace = trace.tb_next
    if kind.__name__ == "JaxRuntimeError":  # the fleet's answer, and no bug in Byways' wrappers
        trace = _without_wrappers(trace)
    sys.__excepthook__(kind, error.with_traceback(trace), trace)


def _without_wrappers(trace: TracebackType | None) -> TracebackType | None:
    if trace is None:
        return None
    rest = _without_wrappers(trace.tb_next)
    if module_of(trace.tb_frame).startswith(("byways._client.", "byways.programs.compiler.")):
        return rest
    return TracebackType(rest, trace.tb_frame, trace.tb_lasti, trace.tb_lineno)
