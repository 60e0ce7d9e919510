"""A running fleet behind its proxy."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog

from byways._launcher.ray_runtime import cluster_address, connected_ray
from byways.cluster.config import Config
from byways.cluster.errors import ConfigError, FleetError
from byways.programs import graph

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
def running_fleet(options: FleetOptions) -> Iterator[RunningFleet]:
    config = options.config
    _log.info(
        f"Starting {config.hardware.describe()}",
        host_processes=config.host_map.processes,
        ray=cluster_address(config) or "private",
    )
    from byways.report.recorder import Recorder

    recorder = Recorder(config, options.shapes_only, options.out)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(connected_ray(config, options.out and options.out / "ray.log"))
            from byways.actors.fleet import RayFleet  # Ray reads its environment on import
            from byways.proxy.context import Service
            from byways.proxy.dispatcher import Dispatcher
            from byways.proxy.server import ProxyServer

            backend = RayFleet(config)
        except BaseException as error:
            recorder.finish(None, str(error) or "interrupted while starting")
            raise
        stack.callback(backend.stop)
        dispatcher = Dispatcher(backend, config.controller.max_batch_nodes, recorder)
        service = Service(config, options.shapes_only, backend, dispatcher, recorder)
        server = ProxyServer(service)
        _log.info("Fleet ready", wall_seconds=round(recorder.wall_seconds, 1))
        yield RunningFleet(service, server)
