"""Turns graph nodes into instructions for hosts, and tracks where each shard's bytes rest.

Every host's instructions follow the one order of the nodes, and a `Send` is always issued before
its `Receive`. So no two hosts can wait for each other.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from byways.cluster.topology import Devices, Fleet, HostMap
from byways.programs import graph
from byways.programs.graph import Move, Operand, ShardRef, shard_refs
from byways.programs.runtime import instructions as do
from byways.programs.tiling import Pieces, identity_pieces, plan_pieces


@lru_cache(maxsize=1024)
def owned_positions(host_map: HostMap, devices: Devices) -> dict[int, tuple[int, ...]]:
    """For each host process, the positions in `devices` of the devices that it owns."""
    owned = defaultdict(list)
    for position, device in enumerate(devices):
        owned[host_map.process_of(device)].append(position)
    return {host: tuple(positions) for host, positions in sorted(owned.items())}


def running_hosts(host_map: HostMap, devices: Devices, per_shard: bool) -> tuple[int, ...]:
    """The hosts that run a program: all its owners, or else only the gang's lead host."""
    owners = tuple(owned_positions(host_map, devices))
    return owners if per_shard else owners[:1]


def move_pieces(fleet: Fleet, move: Move) -> Pieces:
    if not move.reshard:
        return identity_pieces(move.tiling)
    return plan_pieces(fleet, move.source.tiling, move.source.devices, move.tiling, move.devices)


@dataclass
class _Resting:
    """Where a value's shards were made, and the hosts that have since got copies."""

    shards: int
    homes: dict[int, tuple[int, ...]]
    copies: dict[int, set[int]] = field(default_factory=dict)

    def is_whole_on(self, host: int) -> bool:
        return len(self.homes.get(host, ())) + len(self.copies.get(host, ())) == self.shards

    def is_on(self, host: int, shard: int) -> bool:
        return shard in self.copies.get(host, ()) or shard in self.homes.get(host, ())

    def home_of(self, shard: int) -> int:
        return next(host for host, shards in self.homes.items() if shard in shards)


class Placement:
    """Values that are not real, under `--shapes-only`, rest nowhere and need no instructions."""

    def __init__(self, host_map: HostMap) -> None:
        self._host_map = host_map
        self._programs: dict[int, graph.Load] = {}
        self._resting: dict[int, _Resting] = {}
        self.next_send_key = -1
        self._issued: dict[int, list[do.Instruction]] = defaultdict(list)

    def add(self, node: graph.Node) -> int:
        """Issues `node`'s instructions. Returns how many hosts will answer its ticket."""
        match node:
            case graph.Compute(real=True):
                self._compute(node)
            case graph.Free():
                self._free(node.values)
            case graph.Wait():
                return self._confirm(node)
            case graph.Read():
                return self._read(node)
            case graph.Upload(real=True):
                for host in self._rest_with_owners(node.result, node.devices):
                    self._issued[host].append(do.Receive(node.result))
            case graph.Transfer():
                self._transfer([move for move in node.moves if move.real])
            case graph.Load():
                self._programs[node.program] = node
            case graph.Unload():
                load = self._programs.pop(node.program)
                for host in running_hosts(self._host_map, load.devices, load.per_shard):
                    self._issued[host].append(node)
        return 0

    def take(self) -> dict[int, list[do.Instruction]]:
        """The instructions issued since the last call, by host."""
        issued, self._issued = self._issued, defaultdict(list)
        return issued

    def _compute(self, node: graph.Compute) -> None:
        load = self._programs[node.program]
        everywhere = tuple(range(len(load.devices)))
        homes = owned_positions(self._host_map, load.devices)
        if not load.per_shard:
            homes = {running_hosts(self._host_map, load.devices, False)[0]: everywhere}
        for host, positions in homes.items():
            self._fetch(host, self._needed(host, node.inputs, positions))
        for host, positions in homes.items():
            own = positions if load.per_shard else None
            run = do.Run(node.program, node.inputs, node.outputs, own, load.colocated)
            self._issued[host].append(run)
        for value in node.outputs:
            self._resting[value] = _Resting(len(everywhere), homes)

    def _needed(
        self, host: int, operands: Iterable[Operand], positions: Iterable[int]
    ) -> Iterable[ShardRef]:
        for operand in operands:
            if not isinstance(operand, int):
                yield from (operand[i] for i in positions)
            elif not self._resting[operand].is_whole_on(host):
                yield from ((operand, i) for i in positions)

    def _transfer(self, moves: list[Move]) -> None:
        needed: dict[int, list[ShardRef]] = defaultdict(list)
        builds: list[tuple[int, do.Build]] = []
        for move in moves:
            pieces = move_pieces(self._host_map.fleet, move)
            parts = defaultdict(list)
            for source, target in zip(
                pieces.sources.tolist(), pieces.targets.tolist(), strict=True
            ):
                parts[target].append(source)
            operand, tiling = move.source.operand, move.source.tiling
            refs = shard_refs(operand, len(move.source.devices))
            for host, targets in self._rest_with_owners(move.result, move.devices).items():
                own = {target: tuple(parts[target]) for target in targets}
                needed[host] += [refs[source] for sources in own.values() for source in sources]
                builds.append((host, do.Build(move.result, move.tiling, operand, tiling, own)))
        for host, shards in needed.items():
            self._fetch(host, shards)
        for host, build in builds:
            self._issued[host].append(build)

    def _fetch(self, host: int, shards: Iterable[ShardRef]) -> None:
        """Brings to `host` those of `shards` that are not there yet."""
        by_home = defaultdict(list)
        for value, shard in shards:
            resting = self._resting[value]
            if not resting.is_on(host, shard):
                by_home[resting.home_of(shard)].append((value, shard))
                resting.copies.setdefault(host, set()).add(shard)
        for home, refs in by_home.items():
            key, self.next_send_key = self.next_send_key, self.next_send_key - 1
            self._issued[home].append(do.Send(key, host, tuple(refs)))
            self._issued[host].append(do.Receive(key, home, tuple(graph.value_ids(tuple(refs)))))

    def _rest_with_owners(self, value: int, devices: Devices) -> dict[int, tuple[int, ...]]:
        homes = owned_positions(self._host_map, devices)
        self._resting[value] = _Resting(len(devices), homes)
        return homes

    def _confirm(self, node: graph.Wait) -> int:
        by_host = defaultdict(list)
        for operand in node.operands:
            for value in filter(self._resting.__contains__, graph.value_ids(operand)):
                resting = self._resting[value]
                refs = [] if isinstance(operand, int) else [i for v, i in operand if v == value]
                for host in set(map(resting.home_of, refs)) or resting.homes:
                    by_host[host].append(value)
        for host, values in by_host.items():
            self._issued[host].append(do.Confirm(node.ticket, tuple(values)))
        return len(by_host)

    def _read(self, node: graph.Read) -> int:
        by_host = defaultdict(list)
        for value, shard in node.shards:
            if value in self._resting:
                by_host[self._resting[value].home_of(shard)].append((value, shard))
        for host, shards in by_host.items():
            self._issued[host].append(do.Return(node.ticket, tuple(shards)))
        return len(by_host)

    def _free(self, values: Iterable[int]) -> None:
        by_host = defaultdict(list)
        for value in values:
            if resting := self._resting.pop(value, None):
                for host in resting.homes.keys() | resting.copies.keys():
                    by_host[host].append(value)
        for host, dropped in by_host.items():
            self._issued[host].append(do.Drop(tuple(dropped)))
