"""The controller actor."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import uvloop

from byways.actors.substrate import Handle, Pulse, Substrate
from byways.cluster.faults import Fault
from byways.cluster.network.sharing import Completion, NewFlows
from byways.programs.controller.hosts import HostAddress
from byways.programs.controller.state import FleetSettings, FleetState
from byways.programs.journal import JournalPage
from byways.programs.runtime import instructions as do

if TYPE_CHECKING:
    from byways.programs.protocol.server import ProtocolServer

_T = TypeVar("_T")


class Controller:
    """Serves the protocol and owns the fleet's state. Its methods pass work to one event loop."""

    def __init__(self, substrate: Substrate, settings: FleetSettings, network: Handle) -> None:
        self._substrate = substrate
        self._network = network
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="controller", daemon=True).start()
        self._server: ProtocolServer | None = None
        self.state = self._call(lambda: FleetState(settings, self._advance_network))

    # From the launcher.

    def load_server(self) -> None:
        from byways.programs.protocol.server import ProtocolServer  # which takes seconds to load

        self._server = self._call(lambda: ProtocolServer(self.state))

    def listen(self, host: str, port: int) -> str:
        """Starts serving, and returns HOST:PORT."""
        assert self._server is not None
        return self.run(self._server.start(host, port))

    def next_page(self) -> JournalPage:
        return self.run(self.state.next_page())

    def hurry_page(self) -> None:
        self._loop.call_soon_threadsafe(self.state.hurry_page)

    def activity(self) -> str:
        """What takes wall time now, in words for the user."""
        if self._server is None or not self._server.has_clients:
            return "the script is in its own code, such as imports, and has not connected"
        return self._call(self.state.activity) or "the script is in its own code, such as tracing"

    def restart(self, timeout_wall_seconds: float) -> None:
        """With many controllers: lets time pass until the ended script may start again."""
        self.wait_for_clients(timeout_wall_seconds)
        self.run(self.state.restart())

    def wait_for_clients(self, timeout_wall_seconds: float | None) -> None:
        if self._server:
            self.run(self._server.wait_for_clients(timeout_wall_seconds))

    def disconnect_clients(self) -> None:
        if self._server:
            self.run(self._server.stop())

    def finish(self) -> JournalPage:
        """Plays out all that was dispatched, and returns the last page. Nothing runs after it."""
        return self.run(self.state.finish())

    def fail(self, reason: str) -> None:
        self._loop.call_soon_threadsafe(self.state.fail, reason)

    def heartbeat(self) -> Pulse:
        """A host that has missed instructions is of no more use, and its slice will replace it."""
        for host in self.state.hosts.all():
            handle = cast(Handle, host.address.mailbox)
            if handle.has_missed_calls():
                handle.kill()
        return self._substrate.pulse()

    def stop(self) -> None:
        self.fail("the fleet has ended")

    # From slices and hosts.

    def add_host(self, address: HostAddress, replaces_because: str | None) -> None:
        cast(Handle, address.mailbox).prefer_latency()
        self._call(lambda: self.state.add_host(address, replaces_because))

    def report(self, reports: Sequence[do.Report]) -> None:
        self._loop.call_soon_threadsafe(self.state.hosts.take_reports, reports)

    def run(self, coroutine: Coroutine[Any, Any, _T]) -> _T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _call(self, function: Callable[[], _T]) -> _T:
        async def call() -> _T:
            return function()

        return self.run(call())

    def _advance_network(
        self, time_ns: int, new_flows: NewFlows, new_faults: tuple[Fault, ...]
    ) -> Completion | None:
        """It has no deadline: if the network freezes, the launcher ends it."""
        return cast(
            Completion | None, self._network.call("advance", time_ns, new_flows, new_faults)
        )
