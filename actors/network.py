"""The network actor: owns the flows in flight, and says when they finish."""

import ray

from byways.actors.calls import actor_class
from byways.cluster.config import Config
from byways.cluster.network import sharing
from byways.cluster.network.links import Links
from byways.programs.flows import NewFlows


class Network:
    def __init__(self, config: Config) -> None:
        self._links = Links(config.hardware, config.network)
        self._state = sharing.IDLE

    def advance(self, time_ns: int, new_flows: NewFlows) -> sharing.Completion | None:
        loads = {flow: self._links.load(*traffic) for flow, traffic in new_flows.items()}
        self._state, completion = sharing.advance(self._state, time_ns, loads)
        return completion

    @ray.method(concurrency_group="heartbeat")
    def heartbeat(self) -> None:
        """Answering is all that it has to do."""


NetworkActor = actor_class(Network, "heartbeat")
