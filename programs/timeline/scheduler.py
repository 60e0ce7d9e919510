"""The order of work: when hosts hear of each job, and which gangs it must follow."""

from collections import Counter
from functools import lru_cache

import simpy

from byways.cluster.config.schema import Config
from byways.cluster.topology import Devices, Fleet
from byways.programs import graph
from byways.programs.timeline.jobs import Jobs
from byways.programs.timeline.modes import ControllerMode
from byways.programs.timeline.triggers import Triggers


class Scheduler:
    """Launches one client's computations and transfers, and gives its gangs one order."""

    def __init__(
        self, config: Config, mode: ControllerMode, jobs: Jobs, triggers: Triggers
    ) -> None:
        self._settings = config.controller
        self._fleet = config.hardware
        self._mode = mode
        self._jobs = jobs
        self._triggers = triggers
        self._last_gang: dict[int, simpy.Process] = {}  # by queue
        self._free_ns = [0] * self._fleet.slices  # when each slice's scheduler is next idle

    def compute(self, node: graph.Compute, sent_ns: int) -> None:
        job = node.job
        known_ns = self._known_ns(node.inputs, sent_ns)
        for index, hosts in _hosts_by_slice(self._fleet, job.place.devices).items():
            start_ns = max(self._free_ns[index], known_ns)
            self._free_ns[index] = start_ns + self._mode.schedule_ns(hosts)
        scheduled_ns = max(self._free_ns[index] for index in job.place.slices)
        job.launch_ns = scheduled_ns + self._mode.latency_ns

        is_ordered = node.is_gang and self._settings.gang_scheduling
        queues = self._mode.queues_of(job.place.devices) if is_ordered else ()
        earlier = dict.fromkeys(filter(None, map(self._last_gang.get, queues)))
        on_start = self._triggers.on_program(job.name, job.place.slices)
        process = self._jobs.compute(node, list(earlier), on_start)
        self._last_gang.update(dict.fromkeys(queues, process))

    def transfer(self, node: graph.Transfer, sent_ns: int) -> None:
        node.job.launch_ns = self._known_ns(node.inputs, sent_ns) + self._mode.latency_ns
        self._jobs.transfer(node)

    def _known_ns(self, inputs: graph.Inputs, sent_ns: int) -> int:
        """When hosts can prepare a job. In sequential dispatch, its inputs' jobs come first."""
        if self._settings.parallel_dispatch:
            return sent_ns
        return max([sent_ns, *(job.launch_ns for job, _ in inputs)])


@lru_cache(maxsize=1024)
def _hosts_by_slice(fleet: Fleet, devices: Devices) -> Counter[int]:
    return Counter(host // fleet.shape.hosts for host in set(map(fleet.host_of, devices)))
