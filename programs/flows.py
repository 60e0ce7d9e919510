"""The timeline's side of the network: starts flows, and wakes whoever waits for them."""

import itertools
from collections.abc import Callable, Mapping

import simpy

from byways.cluster.network.links import Traffic
from byways.cluster.network.sharing import Completion

NewFlows = Mapping[int, tuple[Traffic, ...]]
Advance = Callable[[int, NewFlows], Completion | None]  # takes the simulated time in ns


class Flows:
    """Asks the network only when a flow starts or ends, so simulated events alone drive it."""

    def __init__(self, env: simpy.Environment, advance: Advance) -> None:
        self._env = env
        self._advance = advance
        self._ids = itertools.count()
        self._arrivals: dict[int, simpy.Event] = {}
        self._forecast: Completion | None = None

    def start(self, traffic: tuple[Traffic, ...]) -> simpy.Event:
        """Starts a flow now. The event fires when all of it has arrived."""
        self._deliver_due()
        flow = next(self._ids)
        self._arrivals[flow] = arrival = self._env.event()
        self._ask({flow: traffic})
        return arrival

    def _ask(self, new_flows: NewFlows) -> None:
        self._forecast = forecast = self._advance(int(self._env.now), new_flows)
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
            self._arrivals.pop(flow).succeed()
        return True
