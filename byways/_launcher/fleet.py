"""A running fleet, as the launcher sees it: its actors, and the results that build up."""

import contextlib
import gc
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog

from byways._launcher.ray_runtime import cluster_address, connected_ray
from byways._launcher.registry import registered
from byways._launcher.working_folder import await_neighbours, is_ray_job
from byways.actors.substrate import GC_THRESHOLD, Substrate
from byways.cluster.config.schema import Config
from byways.cluster.errors import FleetError
from byways.programs.compiler.client import hide_warnings

if TYPE_CHECKING:
    from byways._report.recorder import Recorder
    from byways.actors.fleet import Actors
    from byways.programs.journal import JournalPage

_LOOPBACK = "127.0.0.1"
_ACTIVITY_EVERY_WALL_SECONDS = 1
_PAGE_EVERY_WALL_SECONDS = 0.02  # on average at the most often, so that reports never slow requests
_PAGE_BURST = 25  # pages that may follow one another sooner, so that a new metric is saved at once
_LEAST_PAUSE_WALL_SECONDS = 0.001  # in which `await_restart` can take the lock

_log = structlog.get_logger()


@dataclass(frozen=True)
class FleetOptions:
    """What the user asked for."""

    config: Config
    shapes_only: bool = False
    strict: bool = False
    embedded: bool = False
    out: Path | None = None


OnPage = Callable[["JournalPage"], None]


def _pauses_wall_seconds() -> Iterator[float]:
    """How long to wait before each page of the journal, by a token bucket."""
    due_wall_seconds = -math.inf
    while True:
        now_wall_seconds = time.monotonic()
        earliest_wall_seconds = now_wall_seconds - _PAGE_BURST * _PAGE_EVERY_WALL_SECONDS
        due_wall_seconds = max(due_wall_seconds, earliest_wall_seconds) + _PAGE_EVERY_WALL_SECONDS
        yield max(due_wall_seconds - now_wall_seconds, _LEAST_PAUSE_WALL_SECONDS)


class RunningFleet:
    """Copies the controller's journal into the recorder, so results outlive the controller."""

    def __init__(
        self,
        options: FleetOptions,
        actors: "Actors",
        recorder: "Recorder",
        address: str,
        on_page: OnPage | None,
    ) -> None:
        self.options = options
        self.actors = actors
        self.recorder = recorder
        self.address = address
        self.restart_cause: str | None = None  # set while the script must be started again
        self.error: str | None = None  # set once the real fleet has broken
        self.activity = "the script is starting"  # what takes wall time now
        self._on_page = on_page
        self._finishing = threading.Event()
        self._taking_page = threading.Lock()
        self._copier = threading.Thread(target=self._copy_journal, daemon=True)
        self._copier.start()
        actors.supervise(self._note_error)

    @property
    def target(self) -> str:
        return f"grpc://{self.address}"

    def call(self, method: str, *arguments: Any) -> None:
        """Calls the controller. If that fails, `error` says why."""
        try:
            self.actors.controller.ask(method, *arguments).result()
        except FleetError as error:
            self._note_error(str(error))

    def await_restart(self, timeout_wall_seconds: float) -> None:
        """Returns when the script may start again. Raises `FleetError` if it never may."""
        self.actors.controller.tell("hurry_page")
        with self._taking_page:  # or a page from before could order the same restart again
            self.actors.controller.ask("restart", timeout_wall_seconds).result()
            self.restart_cause = None

    def finish(self, exit_status: int | None, timeout_wall_seconds: float) -> dict[str, Any]:
        """Plays out what was dispatched, writes the results and returns their summary."""
        self._finishing.set()
        self.actors.controller.tell("hurry_page")
        self._copier.join(timeout_wall_seconds)
        if self._copier.is_alive():
            self._note_error("the timeline was cut off before its last work finished")
        summary = self.recorder.finish(exit_status, self.error)
        if self.recorder.write_error:
            _log.error(self.recorder.write_error)
        return summary

    def _copy_journal(self) -> None:
        controller = self.actors.controller
        asked_wall_seconds = time.monotonic()
        pauses = _pauses_wall_seconds()
        try:
            while not self._finishing.wait(next(pauses)):
                with self._taking_page:
                    self._add(controller.ask("next_page").result())
                if time.monotonic() > asked_wall_seconds + _ACTIVITY_EVERY_WALL_SECONDS:
                    asked_wall_seconds = time.monotonic()
                    self.activity = controller.ask("activity").result()
            self._add(controller.ask("finish").result())
        except FleetError as error:
            self._note_error(str(error))

    def _add(self, page: "JournalPage") -> None:
        self.recorder.add(page)
        if self._on_page is not None:
            self._on_page(page)
        self.restart_cause = page.restart_cause
        if page.fleet_error:
            self._note_error(page.fleet_error)

    def _note_error(self, reason: str) -> None:
        self.error = self.error or reason


