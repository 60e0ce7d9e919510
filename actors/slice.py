"""The slice actor: owns a placement group and its hosts, and launches their work in order."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from byways.actors import calls
from byways.actors.calls import Lost, Named, actor_class
from byways.actors.host import HostActor
from byways.actors.watch import Watch, lost_hosts
from byways.cluster.config.schema import Config
from byways.cluster.errors import FleetError

# Hosts mostly wait, so they reserve no CPU, which stays free for the cluster's own tasks. The
# bundle names no TPU: a Ray resource of that name makes Ray contact cloud metadata servers.
_HOST_BUNDLE = {"memory": 64 * 2**20}


class Slice:
    def __init__(self, config: Config, index: int) -> None:
        self._config, self._index = config, index
        self._hosts: dict[int, Named] = {}
        self._watches: dict[int, Watch] = {}
        self._incarnations: Counter[int] = Counter()
        self._launches = calls.Unawaited()

    def start(self, nodes: Sequence[str]) -> list[Named]:
        """Places each host on its node, and returns their names and handles."""
        group = ray.util.placement_group(
            [_HOST_BUNDLE] * len(nodes), bundle_label_selector=list(map(calls.on_node, nodes))
        )
        if not group.wait(self._config.ray.start_timeout_wall_seconds):
            raise FleetError(
                f"Ray found no room for slice {self._index}, which needs 64 MiB of memory for each "
                f"of {len(nodes)} hosts; free some in the cluster, or add a node"
            )
        return [
            self._place(process, scheduling_strategy=PlacementGroupSchedulingStrategy(group, i))
            for i, process in enumerate(self._config.host_map.processes_of_slice(self._index))
        ]

    def replace(self, process: int) -> Named:
        """On this actor's own node, since Ray may not know yet that the host's has gone."""
        ray.kill(self._hosts[process][1])
        return self._place(process, label_selector=calls.on_node())

    def _place(self, process: int, **options: Any) -> Named:
        number, earlier = process % self._config.host_map.per_slice, self._incarnations[process]
        name = f"host {number} of slice {self._index}" + f" (replacement {earlier})" * bool(earlier)
        self._hosts[process] = name, HostActor.options(**options).remote(name, process)
        self._watches[process] = Watch(*self._hosts[process], self._config.ray)
        self._incarnations[process] += 1
        return self._hosts[process]

    def launch(self, pickled_instructions: Mapping[int, bytes]) -> None:
        for process, instructions in pickled_instructions.items():
            name, host = self._hosts[process]
            self._launches.add(host.execute.remote(instructions), name)

    @ray.method(concurrency_group="heartbeat")
    def heartbeat(self) -> Lost:
        return self._launches.failed() | lost_hosts(list(self._watches.values()))


SliceActor = actor_class(Slice, "heartbeat")
