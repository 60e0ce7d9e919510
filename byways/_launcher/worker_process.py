"""A process that runs one case after another, and pays for imports only once.

For each case it forks a launcher with an embedded fleet, whose script is forked from a template.
Both end with the case, so nothing carries over but the cache of compiled programs.
"""

import contextlib
import gc
import importlib
import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection as Channel
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any, NoReturn

import psutil

from byways._client import template
from byways._client.connection import Endpoint
from byways._client.file_watch import read_writes
from byways._client.script import Launch
from byways._client.template import Crash, Setup
from byways._launcher import run as launcher
from byways._launcher.ray_runtime import end_processes
from byways._launcher.script_template import Starter, Template
from byways._launcher.warm_worker import Case, Outcome
from byways._launcher.watchdog import (
    CHECK_EVERY_WALL_SECONDS,
    HangWatch,
    Limits,
    ProgressWatch,
    Stop,
)
from byways._launcher.workspace import Workspace, with_absolute_cache
from byways._report.folder import prepare_folder
from byways.cluster.errors import BywaysError, FleetError
from byways.programs.compiler.client import hide_warnings
from byways.programs.journal import HostCpu, JournalPage
from byways.programs.timeline.events import Event

_FLEET_MODULES = (
    "byways._report.recorder",
    "byways.actors.embedded",
    "byways.actors.fleet",
    "byways.programs.compiler.cpu_runtime",
    "byways.programs.protocol.server",
)
_OUTPUT_TAIL_BYTES = 64 * 2**10
_DUMP_WALL_SECONDS = 0.2
_CHECKS_OF_THE_CLOCK = 6  # the last of a silence, which is always longer


