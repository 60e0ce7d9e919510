"""Connects to the user's Ray cluster, or starts a private one that stays on loopback."""

import contextlib
import logging
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO, cast
from unittest import mock

import psutil

from byways._report.folder import RayLog
from byways.cluster.config.schema import Config
from byways.cluster.errors import FleetError

_CONNECT_TIMEOUT_WALL_SECONDS = 10
_EXIT_TIMEOUT_WALL_SECONDS = 5
_STARTS_PER_CORE = 2  # so that a host's process is ready by the time that its slice asks for it
_BACKGROUND_NICENESS = 10  # for the service that forwards the output of a script's own Ray tasks


def cluster_address(config: Config) -> str | None:
    """None means a private Ray."""
    address = config.ray.address or os.environ.get("RAY_ADDRESS") or "local"
    return None if address == "local" else address


def private_environment(home: Path) -> dict[str, str]:
    """Prepares `home`, and returns the variables under which a Ray head stays on loopback."""
    # Without this file, a head asks three cloud metadata servers which cloud it is on.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # or a head from `ray start` reports that they are off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds a node to loopback
        "RAY_worker_niceness": "0",  # or other work on the machine starves the actors
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "TPU_SKIP_MDS_QUERY": "true",
    }


@contextlib.contextmanager
def connected_ray(config: Config, out: Path | None) -> Iterator[None]:
    """Changes this process's environment, and must come before anything imports Ray."""
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # or `uv run` makes Ray build a new venv
    with contextlib.ExitStack() as stack:
        # Ray prints notices to stdout, which belongs to the script.
        stack.enter_context(contextlib.redirect_stdout(cast(TextIO, RayLog(out))))
        real_home = os.path.expanduser("~")
        options: dict[str, Any]
        if address := cluster_address(config):
            _check_reachable(address)
            options = {"address": address}
        else:
            # Ray's socket paths must be short, and macOS's own temporary folder is not.
            scratch = tempfile.TemporaryDirectory(
                prefix="byways-", dir="/tmp", ignore_cleanup_errors=True
            )
            os.environ.update(private_environment(Path(stack.enter_context(scratch))))
            os.environ.pop("RAY_ADDRESS", None)
            actors = config.host_map.processes + config.fleet.slices + 2
            workers = min(_STARTS_PER_CORE * (os.cpu_count() or 1), actors)
            os.environ["RAY_worker_maximum_startup_concurrency"] = str(workers)  # noqa: SIM112
            options = {
                "address": "local",
                "include_dashboard": False,
                "num_cpus": workers,  # it starts a worker for each ahead of time
                "num_gpus": 0,
            }
        # Read on import. Or a thread's last call, after the shutdown, would start another Ray.
        os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
        import ray

        del os.environ["RAY_ENABLE_AUTO_CONNECT"]
        stack.callback(_shut_down)
        try:
            with contextlib.nullcontext() if address else _lean_head(real_home):
                ray.init(**options, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            raise FleetError(
                f"Ray could not {f'connect to {address}' if address else 'start'}: {error}"
            ) from None
        yield


@contextlib.contextmanager
def _lean_head(real_home: str) -> Iterator[None]:
    """Leaves out what serves only the dashboard and the autoscaler, which is half of Ray's start.

    `ray.init` has no options for that.
    """
    from ray._private import ray_constants, utils
    from ray._private.node import Node

    start_raylet = Node.start_raylet

    def start_at_home(node: Node, *args: Any, **kwargs: Any) -> None:
        for each in node.all_processes.get(ray_constants.PROCESS_TYPE_LOG_MONITOR, ()):
            os.setpriority(os.PRIO_PROCESS, each.process.pid, _BACKGROUND_NICENESS)
        # Only the head's own services need the scratch HOME. Workers run the user's code.
        with mock.patch.dict(os.environ, HOME=real_home):
            start_raylet(node, *args, **kwargs)

    with (
        mock.patch.dict(os.environ, RAY_enable_metrics_collection="0"),
        mock.patch.object(Node, "start_raylet", start_at_home),
        mock.patch.object(Node, "start_monitor", return_value=None),
        mock.patch.object(Node, "start_api_server", return_value=None),
        # As if the dashboard's packages were missing, so that Ray's agent loads few of them.
        mock.patch.object(utils, "get_dashboard_dependency_error", ImportError),
    ):
        yield


def joining_environment() -> dict[str, str]:
    """The variables under which another process's `ray.init()` joins the connected cluster."""
    import ray

    names = (
        "RAY_AUTH_MODE",
        "RAY_AUTH_TOKEN",
        "RAY_USAGE_STATS_ENABLED",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER",
    )
    kept = {name: os.environ[name] for name in names if name in os.environ}
    return kept | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}


def _check_reachable(address: str) -> None:
    """Ray itself retries a dead address for many minutes."""
    fix = "set ray.address to the head's HOST:PORT, or to local for a private Ray"
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not port.isdigit():
        raise FleetError(f"RAY_ADDRESS is {address}, which a driver cannot join; {fix}")
    try:
        socket.create_connection(
            (host.strip("[]"), int(port)), _CONNECT_TIMEOUT_WALL_SECONDS
        ).close()
    except (OSError, OverflowError) as error:
        raise FleetError(
            f"no Ray head answers at {address} ({error}); start one, or {fix}"
        ) from None


def _shut_down() -> None:
    """Ray does not wait for its workers and agents, and some would linger for a minute."""
    import ray

    started = psutil.Process().children(recursive=True)
    ray.shutdown()
    end_processes(started)


def end_processes(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs([p for p in processes if _is_running(p)], _EXIT_TIMEOUT_WALL_SECONDS)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
