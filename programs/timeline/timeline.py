"""The simulated timeline, for one client.

Nodes are added in the client's order, each at the client's simulated clock, and the simulation
never runs past that clock. So nothing here depends on wall time or on how nodes were batched.
"""

import simpy

from byways.cluster.config.schema import Config
from byways.cluster.faults import parse_fault
from byways.programs import graph
from byways.programs.graph import Failure
from byways.programs.timeline.arbiters import HostQueues
from byways.programs.timeline.client_time import ClientTime
from byways.programs.timeline.events import Event
from byways.programs.timeline.flows import Advance
from byways.programs.timeline.jobs import Jobs
from byways.programs.timeline.triggers import Triggers


class Timeline:
    def __init__(self, config: Config, advance_network: Advance) -> None:
        self._config, self._env = config, simpy.Environment()
        self._jobs = Jobs(self._env, config, advance_network, self._held_bytes)
        if not config.controller.gang_scheduling:
            self._jobs.arbiter = HostQueues(self._env, config)
        self._triggers = Triggers(self._env, config, self._jobs.health.strike)
        self._clients = {graph.OWNER: self._new_client(graph.OWNER)}
        self._answers: list[graph.Answer] = []
        for text in config.faults:
            self._triggers.add(parse_fault(text))

    def add(self, tenant: int, node: graph.Node) -> None:
        """Stamps `node` with the client's clock, and moves the clock past it."""
        if isinstance(node, graph.Inspect):
            self._answer(node, self._jobs.pending_work())
            return
        steps = self._clients[tenant].steps(node)
        try:
            while True:
                self._env.run(until=next(steps))
        except StopIteration as stop:
            self._answer(node, stop.value)

    def receipt(self) -> graph.Receipt:
        """What has happened since the last one."""
        events: tuple[Event, ...] = (*self._jobs.health.events, *self._jobs.events)
        self._jobs.health.events.clear()
        self._jobs.events.clear()
        answers, self._answers = tuple(self._answers), []
        return graph.Receipt(answers, events, int(self._env.now))

    def _new_client(self, tenant: int) -> ClientTime:
        return ClientTime(self._env, self._config, self._jobs, self._triggers, tenant)

    def _answer(self, node: graph.Node, result: object) -> None:
        if isinstance(node, graph.Ticketed):
            failure, detail = (result, None) if isinstance(result, Failure) else (None, result)
            self._answers.append(graph.Answer(node.ticket, int(self._env.now), failure, detail))

    def _held_bytes(self, index: int) -> float:
        return sum(client.held_bytes(index) for client in self._clients.values())
