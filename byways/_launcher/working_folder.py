"""The working folder of a Ray job can be replaced while the job starts."""

import contextlib
import os

import psutil

from byways.cluster.errors import ConfigError


def reenter_working_folder() -> None:
    """Ray removes the folder and unpacks it anew for a job that is submitted at the same moment,
    and for a second node on the same machine."""
    try:
        os.getcwd()
    except FileNotFoundError:
        try:
            os.chdir(psutil.Process().cwd())  # which still knows its path
        except (OSError, psutil.Error):
            raise ConfigError("the working folder was removed; change to one that exists") from None


def is_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def await_neighbours(timeout_wall_seconds: float) -> None:
    """This machine's other Ray nodes replace the folder when a driver connects. Waits for them."""
    import ray

    from byways.actors.on_ray import on_node
    from byways.actors.watch import await_start

    addresses = {n["NodeID"]: n["NodeManagerAddress"] for n in ray.nodes() if n["Alive"]}
    own = addresses.pop(ray.get_runtime_context().get_node_id(), None)
    task = ray.remote(lambda: None)
    refs = {
        f"Ray node {node}": task.options(num_cpus=0, label_selector=on_node(node)).remote()
        for node, address in addresses.items()
        if address == own
    }
    for name, ref in refs.items():
        with contextlib.suppress(ray.exceptions.RayError):  # a dead node stays listed for a while
            await_start({name: ref.future()}, timeout_wall_seconds)
    reenter_working_folder()
