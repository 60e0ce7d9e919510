"""Times a job's flows at the packet level."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from byways.cluster.network.links import Links, Traffic
from byways.cluster.network.workload import Setup, Transfers

_SHRINKING_ROUNDS = 3


class FlowEnd(NamedTuple):
    """When a flow ends, and whether that is because its sender gave up."""

    time_ns: int
    failed: bool


class PacketReplay:
    """Finds when a job's flows end, by running them through the packet simulator.

    Each new flow or fault replays all that has started since the network was last idle.
    """

    def __init__(self) -> None:
        self._transfers: dict[int, Transfers] = {}  # by flow: one for each pair of hosts
        self._ends: dict[int, FlowEnd] = {}
        self._replayed_setup: Setup | None = None

    def add(
        self, links: Links, time_ns: int, flows: Mapping[int, tuple[Traffic, ...]], idle: bool
    ) -> None:
        if idle:
            self._transfers.clear()
            self._ends.clear()
        for flow, parts in flows.items():
            if not parts:
                self._cut_short(links.dcn.setup, flow, time_ns)
                continue
            sources, targets, size_bytes = links.dcn.host_pairs(*links.dcn_pieces(*parts))
            if len(sources):
                self._transfers[flow] = Transfers(
                    sources=sources,
                    targets=targets,
                    size_bytes=np.ceil(size_bytes).astype(np.int64),
                    start_seconds=np.full(len(sources), time_ns / 1e9),
                )
        has_new_flows = self._transfers.keys() != self._ends.keys()
        if self._transfers and (has_new_flows or self._replayed_setup != links.dcn.setup):
            self._replay(links.dcn.setup)

    def _cut_short(self, setup: Setup, flow: int, time_ns: int) -> None:
        """A replay cannot stop a flow, so a cancelled one shrinks until it ends about now."""
        for _ in range(_SHRINKING_ROUNDS):
            if (end_ns := self.end_of(flow).time_ns) <= time_ns:
                return
            whole = self._transfers[flow]
            start_ns = 1e9 * whole.start_seconds[0]
            sent_bytes = whole.size_bytes * ((time_ns - start_ns) / (end_ns - start_ns))
            size_bytes = np.maximum(sent_bytes, 1).astype(np.int64)
            self._transfers[flow] = replace(whole, size_bytes=size_bytes)
            self._replay(setup)

    def _replay(self, setup: Setup) -> None:
        from byways.cluster.network.packets.run import simulate  # loading Numba takes a second

        parts = list(self._transfers.values())
        results = simulate(setup, Transfers.joined(parts))
        self._replayed_setup = setup
        owners = np.repeat(list(self._transfers), [len(part) for part in parts])
        ack_seconds = 4e-6 * setup.fabric.link_latency_us  # the data is there before the last ACK
        for flow in self._transfers:
            end_seconds = results.end_seconds[owners == flow].max() - ack_seconds
            failed = flow in owners[results.failed]
            self._ends[flow] = FlowEnd(time_ns=round(1e9 * end_seconds), failed=failed)

    def end_of(self, flow: int) -> FlowEnd:
        return self._ends.get(flow, FlowEnd(time_ns=0, failed=False))
