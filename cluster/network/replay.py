"""Times a job's flows at the packet level."""

from collections.abc import Mapping

import numpy as np

from byways.cluster.network.links import Links, Traffic
from byways.cluster.network.workload import Setup, Transfers
from byways.cluster.topology import Floats, Ints


class PacketReplay:
    """Each new flow or fault replays all that has started since the network was last idle."""

    def __init__(self) -> None:
        self._pieces: dict[int, tuple[Ints, Ints, Ints, Floats]] = {}
        self._ends: dict[int, tuple[int, bool]] = {}
        self._setup: Setup | None = None

    def add(
        self, links: Links, time_ns: int, flows: Mapping[int, tuple[Traffic, ...]], idle: bool
    ) -> None:
        if idle:
            self._pieces, self._ends = {}, {}
        for flow, parts in flows.items():
            sources, targets, size_bytes = links.dcn.host_pairs(*links.dcn_pieces(*parts))
            if len(sources):
                starts = np.full(len(sources), time_ns / 1e9)
                self._pieces[flow] = sources, targets, np.ceil(size_bytes).astype(np.int64), starts
        if self._pieces and (
            self._setup != links.dcn.setup or self._pieces.keys() != self._ends.keys()
        ):
            self._replay(links.dcn.setup)

    def _replay(self, setup: Setup) -> None:
        from byways.cluster.network.packets.run import simulate  # loading Numba takes a second

        transfers = Transfers(*map(np.concatenate, zip(*self._pieces.values(), strict=True)))
        results, self._setup = simulate(setup, transfers), setup
        owners = np.repeat(list(self._pieces), [len(piece[0]) for piece in self._pieces.values()])
        ack_seconds = 4e-6 * setup.fabric.link_latency_us  # the data is there before the last ACK
        for flow in self._pieces:
            end_seconds = results.end_seconds[owners == flow].max() - ack_seconds
            self._ends[flow] = round(1e9 * end_seconds), flow in owners[results.failed]

    def end_of(self, flow: int) -> tuple[int, bool]:
        """When it ends, and whether it fails."""
        return self._ends.get(flow, (0, False))
