"""What both levels of the fabric's model take, and what they give."""

from dataclasses import dataclass

import numpy as np

from byways.cluster.faults import Fault
from byways.cluster.network.fabric import Fabric
from byways.cluster.network.transports import Transport
from byways.cluster.topology import Floats, Ints


@dataclass(frozen=True)
class Setup:
    fabric: Fabric
    transport: Transport
    faults: tuple[Fault, ...] = ()  # all timed
    seed: int = 0


@dataclass(frozen=True)
class Transfers:
    """Entry i of each array describes one flow from a host to another."""

    sources: Ints
    targets: Ints
    size_bytes: Ints
    start_seconds: Floats

    def __len__(self) -> int:
        return len(self.sources)


@dataclass(frozen=True)
class Results:
    """A flow ends when its sender gets the last ACK, or gives up."""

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
