"""The slice actor."""

import threading
from collections import Counter
from collections.abc import Sequence

from byways.actors.host import Host
from byways.actors.substrate import Handle, Pulse, Spot, Substrate
from byways.actors.watch import CHECK_EVERY_WALL_SECONDS, Watch, await_start, find_lost
from byways.cluster.config.schema import Config
from byways.cluster.errors import FleetError
from byways.programs.controller.hosts import HostAddress

_MOST_REPLACEMENTS = 5  # of one host; past that, the script itself is probably what kills it


class Slice:
    """Owns the lives of one slice's hosts: it starts them, watches them and replaces them."""

    def __init__(
        self, substrate: Substrate, config: Config, index: int, controller: Handle
    ) -> None:
        self._substrate = substrate
        self._config = config
        self._index = index
        self._controller = controller
        self._stopped = threading.Event()
        self._checking = threading.Lock()
        self._replacements: Counter[int] = Counter()
        self._failure: FleetError | None = None
        self.watches: dict[int, Watch] = {}  # by host process

    def start(self, nodes: Sequence[str]) -> None:
        """Starts a host on each of `nodes`, and returns once the controller knows them all."""
        timeout_wall_seconds = self._config.ray.start_timeout_wall_seconds
        spots = self._substrate.reserve(nodes, f"slice {self._index}", timeout_wall_seconds)
        processes = self._config.host_map.processes_of_slice(self._index)
        for process, spot in zip(processes, spots, strict=True):
            self._start_host(process, spot)
        pings = {watch.actor.name: watch.ping() for watch in self.watches.values()}
        for process, pulse in zip(processes, await_start(pings, timeout_wall_seconds), strict=True):
            self._introduce(process, pulse, replaces_because=None)
        self.check_hosts()
        threading.Thread(target=self._keep_watch, daemon=True).start()

    def check_hosts(self) -> None:
        with self._checking:
            lost = find_lost(list(self.watches.values()))
            for process, watch in list(self.watches.items()):
                if watch in lost and not self._stopped.is_set():
                    self._replace(process, lost[watch])

    def heartbeat(self) -> Pulse:
        if self._failure:
            raise self._failure
        return self._substrate.pulse()

    def stop(self) -> None:
        self._stopped.set()
        for watch in self.watches.values():
            watch.actor.kill()

    def _keep_watch(self) -> None:
        try:
            while not self._stopped.wait(CHECK_EVERY_WALL_SECONDS):
                self.check_hosts()
        except FleetError as error:
            self._failure = error

    def _replace(self, process: int, reason: str) -> None:
        """On this actor's own node, since Ray may not know yet that the host's has gone."""
        self.watches[process].actor.kill()
        self._replacements[process] += 1
        if self._replacements[process] > _MOST_REPLACEMENTS:
            raise FleetError(
                f"{reason}, after {_MOST_REPLACEMENTS} replacements. If memory ran out, lower "
                "ray.max_host_processes or use --shapes-only"
            )
        self._start_host(process, spot=None)
        self._introduce(process, self._substrate.pulse(), replaces_because=reason)

    def _start_host(self, process: int, spot: Spot) -> None:
        name = f"host {process % self._config.host_map.per_slice} of slice {self._index}"
        if self._replacements[process]:
            name += f" (replacement {self._replacements[process]})"
        host = self._substrate.start(Host, name, name, process, self._controller, spot=spot)
        self.watches[process] = Watch(host, self._config.ray, self._substrate.pulse().node)

    def _introduce(self, process: int, where: Pulse, replaces_because: str | None) -> None:
        address = HostAddress(
            index=process,
            mailbox=self.watches[process].actor,
            node=where.node,
            node_ram_bytes=where.node_ram_bytes,
        )
        self._controller.ask("add_host", address, replaces_because).result()
