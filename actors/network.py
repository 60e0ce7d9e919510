"""The network actor: owns the flows in flight, and says when they finish."""

import ray

from byways.actors.calls import Lost, actor_class
from byways.cluster.config.schema import Config
from byways.cluster.faults import Fault
from byways.cluster.network.sharing import Completion, NewFlows, SharedNetwork


class Network:
    def __init__(self, config: Config) -> None:
        self._network = SharedNetwork(config)

    def advance(
        self, time_ns: int, new_flows: NewFlows, new_faults: tuple[Fault, ...]
    ) -> Completion | None:
        return self._network.advance(time_ns, new_flows, new_faults)

    @ray.method(concurrency_group="heartbeat")
    def heartbeat(self) -> Lost:
        return {}


NetworkActor = actor_class(Network, "heartbeat")
