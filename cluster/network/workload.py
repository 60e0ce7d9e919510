"""What both levels of the fabric's model take, and what they give."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from byways.cluster.faults import Fault
from byways.cluster.network.fabric import Fabric
from byways.cluster.network.transports import Transport
from byways.cluster.topology import Floats, Ints


@dataclass(frozen=True)
class Setup:
    """The network that flows cross: its fabric, its transport and what goes wrong in it."""

    fabric: Fabric
    transport: Transport
    faults: tuple[Fault, ...] = ()  # all timed
    seed: int = 0


@dataclass(frozen=True)
class Transfers:
    """The flows to simulate. Entry i of each array describes one, from a host to another."""

    sources: Ints
    targets: Ints
    size_bytes: Ints
    start_seconds: Floats

    def __len__(self) -> int:
        return len(self.sources)

    def reordered(self, order: Ints) -> "Transfers":
        return Transfers(**{name: values[order] for name, values in vars(self).items()})

    @staticmethod
    def joined(parts: Sequence["Transfers"]) -> "Transfers":
        return Transfers(
            sources=np.concatenate([part.sources for part in parts]),
            targets=np.concatenate([part.targets for part in parts]),
            size_bytes=np.concatenate([part.size_bytes for part in parts]),
            start_seconds=np.concatenate([part.start_seconds for part in parts]),
        )


@dataclass(frozen=True)
class Results:
    """What became of the flows. One ends when its sender gets the last ACK, or gives up."""

    end_seconds: Floats
    failed: Ints  # the flows that gave up
    sample_seconds: Floats
    delivered_bytes: Floats  # by all flows, up to each sample
    counts: dict[str, int]


def flow_keys(sources: Ints, targets: Ints) -> Ints:
    """What the switches hash. Flows between the same hosts differ, as their ports would."""
    pairs = sources << 20 | targets
    order = np.argsort(pairs, kind="stable")
    repeats = np.empty_like(pairs)
    repeats[order] = np.arange(len(pairs)) - np.searchsorted(pairs[order], pairs[order])
    return np.asarray(pairs << 8 ^ repeats)
