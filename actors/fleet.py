"""Starts the actors, replaces hosts that die, and is the proxy's way to reach them all."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence

import ray

from byways.actors import calls
from byways.actors.calls import Handle, Named
from byways.actors.controller import HEARTBEAT_MARGIN_WALL_SECONDS, ControllerActor
from byways.actors.network import NetworkActor
from byways.actors.slice import SliceActor
from byways.cluster.config.schema import Config
from byways.cluster.errors import FleetError, ProcessLostError
from byways.programs import graph
from byways.programs.runtime.instructions import Compiled, HostReply, Parcel, Source

_CONTROLLER = "the controller"
_MOST_REPLACEMENTS = 5  # of one host; past that, the script itself is probably what kills it


class RayFleet:
    """Ray must be connected. Ray ends the actors when this process disconnects or dies."""

    def __init__(self, config: Config, shared: bool) -> None:
        self._config = config
        self._stopped = threading.Event()
        self._uploads = calls.Unawaited()
        self._compiled: dict[int, tuple[Sequence[int], Source]] = {}
        self._replacements = [0] * config.host_map.processes
        # Only hosts may be on other nodes, so that losing a node loses only what can be replaced.
        here = {"label_selector": calls.on_node()}
        self._slices = [
            SliceActor.options(**here).remote(config, i) for i in range(config.fleet.slices)
        ]
        network = NetworkActor.options(**here).remote(config)
        self._controller = ControllerActor.options(**here).remote(
            config, shared, self._slices, network
        )
        self.nodes = config.host_map.spread(_usable_nodes())
        placed = self._started(
            {f"slice {i}": a.start.remote(self.nodes[i]) for i, a in enumerate(self._slices)}
        )
        self._hosts: list[Named] = [host for hosts in placed for host in hosts]
        ready = {name: host.meet.remote(self._hosts) for name, host in self._hosts}
        ready["the network actor"] = network.heartbeat.remote()
        ready[_CONTROLLER] = self._controller.sends_issued.remote()
        self._started(ready)
        calls.collect_garbage_rarely()

    def listen(
        self,
        on_reply: Callable[[HostReply], None],
        on_lost: Callable[[dict[int, str]], None],
        on_failure: Callable[[FleetError], None],
    ) -> None:
        """`on_lost` gets why each of some hosts is given up, and returns once they are replaced."""

        def watch(step: Callable[..., None], *arguments: object) -> None:
            try:
                while not self._stopped.is_set():
                    step(*arguments)
            except FleetError as error:
                if not self._stopped.is_set():
                    on_failure(error)

        def collect(index: int) -> None:
            name, host = self._hosts[index]
            try:
                for reply in calls.result(host.collect.remote(), name):
                    on_reply(reply)
            except ProcessLostError:  # the heartbeats see to it
                self._stopped.wait(0.2)

        for job in [(self._heartbeat, on_lost), *((collect, i) for i in range(len(self._hosts)))]:
            threading.Thread(target=watch, args=job, daemon=True).start()

    def submit(self, nodes: graph.Graph) -> graph.Receipt:
        for _, node in nodes:
            if isinstance(node, graph.Unload):
                self._compiled.pop(node.program, None)
        receipt: graph.Receipt = calls.result(self._controller.submit.remote(nodes), _CONTROLLER)
        return receipt

    def upload(self, host: int, parcels: Mapping[int, Parcel]) -> None:
        name, actor = self._hosts[host]
        self._uploads.add(actor.deliver.remote(parcels), name)

    def compile(self, hosts: Sequence[int], program: int, source: Source) -> list[Compiled]:
        """Outlasts the loss of a host: it tries again until the replacement is there."""
        while not self._stopped.is_set():
            chosen = [self._hosts[host] for host in hosts]
            refs = {name: a.compile.remote(program, source) for name, a in chosen}
            try:
                compiled: list[Compiled] = [calls.result(ref, n) for n, ref in refs.items()]
            except ProcessLostError:
                time.sleep(0.5)
                continue
            self._compiled[program] = hosts, source
            if chosen == [self._hosts[host] for host in hosts]:
                return compiled
        raise FleetError("the fleet has ended")

    def replace(self, lost: Mapping[int, str]) -> None:
        """No graph may be submitted meanwhile. The new hosts have the programs, but no arrays."""
        for index, reason in lost.items():
            self._replacements[index] += 1
            if self._replacements[index] > _MOST_REPLACEMENTS:
                raise FleetError(
                    f"{reason}, after {_MOST_REPLACEMENTS} replacements. {calls.MEMORY_MEND}"
                )
            owner = index // self._config.host_map.per_slice
            [self._hosts[index]] = self._started(
                {f"slice {owner}": self._slices[owner].replace.remote(index)}
            )
        sent = calls.result(self._controller.sends_issued.remote(), _CONTROLLER)
        for index, (name, host) in enumerate(self._hosts):
            try:
                self._started({name: host.meet.remote(self._hosts, list(lost), sent)})
                for program, (hosts, source) in list(self._compiled.items()):
                    if index in lost and index in hosts:
                        self._started({name: host.compile.remote(program, source)})
            except ProcessLostError:  # it too; the next heartbeat will say so
                continue

    def stop(self) -> None:
        """Ends every wait on an actor too. Hosts end with the slice that owns them."""
        self._stopped.set()
        for actor in (self._controller, *(host for _, host in self._hosts)):
            ray.kill(actor)

    def _started(self, refs: Mapping[str, calls.Ref]) -> list[Handle]:
        timeout_wall_seconds = self._config.ray.start_timeout_wall_seconds
        return calls.results(
            refs, timeout_wall_seconds + HEARTBEAT_MARGIN_WALL_SECONDS, calls.START_TIMEOUT_KEY
        )

    def _heartbeat(self, on_lost: Callable[[dict[int, str]], None]) -> None:
        timeout_wall_seconds = self._config.ray.heartbeat_timeout_wall_seconds
        timeout_wall_seconds += 2 * HEARTBEAT_MARGIN_WALL_SECONDS
        reasons = self._uploads.failed() | calls.heartbeats(
            {_CONTROLLER: self._controller}, timeout_wall_seconds
        )
        if lost := {i: reasons[name] for i, (name, _) in enumerate(self._hosts) if name in reasons}:
            on_lost(lost)
        self._stopped.wait(1)


def _usable_nodes() -> list[str]:
    """This process's own first. A node with no CPUs, as a head often is, gets no hosts."""
    here = ray.get_runtime_context().get_node_id()
    nodes = [n["NodeID"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]
    return sorted(nodes, key=lambda node: (node != here, node)) or [here]
