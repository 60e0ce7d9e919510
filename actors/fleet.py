"""Starts the actors, and is the proxy's way to reach them."""

import threading
from collections.abc import Callable, Mapping, Sequence

import ray

from byways.actors import calls
from byways.actors.calls import Handle
from byways.actors.controller import HEARTBEAT_MARGIN_WALL_SECONDS, ControllerActor
from byways.actors.network import NetworkActor
from byways.actors.slice import SliceActor
from byways.cluster.config import Config
from byways.cluster.errors import FleetError
from byways.programs import graph
from byways.programs.instructions import HostReply, Parcel

_CONTROLLER = "the controller"
_START_TIMEOUT_KEY = "ray.start_timeout_wall_seconds"


class RayFleet:
    """Ray must be connected. Ray ends the actors when this process disconnects or dies."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._stopped = threading.Event()
        self._uploads = calls.Unawaited()
        slices = [SliceActor.remote(config, index) for index in range(config.fleet.slices)]
        network = NetworkActor.remote(config)
        self._controller = ControllerActor.remote(config, slices, network)
        timeout_wall_seconds = config.ray.start_timeout_wall_seconds
        starts = {f"slice {i}": actor.start.remote() for i, actor in enumerate(slices)}
        placed = calls.results(
            starts, timeout_wall_seconds + HEARTBEAT_MARGIN_WALL_SECONDS, _START_TIMEOUT_KEY
        )
        self._hosts: list[tuple[str, Handle]] = [host for hosts in placed for host in hosts]
        ready = {name: host.meet.remote(self._hosts) for name, host in self._hosts}
        ready["the network actor"] = network.heartbeat.remote()
        ready[_CONTROLLER] = self._controller.submit.remote([])
        calls.results(ready, timeout_wall_seconds, _START_TIMEOUT_KEY)
        self._hosts[0][1].load_runtime.remote()  # nearly every script starts on the first device

    def listen(
        self, on_reply: Callable[[HostReply], None], on_failure: Callable[[FleetError], None]
    ) -> None:
        def watch(step: Callable[..., None], *arguments: object) -> None:
            try:
                while not self._stopped.is_set():
                    step(*arguments)
            except FleetError as error:
                if not self._stopped.is_set():
                    on_failure(error)

        def collect(name: str, host: Handle) -> None:
            for reply in calls.result(host.collect.remote(), name):
                on_reply(reply)

        for job in [(self._heartbeat,), *((collect, *host) for host in self._hosts)]:
            threading.Thread(target=watch, args=job, daemon=True).start()

    def submit(self, nodes: Sequence[graph.Node]) -> graph.Receipt:
        receipt: graph.Receipt = calls.result(self._controller.submit.remote(nodes), _CONTROLLER)
        return receipt

    def upload(self, host: int, parcels: Mapping[int, Parcel]) -> None:
        name, actor = self._hosts[host]
        self._uploads.add(actor.deliver.remote(parcels), name)

    def compile(
        self, hosts: Sequence[int], program: int, code: bytes, options: bytes, devices: int
    ) -> tuple[list[bytes], list[bytes]]:
        chosen = [self._hosts[host] for host in hosts]
        refs = {name: a.compile.remote(program, code, options, devices) for name, a in chosen}
        shardings: list[tuple[list[bytes], list[bytes]]]
        shardings = [calls.result(ref, name) for name, ref in refs.items()]
        return shardings[0]

    def stop(self) -> None:
        """Ends every wait on an actor too. Hosts end with the slice that owns them."""
        self._stopped.set()
        for actor in (self._controller, *(host for _, host in self._hosts)):
            ray.kill(actor)

    def _heartbeat(self) -> None:
        timeout_wall_seconds = self._config.ray.heartbeat_timeout_wall_seconds
        timeout_wall_seconds += 2 * HEARTBEAT_MARGIN_WALL_SECONDS
        calls.heartbeats({_CONTROLLER: self._controller}, timeout_wall_seconds)
        self._uploads.check()
        self._stopped.wait(1)
