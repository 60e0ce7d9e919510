"""The slice actor: owns a placement group and its hosts, and launches their work in order."""

from collections.abc import Mapping

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from byways.actors import calls
from byways.actors.calls import Handle, actor_class
from byways.actors.host import HostActor
from byways.cluster.config import Config
from byways.cluster.errors import FleetError

# Hosts mostly wait, so a fleet may have many more of them than the cluster has cores. The bundle
# names no TPU: a Ray resource of that name makes Ray contact cloud metadata servers.
_HOST_BUNDLE = {"CPU": 0.01}


class Slice:
    def __init__(self, config: Config, index: int) -> None:
        self._config, self._index = config, index
        self._hosts: dict[int, tuple[str, Handle]] = {}
        self._launches = calls.Unawaited()

    def start(self) -> list[tuple[str, Handle]]:
        """Places the hosts, and returns their names and handles."""
        processes = self._config.host_map.processes_of_slice(self._index)
        group = ray.util.placement_group([_HOST_BUNDLE] * len(processes), strategy="PACK")
        if not group.wait(self._config.ray.start_timeout_wall_seconds):
            raise FleetError(
                f"Ray found no room for slice {self._index}, which needs {_HOST_BUNDLE} for each "
                f"of {len(processes)} hosts; free some CPUs in the cluster, or add a node"
            )
        for bundle, process in enumerate(processes):
            name = f"host {bundle} of slice {self._index}"
            strategy = PlacementGroupSchedulingStrategy(group, bundle)
            self._hosts[process] = (
                name,
                HostActor.options(scheduling_strategy=strategy).remote(name),
            )
        return list(self._hosts.values())

    def launch(self, pickled_instructions: Mapping[int, bytes]) -> None:
        for process, instructions in pickled_instructions.items():
            name, host = self._hosts[process]
            self._launches.add(host.execute.remote(instructions), name)

    @ray.method(concurrency_group="heartbeat")
    def heartbeat(self) -> None:
        timeout_wall_seconds = self._config.ray.heartbeat_timeout_wall_seconds
        calls.heartbeats(dict(self._hosts.values()), timeout_wall_seconds)
        self._launches.check()


SliceActor = actor_class(Slice, "heartbeat")
