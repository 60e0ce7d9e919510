"""The timeline of `byways serve`, where tenants act side by side.

A tenant that is between requests is thinking, and while any thinks, time passes at the wall's
rate. Once all of them wait, time jumps to the first answer.
"""

from collections import deque
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

import simpy

from byways.cluster.config.schema import Config
from byways.programs import graph
from byways.programs.timeline.arbiters import LEFT, FairShare
from byways.programs.timeline.flows import Advance
from byways.programs.timeline.timeline import Timeline

_PATIENCE_WALL_NS = 10**9  # after which a silent tenant, such as a notebook, holds nobody up


@dataclass
class _Backlog:
    nodes: deque[graph.Node] = field(default_factory=deque)
    silent_wall_ns: int = 0
    left: bool = False

    @property
    def is_thinking(self) -> bool:
        return not self.nodes and self.silent_wall_ns < _PATIENCE_WALL_NS


class SharedTimeline(Timeline):
    def __init__(self, config: Config, advance_network: Advance) -> None:
        super().__init__(config, advance_network)
        self._jobs.arbiter = self._shares = FairShare(self._env)
        self._backlogs = {graph.OWNER: _Backlog(silent_wall_ns=_PATIENCE_WALL_NS)}

    def add(self, tenant: int, node: graph.Node) -> None:
        match node:
            case graph.Inspect():
                super().add(tenant, node)
            case graph.Idle():
                self._env.run(until=self._env.now + max(node.wall_ns, 1))
                for backlog in self._backlogs.values():
                    backlog.silent_wall_ns += node.wall_ns
            case graph.Join():
                self._clients[tenant], self._backlogs[tenant] = self._new_client(tenant), _Backlog()
                self._shares.join(tenant, node.weight)
            case graph.Leave():
                self._leave(tenant)
            case _:
                nodes = self._backlogs[tenant].nodes
                nodes.append(node)
                if len(nodes) == 1:
                    self._env.process(self._work_off(tenant, self._backlogs[tenant]))

    def receipt(self) -> graph.Receipt:
        backlogs = self._backlogs.values()
        while any(backlog.nodes for backlog in backlogs) and (
            self._env.peek() == self._env.now or not any(b.is_thinking for b in backlogs)
        ):
            self._env.step()
        return super().receipt()

    def _work_off(self, tenant: int, backlog: _Backlog) -> Generator[simpy.Event, Any, None]:
        while backlog.nodes:
            steps = self._clients[tenant].steps(backlog.nodes[0])
            try:
                while not backlog.left:
                    until = next(steps)
                    is_time = isinstance(until, int)
                    yield self._env.timeout(until - self._env.now) if is_time else until  # type: ignore[misc,operator]
            except StopIteration as stop:
                self._answer(backlog.nodes.popleft(), stop.value)
                backlog.silent_wall_ns *= tenant == graph.OWNER

    def _leave(self, tenant: int) -> None:
        """Its programs that have not started never will."""
        backlog, client = self._backlogs.pop(tenant), self._clients.pop(tenant)
        backlog.left = True
        while backlog.nodes:
            if isinstance(node := backlog.nodes.popleft(), graph.Mark):
                client.mark(node)
            self._answer(node, LEFT)
        client.close_spans()
        self._shares.leave(tenant)
