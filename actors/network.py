"""The network actor."""

from byways.actors.substrate import Pulse, Substrate
from byways.cluster.config.schema import Config
from byways.cluster.faults import Fault
from byways.cluster.network.sharing import Completion, NewFlows, SharedNetwork


class Network:
    """Owns the links' state and the flows in flight, and tells the controller when each ends."""

    def __init__(self, substrate: Substrate, config: Config) -> None:
        self._substrate = substrate
        self._network = SharedNetwork(config)

    def advance(
        self, time_ns: int, new_flows: NewFlows, new_faults: tuple[Fault, ...]
    ) -> Completion | None:
        return self._network.advance(time_ns, new_flows, new_faults)

    def heartbeat(self) -> Pulse:
        return self._substrate.pulse()

    def stop(self) -> None:
        """It has no threads to end."""
