"""The controller actor: gives all gangs one order, issues them, and owns the timeline."""

import pickle
from collections import defaultdict
from collections.abc import Sequence

import ray

from byways.actors import calls
from byways.actors.calls import Handle, actor_class
from byways.cluster.config import Config
from byways.cluster.network.sharing import Completion
from byways.programs import graph
from byways.programs.flows import NewFlows
from byways.programs.placement import Placement
from byways.programs.timeline import Timeline

# Each level of heartbeats waits longer than the one below, so that the culprit gets the blame.
HEARTBEAT_MARGIN_WALL_SECONDS = 3


class Controller:
    def __init__(self, config: Config, slices: list[Handle], network: Handle) -> None:
        self._config, self._slices, self._network = config, slices, network
        self._placement = Placement(config.host_map)
        self._timeline = Timeline(config, self._advance_network)
        self._launches = calls.Unawaited()

    def submit(self, nodes: Sequence[graph.Node]) -> graph.Receipt:
        """Issues a graph to the slices, and simulates it while they run it."""
        host_replies = [self._placement.add(node) for node in nodes]
        self._launch()
        answers = []
        for node, replies in zip(nodes, host_replies, strict=True):
            self._timeline.add(node)
            if isinstance(node, graph.Ticketed):
                answers.append(graph.Answer(node.ticket, self._timeline.clock_ns, replies))
        return graph.Receipt(tuple(answers), self._timeline.take_events(), self._timeline.clock_ns)

    @ray.method(concurrency_group="heartbeat")
    def heartbeat(self) -> None:
        actors = {f"slice {i}": actor for i, actor in enumerate(self._slices)}
        calls.heartbeats(
            {**actors, "the network actor": self._network},
            self._config.ray.heartbeat_timeout_wall_seconds + HEARTBEAT_MARGIN_WALL_SECONDS,
        )
        self._launches.check()

    def _launch(self) -> None:
        by_slice: dict[int, dict[int, bytes]] = defaultdict(dict)
        for host, instructions in self._placement.take().items():
            by_slice[host // self._config.host_map.per_slice][host] = pickle.dumps(instructions)
        for index, batches in by_slice.items():
            self._launches.add(self._slices[index].launch.remote(batches), f"slice {index}")

    def _advance_network(self, time_ns: int, new_flows: NewFlows) -> Completion | None:
        ref = self._network.advance.remote(time_ns, new_flows)
        completion: Completion | None = calls.result(ref, "the network actor")
        return completion


ControllerActor = actor_class(Controller, "heartbeat")
