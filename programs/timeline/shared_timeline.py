"""The timeline of `byways serve`, where tenants act side by side.

A tenant that is between requests is thinking, and while any thinks, time passes at the wall's
rate. Once all of them wait, time jumps to the first answer.
"""

import time
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

import simpy

from byways.cluster.config.schema import Config
from byways.programs import graph
from byways.programs.timeline.arbiters import LEFT, FairShare
from byways.programs.timeline.events import Event
from byways.programs.timeline.flows import Advance
from byways.programs.timeline.health import Resources
from byways.programs.timeline.timeline import OnAnswer, Timeline

_PATIENCE_WALL_NS = 10**9  # after which a silent tenant, such as a notebook, holds nobody up


@dataclass
class _Backlog:
    """The nodes that a tenant has sent, and that its clock has yet to pass."""

    nodes: deque[tuple[graph.Node, OnAnswer]] = field(default_factory=deque)
    silent_wall_ns: int = 0
    has_left: bool = False


class SharedTimeline(Timeline):
    """Plays several tenants' graphs on one clock. Call `tick` often, to let wall time in."""

    def __init__(
        self,
        config: Config,
        advance_network: Advance,
        resources: Resources,
        record: Callable[[Event], None],
    ) -> None:
        super().__init__(config, advance_network, resources, record)
        self._shares = FairShare(self._env)
        self.jobs.arbiter = self._shares
        self._backlogs = {graph.OWNER: _Backlog()}
        self._ticked_wall_ns = time.monotonic_ns()

    def join(self, tenant: int, weight: float) -> None:
        self._pass_wall_time()
        self._clients[tenant] = self._new_client(tenant)
        self._backlogs[tenant] = _Backlog()
        self._shares.join(tenant, weight)

    def leave(self, tenant: int) -> None:
        """Its programs that have not started never will."""
        backlog = self._backlogs.pop(tenant)
        backlog.has_left = True
        client = self._clients.pop(tenant)
        for node, on_answer in backlog.nodes:
            if isinstance(node, graph.Mark):
                client.mark(node)
            on_answer(graph.Answer(self.clock_ns, LEFT))
        client.close_spans()
        self._shares.leave(tenant)

    def add(self, tenant: int, node: graph.Node, on_answer: OnAnswer) -> None:
        self._pass_wall_time()
        backlog = self._backlogs[tenant]
        backlog.nodes.append((node, on_answer))
        if len(backlog.nodes) == 1:
            self._env.process(self._work_off(tenant, backlog))
        self._jump_to_answers()

    def tick(self) -> None:
        self._pass_wall_time()
        self._jump_to_answers()

    def _pass_wall_time(self) -> None:
        now_wall_ns = time.monotonic_ns()
        passed_wall_ns = now_wall_ns - self._ticked_wall_ns
        self._ticked_wall_ns = now_wall_ns
        for backlog in self._backlogs.values():
            backlog.silent_wall_ns += passed_wall_ns
        self._env.run(until=self._env.now + max(passed_wall_ns, 1))

    def _jump_to_answers(self) -> None:
        while any(backlog.nodes for backlog in self._backlogs.values()):
            if self._env.peek() > self._env.now and self._is_anyone_thinking():
                return
            self._env.step()

    def _is_anyone_thinking(self) -> bool:
        return any(
            not backlog.nodes and backlog.silent_wall_ns < _PATIENCE_WALL_NS
            for tenant, backlog in self._backlogs.items()
            if tenant != graph.OWNER
        )

    def _work_off(self, tenant: int, backlog: _Backlog) -> Generator[simpy.Event, Any, None]:
        while backlog.nodes and not backlog.has_left:
            node, on_answer = backlog.nodes[0]
            steps = self._clients[tenant].steps(node)
            try:
                while not backlog.has_left:
                    until = next(steps)
                    if isinstance(until, int):
                        until = self._env.timeout(until - self._env.now)
                    yield until
            except StopIteration as stop:
                backlog.nodes.popleft()
                backlog.silent_wall_ns = 0
                on_answer(stop.value)
