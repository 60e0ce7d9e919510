"""Static SRv6 routes: an IPv6 destination is a 32-bit locator and up to six 16-bit uSIDs.

A uSID holds a tier (2 bits), a plane (3) and an index (11); that layout is assumed. The baselines
hash at each switch, which comes to the same as hashing here once, so they use these routes too.
"""

import numpy as np

from byways.cluster.network.packets.state import Record, Sim, compiled

LOCATOR = 0xFCBB_BB00
INDEX_BITS = 11
HOST_TIER, LEAF_TIER, SPINE_TIER, CORE_TIER = range(4)

_TIER_SHIFT = 14
_LOW_32 = np.uint64(0xFFFF_FFFF)


@compiled
def _prepend(packet: Record, tier: int, index: int) -> None:
    usid = np.uint64(tier << _TIER_SHIFT | packet.plane << INDEX_BITS | index)
    high = packet.address_high & _LOW_32
    packet.address_low = packet.address_low >> np.uint64(16) | high << np.uint64(48)
    packet.address_high = np.uint64(LOCATOR << 32) | usid << np.uint64(16) | high >> np.uint64(16)


@compiled
def write_route(sim: Sim, packet: Record, source: int, target: int) -> None:
    """Fills in the address from the packet's plane and path, starting with the last hop."""
    world = sim.world[0]
    source_leaf = source // world.hosts_per_leaf
    target_leaf = target // world.hosts_per_leaf
    packet.address_high = packet.address_low = 0
    _prepend(packet, HOST_TIER, target - target_leaf * world.hosts_per_leaf)
    if source_leaf != target_leaf:
        _prepend(packet, LEAF_TIER, target_leaf % world.leaves_per_pod)
        if source_leaf // world.leaves_per_pod != target_leaf // world.leaves_per_pod:
            _prepend(packet, SPINE_TIER, target_leaf // world.leaves_per_pod)
            _prepend(packet, CORE_TIER, packet.path // world.spines)
        _prepend(packet, SPINE_TIER, packet.path % world.spines)
    _prepend(packet, LEAF_TIER, source_leaf % world.leaves_per_pod)


@compiled
def next_link(switch: Record, packet: Record) -> int:
    """Shifts this switch's uSID out of the address, and looks up the one that follows."""
    high = (packet.address_high << np.uint64(16) | packet.address_low >> np.uint64(48)) & _LOW_32
    packet.address_high = np.uint64(LOCATOR << 32) | high
    packet.address_low <<= np.uint64(16)
    usid = np.int64(high >> np.uint64(16))
    index = usid & ((1 << INDEX_BITS) - 1)
    if usid >> _TIER_SHIFT > switch.tier:
        return int(switch.first_up + index * switch.up_stride)
    return int(switch.first_down + index * switch.down_stride)
