"""A process that has imported a script's libraries, and forks a copy of itself for each run.

It has made Byways' patches, but has neither connected to a fleet nor run any of the user's code.
"""

import atexit
import contextlib
import faulthandler
import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection as Channel
from pathlib import Path
from typing import Any, NoReturn

from byways._client import connection, script
from byways._client.callers import installed_folders
from byways._client.file_watch import Boundary, watch_files
from byways._client.script import Launch

BOOTSTRAP = "__import__('byways._client.template', fromlist=['main']).main()"
DUMP_STACK = signal.SIGUSR2
CRASH_FILE = "crash.pickle"
IMPORTS_FILE = "imports.pickle"
STACK_FILE = "stack.txt"
WRITES_FILE = "writes.jsonl"

_PACKAGE_FOLDER = str(Path(__file__).parents[1])
_LAZY_PACKAGES = ("jax", "jaxlib", "numpy")


@dataclass(frozen=True)
class Import:
    """A library's module, and the variables that had been set by the time it was imported."""

    module: str
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Setup:
    """What a template is told once. With no `imports`, its runs note theirs."""

    launch: Launch
    imports: Sequence[Import] | None


@dataclass(frozen=True)
class Start:
    """What a template is told for each run. Its `launch.lifeline` travels as a descriptor."""

    launch: Launch
    environment: Mapping[str, str]
    working_folder: str
    output: Path
    notes: Path  # a folder for the files above
    boundary: Boundary | None


@dataclass(frozen=True)
class Frame:
    """A line of code that was running."""

    file: str
    line: int
    function: str
    source: str = ""


@dataclass(frozen=True)
class Crash:
    """The exception that ended a script, which may be a `SystemExit`."""

    type_name: str
    message: str
    frames: tuple[Frame, ...]  # the innermost is last


def main() -> None:
    """Returns only in a fork, once its script has ended, so that Python exits as usual."""
    requests = socket.socket(fileno=int(sys.argv[1]))
    setup: Setup = pickle.load(sys.stdin.buffer)
    first_environment = dict(os.environ)
    if setup.launch.script.kind == "command":
        _fork_commands(requests, first_environment)
        return
    script.prepare(setup.launch)
    link = connection.current()
    assert link is not None
    _import_ahead(setup.imports or (), link)
    link.pid = 0  # or a fork would be taken for one of the script's own children
    gc.freeze()  # or each fork's collections would copy every page
    requests.send(b"ready")
    start, lifeline = _serve(requests)

    _enter(start, first_environment)
    link.pid = os.getpid()
    link.endpoint = start.launch.endpoint
    crash_file = _create(start.notes / CRASH_FILE)
    if setup.imports is None:
        atexit.register(_ImportLog(link, _create(start.notes / IMPORTS_FILE)).write)
    if start.boundary is not None:
        watch_files(start.boundary, start.notes / WRITES_FILE)
    try:
        script.execute(replace(setup.launch, endpoint=link.endpoint, lifeline=lifeline))
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        os.write(crash_file, pickle.dumps(_crash_of(error)))
        raise


def _fork_commands(requests: socket.socket, first_environment: Mapping[str, str]) -> None:
    """A command starts its own Pythons, so nothing can be imported ahead."""
    requests.send(b"ready")
    start, lifeline = _serve(requests)
    _enter(start, first_environment)
    script.execute(replace(start.launch, lifeline=lifeline))


def _create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)


def _crash_of(error: BaseException) -> Crash:
    frames = (
        Frame(file=each.filename, line=each.lineno or 0, function=each.name, source=each.line or "")
        for each in traceback.extract_tb(error.__traceback__)
    )
    return Crash(type_name=type(error).__name__, message=str(error), frames=tuple(frames))


def _import_ahead(imports: Sequence[Import], link: Any) -> None:
    """Libraries read variables on import, so those that the script sets are set meanwhile."""

    def refuse() -> NoReturn:
        os._exit(1)  # an exception could be caught, and leave a library thinking it has no TPUs

    link._connect = refuse
    replaced: dict[str, str | None] = {}
    for entry in imports:
        if entry.module in sys.modules:
            continue
        for name, value in entry.environment.items():
            if os.environ.get(name) != value:
                replaced.setdefault(name, os.environ.get(name))
                os.environ[name] = value
        importlib.import_module(entry.module)
    for name, before in replaced.items():
        del os.environ[name]
        if before is not None:
            os.environ[name] = before
    del link._connect
    if threading.active_count() > 1:  # a fork would lack that thread
        os._exit(1)


def _serve(requests: socket.socket) -> tuple[Start, int]:
    """Forks for each request, and answers with the fork's id and then its exit status."""
    while descriptors := socket.recv_fds(requests, 1, 2)[1]:
        channel = Channel(descriptors[0])
        lifeline = descriptors[1]
        with contextlib.suppress(EOFError, OSError), channel:  # its launcher may be killed
            start: Start = channel.recv()
            sys.stdout.flush()
            if (pid := os.fork()) == 0:
                requests.close()
                return start, lifeline
            try:
                channel.send(pid)
            finally:
                _, status = os.waitpid(pid, 0)
            channel.send(os.waitstatus_to_exitcode(status))
        os.close(lifeline)
    os._exit(0)


def _enter(start: Start, first_environment: Mapping[str, str]) -> None:
    for name, value in start.environment.items():
        if first_environment.get(name) != value:
            os.environ[name] = value
    os.environ["JAX_BACKEND_TARGET"] = start.launch.endpoint.target
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_backend_target", start.launch.endpoint.target)
    if random := sys.modules.get("numpy.random"):
        random.seed()  # as in a new process
    os.chdir(start.working_folder)
    with start.output.open("ab") as output, open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    faulthandler.register(DUMP_STACK, _create(start.notes / STACK_FILE), all_threads=True)


class _ImportLog:
    """A finder that finds nothing, and writes down which libraries it was asked for.

    Once the script has used the fleet, an import might use it too. So from then on only the
    packages that load parts of themselves late are noted.
    """

    def __init__(self, link: Any, file: int) -> None:
        self._link = link
        self._file = file
        self._first_environment = dict(os.environ)
        self._imports: dict[str, Import] = {}
        self._is_early = True
        sys.meta_path.insert(0, self)
        link._connect = self._connect

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if self._is_early or name.partition(".")[0] in _LAZY_PACKAGES:
            changes = dict(os.environ.items() - self._first_environment.items())
            self._imports.setdefault(name, Import(module=name, environment=changes))

    def write(self) -> None:
        """Leaves out, for good, any that has yet to finish importing."""
        self._imports = {name: each for name, each in self._imports.items() if _is_library(name)}
        os.pwrite(self._file, pickle.dumps(tuple(self._imports.values())), 0)

    def _connect(self) -> Any:
        self._is_early = False
        self.write()
        del self._link._connect
        return self._link._connect()


def _is_library(name: str) -> bool:
    """Whether it and its packages are installed, and have finished importing."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None or getattr(spec, "_initializing", False):
        return False
    package = name.rpartition(".")[0]
    if package and not _is_library(package):
        return False
    place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    return is_library_file(place)


def is_library_file(path: str) -> bool:
    """Byways' examples count as the user's code."""
    examples = os.path.join(_PACKAGE_FOLDER, "examples")
    libraries = (*installed_folders(), os.path.join(_PACKAGE_FOLDER, ""))
    return path.startswith(libraries) and not path.startswith(examples)
