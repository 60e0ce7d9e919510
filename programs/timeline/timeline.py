"""The simulated timeline, for one client.

Nodes are added in the client's order, each at the client's simulated clock, and the simulation
never runs past that clock. So nothing here depends on wall time.
"""

from collections.abc import Callable

import simpy

from byways.cluster.config.schema import Config
from byways.cluster.faults import parse_fault
from byways.programs import graph
from byways.programs.timeline.arbiters import HostQueues
from byways.programs.timeline.client_time import ClientTime
from byways.programs.timeline.events import Event
from byways.programs.timeline.flows import Advance, Flows
from byways.programs.timeline.health import Health, Resources
from byways.programs.timeline.jobs import Jobs
from byways.programs.timeline.triggers import Triggers

OnAnswer = Callable[[graph.Answer], None]


class Timeline:
    """Plays a client's program graph on the simulated fleet, and passes each event to `record`."""

    def __init__(
        self,
        config: Config,
        advance_network: Advance,
        resources: Resources,
        record: Callable[[Event], None],
    ) -> None:
        self._config = config
        self._record = record
        self._env = simpy.Environment()
        flows = Flows(self._env, advance_network)
        self.health = Health(self._env, config, resources, flows.add_fault, record)
        self.jobs = Jobs(self._env, config, flows, self.health, record)
        if not config.controller.gang_scheduling:
            self.jobs.arbiter = HostQueues(self._env, config)
        self._triggers = Triggers(self._env, config, self.health.strike)
        self._clients = {graph.OWNER: self._new_client(graph.OWNER)}
        for text in config.faults:
            self._triggers.add(parse_fault(text))

    @property
    def clock_ns(self) -> int:
        return int(self._env.now)

    def add(self, tenant: int, node: graph.Node, on_answer: OnAnswer) -> None:
        """Stamps `node` with the client's clock, moves the clock past it, and answers."""
        steps = self._clients[tenant].steps(node)
        try:
            while True:
                self._env.run(until=next(steps))
        except StopIteration as stop:
            on_answer(stop.value)

    def _new_client(self, tenant: int) -> ClientTime:
        return ClientTime(self._env, self._config, self.jobs, self._triggers, self._record, tenant)
