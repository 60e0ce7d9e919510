"""The simulator's records. Times are nanoseconds, and sizes are bytes on the wire."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np

_Function = TypeVar("_Function", bound=Callable[..., Any])
Record = Any  # one element of a structured array


def compiled(function: _Function) -> _Function:
    """Nothing here allocates, and counting references to the arrays would halve the speed."""
    jit: Any = numba.njit
    return cast(_Function, jit(function, _nrt=False, error_model="numpy", forceinline=True))


def _record(**fields: str) -> np.dtype[Any]:
    """Takes the names of the fields of each type."""
    pairs = [(name, kind) for kind, names in fields.items() for name in names.split()]
    return np.dtype(pairs, align=True)


NONE = -1

# Packets, and the other events that use a packet's record.
DATA, TRIMMED, SACK, NACK, PROBE, PROBE_REPLY, PORT_FREE, PAUSE, RESUME, TIMER = range(10)
PACKET = _record(
    f8="time sent_time",
    u8="address_high address_low bitmap",  # the outer IPv6 destination; a SACK's 64 packets
    i8="target_address",
    i4="next flow psn cumulative link path size",  # `link`: the one that it last crossed
    i2="slot",  # its entropy value's place in the flow's set
    u1="kind plane marked wants_ack last_hop_trim live_planes",
)

# One direction of a cable, with the queues before it. Control packets go first.
PORT = _record(
    f8="free_time ns_per_byte loss queue_limit ecn_min ecn_max",
    i4="queued_bytes held_bytes data_head data_tail control_head control_tail "
    "switch host",  # the switch at its far end, and the host at its near end, or NONE
    u1="plane waking paused pausing withdrawn",
)

# A switch's static table: the next uSID's index picks a link up or down.
SWITCH = _record(i4="first_up up_stride first_down down_stride", u1="tier")
HOST = _record(i4="first_flow flows turn live_planes")

UNSTARTED, RUNNING, DONE, FAILED = range(4)
FLOW = _record(
    f8="end_time progress_time acked_sent_time probe_time base_rtt "
    "window window_limit credit mean_delay adjust_time decrease_time adapt_time",
    i8="size first_address",
    i4="source target packets first_entry entries first_slot route_epoch "
    "next_psn acked in_flight lost retries next_probe sweep "  # the sender
    "unadjusted_bytes calm_bytes period_bytes ignored_bytes "  # NSCC
    "received unacked_bytes low_unacked high_unacked requested last_path",  # the receiver
    u1="state peer_planes wants_adapt nak_sent last_plane",
)

# A flow's ring of packets in flight: the sender's view, and the receiver's bitmap.
SENT, LOST, ACKED = range(3)
ENTRY = _record(f8="sent_time", i4="path", i2="slot", u1="state arrived")

# An entropy value. While `home` is retired, `path` is a backup, or NONE if the plane has no more.
SLOT = _record(i4="home path", u1="plane skips")
PLANE_STATE = _record(i2="turn shuffle backups")  # by flow and plane

# What all flows share: the clock, the settings and the counters.
WORLD = _record(
    f8="now ticks_per_ns hop_delay switch_delay network_rtt target_delay scale",
    u8="random",
    i8="tick delivered_bytes data_packets trims drops retired restored last_drop_time",
    i4="free_head free_count unfinished planes hosts_per_leaf leaves_per_pod spines paths "
    "links_per_plane hosts payload header slots ecn_skips trim_skips most_skips pause_bytes "
    "resume_bytes route_epoch",
    u1="mrc roce ecn_on_last_hop",
)


class Sim(NamedTuple):
    """The whole state of a simulation, as arrays of the records above that Numba can pass."""

    world: Any  # one record
    packets: Any
    wheel: Any  # the first and last event of each tick
    ports: Any
    switches: Any
    hosts: Any
    flows: Any
    entries: Any
    slots: Any
    plane_states: Any
    retry_times: Any
    memory: Any  # how often each packet's place in the receivers' memory has been written


@compiled
def random_share(sim: Sim) -> float:
    """Xorshift64, from 0 to 1."""
    x = sim.world[0].random
    x ^= x << np.uint64(13)
    x ^= x >> np.uint64(7)
    x ^= x << np.uint64(17)
    sim.world[0].random = x
    return float(x >> np.uint64(11)) / 2.0**53
