"""The controller actor: gives all gangs one order, issues them, and owns the timeline."""

import pickle
from collections import defaultdict
from dataclasses import replace

import ray

from byways.actors import calls
from byways.actors.calls import Handle, Lost, actor_class
from byways.cluster.config.schema import Config
from byways.cluster.errors import FleetError
from byways.cluster.faults import Fault
from byways.cluster.network.sharing import Completion, NewFlows
from byways.programs import graph
from byways.programs.controller.placement import Placement
from byways.programs.timeline.shared_timeline import SharedTimeline
from byways.programs.timeline.timeline import Timeline

# Each level of heartbeats waits longer than the one below, so that the culprit gets the blame.
HEARTBEAT_MARGIN_WALL_SECONDS = 3


class Controller:
    def __init__(self, config: Config, shared: bool, slices: list[Handle], network: Handle) -> None:
        self._config, self._slices, self._network = config, slices, network
        self._placement = Placement(config.host_map)
        self._timeline = (SharedTimeline if shared else Timeline)(config, self._advance_network)
        self._launches = calls.Unawaited()
        self._host_replies: dict[int, int] = {}  # by ticket
        calls.collect_garbage_rarely()

    def submit(self, nodes: graph.Graph) -> graph.Receipt:
        """Issues a graph to the slices, and simulates it while they run it."""
        for _, node in nodes:
            replies = self._placement.add(node)
            if isinstance(node, graph.Ticketed):
                self._host_replies[node.ticket] = replies
        self._launch()
        for tenant, node in nodes:
            self._timeline.add(tenant, node)
        receipt = self._timeline.receipt()
        answers = (
            replace(a, host_replies=self._host_replies.pop(a.ticket)) for a in receipt.answers
        )
        return replace(receipt, answers=tuple(answers))

    def sends_issued(self) -> int:
        return self._placement.next_send_key

    @ray.method(concurrency_group="heartbeat")
    def heartbeat(self) -> Lost:
        actors = {f"slice {i}": actor for i, actor in enumerate(self._slices)}
        lost = calls.heartbeats(
            {**actors, "the network actor": self._network},
            self._config.ray.heartbeat_timeout_wall_seconds + HEARTBEAT_MARGIN_WALL_SECONDS,
        )
        if failed := self._launches.failed():
            raise FleetError(next(iter(failed.values())))
        return lost

    def _launch(self) -> None:
        by_slice: dict[int, dict[int, bytes]] = defaultdict(dict)
        for host, instructions in self._placement.take().items():
            by_slice[host // self._config.host_map.per_slice][host] = pickle.dumps(instructions)
        for index, batches in by_slice.items():
            self._launches.add(self._slices[index].launch.remote(batches), f"slice {index}")

    def _advance_network(
        self, time_ns: int, new_flows: NewFlows, new_faults: tuple[Fault, ...]
    ) -> Completion | None:
        ref = self._network.advance.remote(time_ns, new_flows, new_faults)
        completion: Completion | None = calls.result(ref, "the network actor")
        return completion


ControllerActor = actor_class(Controller, "heartbeat")
