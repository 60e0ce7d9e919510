"""A running fleet behind its proxy."""

import contextlib
import importlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog

from byways._launcher.ray_runtime import cluster_address, connected_ray
from byways._launcher.registry import registered
from byways._launcher.working_folder import await_neighbours, is_ray_job
from byways.cluster.config.schema import Config
from byways.cluster.errors import BywaysError, ConfigError, FleetError
from byways.programs import graph
from byways.programs.compiler.cache import Cache

if TYPE_CHECKING:
    from byways.proxy.context import Service
    from byways.proxy.server import ProxyServer

_log = structlog.get_logger()


@dataclass(frozen=True)
class FleetOptions:
    config: Config
    shapes_only: bool
    out: Path | None


@dataclass(frozen=True)
class RunningFleet:
    service: "Service"
    server: "ProxyServer"

    def finish(self, exit_status: int | None, timeout_wall_seconds: float) -> dict[str, Any]:
        """Plays out what was dispatched, writes the results and returns their summary."""
        dispatcher = self.service.dispatcher
        try:
            dispatcher.ask(graph.Drain(dispatcher.new_id())).result(timeout_wall_seconds)
        except TimeoutError:
            dispatcher.fail(FleetError("the timeline was cut off before its last work finished"))
        except FleetError:
            pass
        error = str(dispatcher.failure.result()) if dispatcher.failure.done() else None
        dispatcher.fail(FleetError("the fleet that held this array or program has ended"))
        return self.service.recorder.finish(exit_status, error)


def prepare_folder(out: Path, option: str) -> Path:
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / "log.jsonl").write_text("")
    except OSError as error:
        raise ConfigError(
            f"{option} {out}: {error.strerror}; valid is a folder that can be written to"
        ) from None
    return out.absolute()


@contextlib.contextmanager
def running_fleet(
    options: FleetOptions, serve_at: tuple[str, int] | None = None
) -> Iterator[RunningFleet]:
    """With a host and port to serve at, the fleet is shared among tenants."""
    config, shared = options.config, serve_at is not None
    cache = _open_cache(config)  # before Ray changes HOME
    _log.info(
        f"Starting {config.hardware.describe()}",
        host_processes=config.host_map.processes,
        ray=cluster_address(config) or "private",
    )
    from byways._report.recorder import Recorder

    recorder = Recorder(config, options.shapes_only, options.out)
    loading = threading.Thread(target=_load_proxy, daemon=True)

    def load() -> None:
        loading.start()
        if is_ray_job():  # Byways may be in the job's folder, which connecting can replace
            importlib.import_module("byways.actors.fleet")
            loading.join()

    with contextlib.ExitStack() as stack:
        try:
            log = options.out and options.out / "ray.log"
            stack.enter_context(connected_ray(config, log, meanwhile=load))
            from byways.actors.fleet import RayFleet  # Ray reads its environment on import

            if is_ray_job():
                await_neighbours(config.ray.start_timeout_wall_seconds)
                recorder.open_files()
            backend = RayFleet(config, shared)
        except BaseException as error:
            recorder.finish(None, str(error) or "interrupted while starting")
            raise
        stack.callback(backend.stop)
        loading.join()
        from byways.proxy.context import Service
        from byways.proxy.dispatcher import Dispatcher
        from byways.proxy.server import ProxyServer
        from byways.proxy.tenants import Tenants

        recorder.nodes = backend.nodes
        dispatcher = Dispatcher(backend, config.controller.max_batch_nodes, recorder, shared)
        tenants = Tenants(config, dispatcher) if shared else None
        service = Service(
            config, options.shapes_only, backend, dispatcher, recorder, cache, tenants
        )
        server = ProxyServer(service, *(serve_at or ("127.0.0.1", 0)))
        stack.enter_context(registered(server.address))
        _log.info("Fleet ready", wall_seconds=round(recorder.wall_seconds, 1))
        yield RunningFleet(service, server)


def _load_proxy() -> None:
    """Takes seconds, for which Ray's start mostly waits."""
    from byways.proxy import protocol, server  # noqa: F401

    with contextlib.suppress(BywaysError):  # the server will raise it again
        protocol.message_type("ifrt.proxy.IfrtRequest")


def _open_cache(config: Config) -> Cache:
    if not config.cache.max_bytes:
        return Cache(None)
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "byways")
    cache = Cache(Path(os.path.expanduser(config.cache.dir or default)).absolute())
    cache.prune(config.cache.max_bytes)
    return cache
