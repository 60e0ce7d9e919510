"""The host actor."""

import threading
from collections.abc import Sequence
from typing import cast

from byways.actors.substrate import Handle, Pulse, Substrate
from byways.cluster.errors import FleetError, ProcessLostError
from byways.programs.runtime import instructions as do
from byways.programs.runtime.loader import Loader
from byways.programs.runtime.worker import Worker


class Host:
    """Stands for one or more TPU hosts: it holds shards, runs programs, and reports back."""

    def __init__(self, substrate: Substrate, name: str, process: int, controller: Handle) -> None:
        self._substrate = substrate
        self._name = name
        self._controller = controller
        self._has_reported = False
        loader = Loader(process)
        self.worker = Worker(loader.load, self._report)
        if process == 0:  # nearly every script starts on the first device
            threading.Thread(target=loader.warm_up, daemon=True).start()

    def follow(self, instructions: Sequence[do.Instruction]) -> None:
        self.worker.follow(instructions)

    def heartbeat(self) -> Pulse:
        """A lost message would leave someone waiting for ever, so one of its ends must die."""
        if crash := self.worker.crash:
            raise FleetError(f"{self._name} hit a bug in Byways; please report it:\n{crash}")
        if self._controller.has_missed_calls():
            raise ProcessLostError(f"a report of {self._name} did not reach the controller")
        for peer in cast(list[Handle], list(self.worker.peers.values())):
            if peer.has_missed_calls():
                peer.kill()
        return self._substrate.pulse()

    def stop(self) -> None:
        self.worker.stop()

    def _report(self, reports: list[do.Report]) -> None:
        if not self._has_reported:  # by now, the controller is surely up
            self._has_reported = True
            self._controller.prefer_latency()
        self._controller.tell("report", reports)
