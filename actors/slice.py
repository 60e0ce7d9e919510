"""The slice actor: owns a placement group and its hosts, and launches their work in order."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from byways.actors import calls
from byways.actors.calls import Lost, Named, actor_class
from byways.actors.host import HostActor
from byways.cluster.config import Config
from byways.cluster.errors import FleetError

# Hosts mostly wait, so a fleet may have many more of them than the cluster has cores. The bundle
# names no TPU: a Ray resource of that name makes Ray contact cloud metadata servers.
_HOST_BUNDLE = {"CPU": 0.01}


class Slice:
    def __init__(self, config: Config, index: int) -> None:
        self._config, self._index = config, index
        self._hosts: dict[int, Named] = {}
        self._group: Any = None
        self._incarnations: Counter[int] = Counter()
        self._launches = calls.Unawaited()

    def start(self) -> list[Named]:
        """Places the hosts, and returns their names and handles."""
        processes = self._config.host_map.processes_of_slice(self._index)
        self._group = group = ray.util.placement_group(
            [_HOST_BUNDLE] * len(processes), strategy="PACK"
        )
        if not group.wait(self._config.ray.start_timeout_wall_seconds):
            raise FleetError(
                f"Ray found no room for slice {self._index}, which needs {_HOST_BUNDLE} for each "
                f"of {len(processes)} hosts; free some CPUs in the cluster, or add a node"
            )
        return [self._place(process) for process in processes]

    def replace(self, process: int) -> Named:
        """If the host's node has gone, Ray moves its bundle to another."""
        ray.kill(self._hosts[process][1])
        return self._place(process)

    def _place(self, process: int) -> Named:
        bundle, earlier = process % self._config.host_map.per_slice, self._incarnations[process]
        name = f"host {bundle} of slice {self._index}" + f" (replacement {earlier})" * bool(earlier)
        strategy = PlacementGroupSchedulingStrategy(self._group, bundle)
        self._hosts[process] = name, HostActor.options(scheduling_strategy=strategy).remote(name)
        self._incarnations[process] += 1
        return self._hosts[process]

    def launch(self, pickled_instructions: Mapping[int, bytes]) -> None:
        for process, instructions in pickled_instructions.items():
            name, host = self._hosts[process]
            self._launches.add(host.execute.remote(instructions), name)

    @ray.method(concurrency_group="heartbeat")
    def heartbeat(self) -> Lost:
        timeout_wall_seconds = self._config.ray.heartbeat_timeout_wall_seconds
        hosts = dict(self._hosts.values())
        return self._launches.failed() | calls.heartbeats(
            hosts, timeout_wall_seconds, replaceable=True
        )


SliceActor = actor_class(Slice, "heartbeat")
