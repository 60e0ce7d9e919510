"""The working folder of a Ray job can be replaced while the job starts."""

import os
from collections.abc import Callable

import psutil

from byways.cluster.errors import ConfigError


def reenter_working_folder() -> None:
    """Ray removes the folder and unpacks it anew for a job that is submitted at the same moment,
    and for a second node on the same machine."""
    try:
        os.getcwd()
    except FileNotFoundError:
        try:
            os.chdir(psutil.Process().cwd().removesuffix(" (deleted)"))
        except (OSError, psutil.Error):
            raise ConfigError("the working folder was removed; change to one that exists") from None


def unpack_on_neighbours(timeout_wall_seconds: float, before: Callable[[], None]) -> None:
    """Has this machine's other Ray nodes replace the folder now, while nothing imports from it."""
    import ray

    from byways.actors import calls

    context = ray.get_runtime_context()
    addresses = {n["NodeID"]: n["NodeManagerAddress"] for n in ray.nodes() if n["Alive"]}
    own = addresses.pop(context.get_node_id(), None)
    neighbours = [node for node, address in addresses.items() if address == own]
    for node in neighbours if context.runtime_env.get("working_dir") else ():
        before()
        task = ray.remote(lambda: None).options(num_cpus=0, label_selector=calls.on_node(node))
        key = "ray.start_timeout_wall_seconds"
        calls.results({f"Ray node {node}": task.remote()}, timeout_wall_seconds, key)
    reenter_working_folder()
