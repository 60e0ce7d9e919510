"""Starts a fleet's actors, and watches those that cannot be replaced."""

import threading
from collections.abc import Callable

from byways.actors.controller import Controller
from byways.actors.network import Network
from byways.actors.slice import Slice
from byways.actors.substrate import Substrate
from byways.actors.watch import CHECK_EVERY_WALL_SECONDS, Watch, await_start, find_lost
from byways.cluster.errors import FleetError
from byways.programs.controller.state import FleetSettings

_START_MARGIN_WALL_SECONDS = 3  # so that a slice, which waits for its hosts, names the culprit


class Actors:
    """The controller, the network and the slices of one fleet.

    They all start on this node, so that losing another node loses only hosts.
    """

    def __init__(self, substrate: Substrate, settings: FleetSettings) -> None:
        config = settings.config
        self._substrate = substrate
        self._config = config
        self._stopped = threading.Event()
        self.network = substrate.start(Network, "the network actor", config)
        self.controller = substrate.start(Controller, "the controller", settings, self.network)
        self.slices = [
            substrate.start(Slice, f"slice {index}", config, index, self.controller)
            for index in range(config.fleet.slices)
        ]
        self.nodes = config.host_map.spread(substrate.nodes())  # of each slice's hosts

    def start(self) -> None:
        """Returns once all hosts are up."""
        answers = {self.controller.name: self.controller.ask("load_server")}
        for actor, nodes in zip(self.slices, self.nodes, strict=True):
            answers[actor.name] = actor.ask("start", nodes)
        answers[self.network.name] = self.network.ask("heartbeat")
        await_start(answers, self._start_timeout_wall_seconds)

    def listen(self, host: str, port: int) -> str:
        """Returns the HOST:PORT at which the controller serves."""
        answers = {self.controller.name: self.controller.ask("listen", host, port)}
        address: str = await_start(answers, self._start_timeout_wall_seconds)[0]
        return address

    def supervise(self, on_failure: Callable[[str], None]) -> None:
        """From now on, an actor's death or silence ends every wait, and is told to `on_failure`."""
        threading.Thread(target=self._keep_watch, args=[on_failure], daemon=True).start()

    def stop_hosts(self) -> None:
        self._stopped.set()
        for actor in (*self.slices, self.network):
            actor.kill()

    def stop(self) -> None:
        self.stop_hosts()
        self.controller.kill()

    @property
    def _start_timeout_wall_seconds(self) -> float:
        return self._config.ray.start_timeout_wall_seconds + _START_MARGIN_WALL_SECONDS

    def _keep_watch(self, on_failure: Callable[[str], None]) -> None:
        node = self._substrate.pulse().node
        actors = (self.controller, self.network, *self.slices)
        watches = [Watch(actor, self._config.ray, node) for actor in actors]
        while watches and not self._stopped.is_set():
            for watch, reason in find_lost(watches, given_up_on=FleetError).items():
                if self._stopped.is_set():
                    return
                on_failure(reason)
                self.controller.tell("fail", reason)
                watch.actor.kill()  # in case it is frozen, and someone waits for it
                watches.remove(watch)
            self._stopped.wait(CHECK_EVERY_WALL_SECONDS)