class StartingFleet:
    """A fleet whose Ray is up and whose address is known, while its actors are starting."""

    def __init__(self, options: FleetOptions, stack: contextlib.ExitStack, *, is_shared: bool):
        """What it starts ends with `stack`."""
        gc.set_threshold(GC_THRESHOLD)
        # Only now, so that a mistake in the options is refused at once. And before Ray connects,
        # since Byways may be in a Ray job's folder, which connecting can replace.
        from byways._report.recorder import Recorder
        from byways.actors.fleet import Actors
        from byways.programs.compiler.cache import open_cache
        from byways.programs.controller.state import FleetSettings

        _keep_pyarrow_from_loading_pandas()
        self._options = options
        self._stack = stack
        settings = FleetSettings(
            config=options.config,
            cache=open_cache(options.config.cache),
            shapes_only=options.shapes_only,
            strict=options.strict,
            is_shared=is_shared,
        )
        self._recorder = Recorder(options.config, shapes_only=options.shapes_only, out=options.out)
        with self._recording_failure():
            self._actors = Actors(stack.enter_context(_substrate(options)), settings)
        stack.callback(self._actors.stop)
        self._port_holder = stack.enter_context(socket.socket())
        self._port_holder.bind((_LOOPBACK, 0))
        self._own_address: tuple[str, int] = self._port_holder.getsockname()

    @property
    def target(self) -> str:
        """Where it will serve, unless it is given another place."""
        return f"grpc://{_LOOPBACK}:{self._own_address[1]}"

    def await_ready(
        self, serve_at: tuple[str, int] | None = None, on_page: OnPage | None = None
    ) -> RunningFleet:
        with self._recording_failure():
            self._actors.start()
            self._port_holder.close()
            address = self._actors.listen(*(serve_at or self._own_address))
        self._recorder.nodes = self._actors.nodes
        self._stack.enter_context(registered(address))
        _log.info("Fleet ready", wall_seconds=round(self._recorder.wall_seconds, 1))
        return RunningFleet(self._options, self._actors, self._recorder, address, on_page)

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._recorder.finish(None, str(error) or "interrupted while starting")
            raise


@contextlib.contextmanager
def starting_fleet(options: FleetOptions, *, is_shared: bool = False) -> Iterator[StartingFleet]:
    config = options.config
    _log.info(
        f"Starting {config.hardware.describe()}",
        host_processes=0 if options.embedded else config.host_map.processes,
        ray="none" if options.embedded else cluster_address(config) or "private",
    )
    with contextlib.ExitStack() as stack:
        yield StartingFleet(options, stack, is_shared=is_shared)


@contextlib.contextmanager
def running_fleet(
    options: FleetOptions, serve_at: tuple[str, int] | None = None
) -> Iterator[RunningFleet]:
    """With a host and port to serve at, the fleet is shared among tenants."""
    with starting_fleet(options, is_shared=serve_at is not None) as starting:
        yield starting.await_ready(serve_at)


def _keep_pyarrow_from_loading_pandas() -> None:
    """It looks for pandas once, at its first array. Loading that takes half a second of a run."""
    import pyarrow as pa

    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(finder)


class _NoPandas:
    """A finder of modules under which pandas seems not to be installed."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


@contextlib.contextmanager
def _substrate(options: FleetOptions) -> Iterator[Substrate]:
    if options.embedded:
        from byways.actors.embedded import Embedded

        os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="true")
        hide_warnings()
        yield Embedded()
        return
    with connected_ray(options.config, options.out):
        from byways.actors.on_ray import OnRay  # Ray reads its environment on import

        if is_ray_job():
            await_neighbours(options.config.ray.start_timeout_wall_seconds)
        yield OnRay()