def main() -> None:
    driver = Channel(int(sys.argv[1]))
    root = tempfile.mkdtemp(
        prefix="byways-", dir=sys.argv[2] if os.path.isdir(sys.argv[2]) else None
    )
    worker = _Worker(driver, Path(root))
    try:
        while True:
            driver.send(worker.run(driver.recv()))
    except (EOFError, ConnectionError):  # the driver has finished
        pass
    except Exception:
        traceback.print_exc()
    finally:
        worker.end_run()
        shutil.rmtree(root, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


@dataclass(frozen=True)
class _News:
    """What a launcher tells its worker as the run goes on. At its end, it sends `modules`."""

    events: Sequence[Event] = ()
    has_entries: bool = True  # other than of the script's CPU time, which a loop of retries has too
    clock_ns: int = 0
    fleet_error: str | None = None
    modules: Sequence[str] = ()


class _Listener:
    """Gathers one run's news, and says when to give it up."""

    def __init__(self, limits: Limits | None) -> None:
        self.progress = ProgressWatch(limits or Limits())
        self.silence = HangWatch(limits or Limits())
        self.stop: Stop | None = None
        self.clock_ns = 0
        self.modules: Sequence[str] = ()
        self._is_watching = limits is not None
        self._error: str | None = None
        self._checked_wall_seconds = time.monotonic()
        self._clocks_ns: deque[int] = deque(maxlen=_CHECKS_OF_THE_CLOCK)

    @property
    def fleet_error(self) -> str | None:
        if self.stop is not None:
            return None
        return self._error if self.modules else "the fleet's process ended early"

    def take(self, news: _News) -> None:
        self.clock_ns = max(self.clock_ns, news.clock_ns)
        self.modules = news.modules
        self._error = self._error or news.fleet_error
        if news.has_entries:
            self.silence.note_news()
            self._checked_wall_seconds = time.monotonic()
            self.stop = self.progress.add(news.events)

    def check(self, launcher: psutil.Process, scripts: Template) -> None:
        is_due = time.monotonic() - self._checked_wall_seconds >= CHECK_EVERY_WALL_SECONDS
        if self._is_watching and is_due and self.stop is None:
            self._checked_wall_seconds = time.monotonic()
            self._clocks_ns.append(self.clock_ns)
            is_moving = self._clocks_ns[0] < self.clock_ns
            if self.silence.has_hung(launcher, scripts.scripts()):
                self.stop = self.progress.name_silence(self.clock_ns, is_clock_moving=is_moving)


class _Worker:
    """Holds what is worth keeping between cases. It has one thread, so that it can fork."""

    def __init__(self, driver: Channel, root: Path) -> None:
        self._driver = driver
        self._root = root
        self._notes = root / "notes"
        self._environment = dict(os.environ)
        self._template: Template | None = None
        self._template_key: object = None
        self._workspace: Workspace | None = None
        self._launcher: psutil.Process | None = None
        self._wanted_modules: Sequence[str] = _FLEET_MODULES

    def run(self, case: Case) -> Outcome:
        shutil.rmtree(self._notes, ignore_errors=True)
        self._notes.mkdir()
        if case.limits is not None:
            self._workspace = self._workspace or Workspace(self._root / "private", Path.cwd())
            case = replace(case, script=self._workspace.relocated(case.script))
        starter = self._starter(case)
        started_wall_seconds = time.monotonic()
        news, their_end = Pipe(duplex=False)
        if (pid := os.fork()) == 0:
            self._driver.close()
            self._launch(case, starter, their_end)
        their_end.close()
        self._launcher = psutil.Process(pid)
        listener = _Listener(case.limits)
        with news:
            self._follow(news, listener, starter.template)
        self._wanted_modules = listener.modules
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        self._launcher = None
        outcome = Outcome(
            events=listener.progress.events,
            clock_ns=listener.clock_ns,
            stop=listener.stop,
            fleet_error=listener.fleet_error,
            longest_blocked_wall_seconds=listener.silence.longest_blocked_wall_seconds,
            exit_status=status if status >= 0 else 128 - status,
            wall_seconds=time.monotonic() - started_wall_seconds,
            imports=_unpickled(self._notes / template.IMPORTS_FILE) or case.imports or (),
        )
        return self._with_files(outcome) if case.limits is None else self._with_notes(outcome)

    def end_run(self) -> None:
        """Kills the launcher and the script, if they are running."""
        if self._launcher is not None and self._template is not None:
            with contextlib.suppress(psutil.Error):
                self._launcher.kill()
            end_processes(self._template.scripts())
            if self._workspace and sys.exception():  # no outcome will follow
                self._workspace.reset(read_writes(self._notes / template.WRITES_FILE))

    def _starter(self, case: Case) -> Starter:
        workspace = self._workspace if case.limits is not None else None
        folder = str(workspace.working_folder) if workspace else os.getcwd()
        if workspace:
            self._environment |= workspace.environment
        return Starter(
            template=self._template_for(case, folder),
            working_folder=folder,
            output=self._notes / ("script.txt" if workspace else "output.txt"),
            notes=self._notes,
            boundary=workspace.boundary(marks_timeline=True) if workspace else None,
            keeps_output=workspace is None,
        )

    def _template_for(self, case: Case, folder: str) -> Template:
        chosen = case.options.config.fleet
        endpoint = Endpoint(
            target="", tpu=chosen.tpu, slices=chosen.slices, shapes_only=case.options.shapes_only
        )
        launch = Launch(endpoint=endpoint, script=case.script, lifeline=None)
        key = (case.script, case.options.shapes_only, case.imports)
        if self._template is not None and key == self._template_key:
            self._import_wanted_modules()
            return self._template
        for imports in (case.imports, ()):
            if self._template is not None:
                self._template.stop()
            self._template = Template(Setup(launch, imports), folder, self._environment)
            self._import_wanted_modules()  # meanwhile
            if self._template.await_ready():
                self._template_key = key
                return self._template
        raise FleetError("Python could not start the script")

    def _import_wanted_modules(self) -> None:
        """Those that the last launcher went on to import. Scripts must not inherit their traces."""
        if wanted := [name for name in self._wanted_modules if name not in sys.modules]:
            os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="true")
            hide_warnings()
            for name in wanted:
                with contextlib.suppress(ImportError):  # some are made by others
                    importlib.import_module(name)
            _fill_lazy_tables()
            gc.freeze()  # or each fork's collections would copy every page
        self._wanted_modules = ()
        os.environ.clear()
        os.environ.update(self._environment)

    def _launch(self, case: Case, starter: Starter, worker: Channel) -> NoReturn:
        """The whole life of a forked launcher."""

        def tell(page: JournalPage) -> None:
            if case.limits is not None:
                news = _News(
                    events=[entry for entry in page.entries if isinstance(entry, Event)],
                    has_entries=any(not isinstance(each, HostCpu) for each in page.entries),
                    clock_ns=page.clock_ns,
                    fleet_error=page.fleet_error,
                )
                worker.send(news)

        status = 1
        try:
            with (self._notes / "output.txt").open("ab") as output:
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
            options = replace(with_absolute_cache(case.options), embedded=True)
            if case.limits is None:
                options = replace(options, out=prepare_folder(self._notes / "out", "--out"))
                tempfile.tempdir = str(self._notes)  # which goes even if this process is killed
            else:
                tempfile.tempdir = None  # so that the workspace's TMPDIR is read
            os.chdir(starter.working_folder)
            packages = {*sys.modules, *sys.stdlib_module_names}
            status = launcher.run(case.script, options, start_script=starter, on_page=tell)
            worker.send(_News(modules=_new_modules(packages)))
        except BywaysError as error:
            print(f"byways: error: {error}", file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stderr.flush()
            os._exit(status)

    def _follow(self, launcher_news: Channel, listener: "_Listener", scripts: Template) -> None:
        """Returns once the launcher has ended, or has been killed."""
        assert self._launcher is not None
        while listener.stop is None:
            ready = wait([launcher_news, self._driver], CHECK_EVERY_WALL_SECONDS)
            if self._driver in ready:
                raise EOFError
            try:
                if ready:
                    listener.take(launcher_news.recv())
            except (EOFError, OSError):
                return
            listener.check(self._launcher, scripts)
        self._dump_stack(scripts)
        self.end_run()

    def _dump_stack(self, scripts: Template) -> None:
        stack = self._notes / template.STACK_FILE
        with contextlib.suppress(psutil.Error, IndexError, OSError):
            scripts.scripts()[0].send_signal(template.DUMP_STACK)
            for _ in range(25):
                time.sleep(_DUMP_WALL_SECONDS)
                if stack.stat().st_size:
                    break

    def _with_files(self, outcome: Outcome) -> Outcome:
        paths = [*(self._notes / "out").glob("*"), self._notes / "output.txt"]
        files = {path.name: path.read_bytes() for path in paths if path.is_file()}
        return replace(outcome, files=files)

    def _with_notes(self, outcome: Outcome) -> Outcome:
        assert self._workspace is not None
        copy = str(self._workspace.working_folder)

        def tail(name: str) -> str:
            return _tail(self._notes / name).replace(copy, os.getcwd())

        crash: Crash | None = _unpickled(self._notes / template.CRASH_FILE)
        if crash is not None:
            frames = (replace(f, file=f.file.replace(copy, os.getcwd())) for f in crash.frames)
            crash = replace(crash, message=crash.message.replace(copy, "."), frames=tuple(frames))
        return replace(
            outcome,
            crash=crash,
            output=tail("script.txt"),
            stack=tail(template.STACK_FILE),
            launcher_output=tail("output.txt"),
            footprint=self._workspace.reset(read_writes(self._notes / template.WRITES_FILE)),
        )


def _fill_lazy_tables() -> None:
    """Each launcher would search jaxlib for the protocol, and hash Byways' source."""
    from byways.programs.compiler import cache
    from byways.programs.protocol.messages import message_type

    message_type("ifrt.proxy.IfrtRequest")
    cache._software()


def _new_modules(packages: set[str]) -> list[str]:
    """Of those packages. Colocated Python may have imported others, which could start JAX."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    new = [name for name in names if name not in packages and "examples" not in name]
    return [*_FLEET_MODULES, *new]


def _unpickled(path: Path) -> Any:
    try:
        return pickle.loads(path.read_bytes())
    except (FileNotFoundError, EOFError, pickle.UnpicklingError):  # the script did not get so far
        return None


def _tail(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _OUTPUT_TAIL_BYTES))
        return file.read().decode(errors="replace")
