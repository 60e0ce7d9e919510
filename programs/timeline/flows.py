"""The timeline's side of the network: starts flows, and wakes whoever waits for them."""

import itertools
from collections.abc import Callable

import simpy

from byways.cluster.faults import Fault
from byways.cluster.network.links import Traffic
from byways.cluster.network.sharing import Completion, NewFlows
from byways.programs.graph import Failure, Job

Advance = Callable[[int, NewFlows, tuple[Fault, ...]], Completion | None]  # from the time in ns

NO_PATH = Failure(
    "UNAVAILABLE",
    "a transfer between slices ran out of retries, since a simulated fault left it no working path",
)


class Flows:
    """Turns the network's forecasts into events of the simulation.

    It asks the network only when a flow starts or ends, so simulated events alone drive it.
    """

    def __init__(self, env: simpy.Environment, advance: Advance) -> None:
        self._env = env
        self._advance = advance
        self._ids = itertools.count()
        self._arrivals: dict[int, simpy.Event] = {}
        self._jobs: dict[int, Job] = {}  # by flow, as are the arrivals
        self._forecast: Completion | None = None

    def start(self, job: Job, traffic: tuple[Traffic, ...]) -> simpy.Event:
        """Starts a flow now. The event fires when all of it has arrived, or with a `Failure`."""
        self._deliver_due()
        flow = next(self._ids)
        self._arrivals[flow] = arrival = self._env.event()
        self._jobs[flow] = job
        self._ask({flow: traffic})
        return arrival

    def cancel(self, job: Job) -> None:
        """Frees the links that a failed job's flows hold. Their events never fire."""
        if job not in self._jobs.values():
            return
        self._deliver_due()
        flows = [flow for flow, owner in self._jobs.items() if owner is job]
        for flow in flows:
            del self._arrivals[flow], self._jobs[flow]
        self._ask(dict.fromkeys(flows, ()))

    def add_fault(self, fault: Fault) -> None:
        self._deliver_due()
        self._ask({}, fault)

    def _ask(self, new_flows: NewFlows, *new_faults: Fault) -> None:
        self._forecast = forecast = self._advance(int(self._env.now), new_flows, new_faults)
        if forecast is not None:
            alarm = self._env.timeout(forecast.time_ns - int(self._env.now))
            alarm.callbacks.append(self._wake)

    def _wake(self, _: simpy.Event) -> None:
        """An alarm for a forecast that a newer flow has overturned finds nothing due."""
        if self._deliver_due() and self._arrivals:
            self._ask({})

    def _deliver_due(self) -> bool:
        forecast = self._forecast
        if forecast is None or forecast.time_ns > self._env.now:
            return False
        self._forecast = None
        for flow in forecast.flows:
            del self._jobs[flow]
            self._arrivals.pop(flow).succeed(NO_PATH if flow in forecast.failed else None)
        return True
