"""Decides which hosts really compute each value, and brings its inputs' bytes there.

Every host's instructions follow the one order of the client's requests, and a task waits only for
earlier ones. So no two hosts can wait for each other.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from byways.cluster.topology import Devices, HostMap
from byways.programs.controller.errors import RequestError
from byways.programs.controller.hosts import HostLink, Hosts, Relay, Task, outcomes
from byways.programs.controller.values import Array, Home, ShardRef, Value
from byways.programs.graph import Failure, Move
from byways.programs.runtime import instructions as do


@dataclass(frozen=True)
class HostProgram:
    """A program as hosts know it. The source is kept for any host that replaces one of them."""

    number: int
    name: str
    devices: Devices
    spread: do.Spread
    source: do.Source


@lru_cache(maxsize=1024)
def owned_positions(host_map: HostMap, devices: Devices) -> dict[int, tuple[int, ...]]:
    """For each host process, the positions in `devices` of the devices that it owns."""
    owned = defaultdict(list)
    for position, device in enumerate(devices):
        owned[host_map.process_of(device)].append(position)
    return {host: tuple(positions) for host, positions in sorted(owned.items())}


@lru_cache(maxsize=1024)
def _running_positions(
    host_map: HostMap, devices: Devices, spread: do.Spread
) -> dict[int, tuple[int, ...]]:
    """A program whose devices communicate runs on the first of their hosts alone."""
    owned = owned_positions(host_map, devices)
    return {min(owned): tuple(range(len(devices)))} if spread == "gang" else owned


class Placement:
    """Turns a client's requests into instructions for hosts. It gets only intact real values."""

    def __init__(self, host_map: HostMap, hosts: Hosts) -> None:
        self._host_map = host_map
        self._hosts = hosts
        self._program_numbers = itertools.count()
        self._delivery_keys = itertools.count()

    async def load(
        self, name: str, source: do.Source, devices: Devices, spread: do.Spread
    ) -> tuple[HostProgram, list[do.Compiled]]:
        """Has the hosts compile a program. If one dies meanwhile, its replacement does."""
        program = HostProgram(next(self._program_numbers), name, devices, spread, source)
        indices = _running_positions(self._host_map, devices, spread)
        try:
            results: list[do.Outcome] = [do.HOST_LOST]
            while do.HOST_LOST in results:
                tasks = [self._load_on(self._hosts[index], program) for index in indices]
                self._hosts.flush()
                results = await outcomes(tasks)
            for result in results:
                if isinstance(result, Failure):
                    raise RequestError.of(result)
        except BaseException:
            self.unload(program)
            raise
        return program, [result for result in results if isinstance(result, do.Compiled)]

    def unload(self, program: HostProgram) -> None:
        for host in self._hosts.all():
            if program.number in host.programs:
                host.programs.remove(program.number)
                self._hosts.tell(host, do.Unload(program.number))

    def run(
        self,
        client: int,
        program: HostProgram,
        inputs: Sequence[Array],
        outputs: Sequence[Value],
        relay: Relay | None = None,
    ) -> list[Task]:
        instruction = partial(
            do.Run,
            client=client,
            program=program.number,
            inputs=tuple(array.operand_id for array in inputs),
            outputs=tuple(value.number for value in outputs),
            spread=program.spread,
            calls_back=relay is not None,
        )
        homes = []
        running = _running_positions(self._host_map, program.devices, program.spread)
        for index, positions in running.items():
            host = self._hosts[index]
            if program.number not in host.programs:
                self._load_on(host, program)
            self._bring(host, _needed(host, inputs, positions))
            own = partial(instruction, positions=positions)
            made = self._hosts.start(host, own, relay, f"computing {program.name} on CPUs")
            homes.append(Home(host, positions, made))
        for value in outputs:
            value.homes = homes
        return [home.made for home in homes]

    def copy(self, copies: Sequence[tuple[Array, Move, Value]]) -> None:
        """Builds each value from its source array, on the hosts that own its devices."""
        needed: dict[HostLink, list[ShardRef]] = defaultdict(list)
        builds = []
        for source, move, result in copies:
            for index, parts in _parts_by_host(self._host_map, move).items():
                host = self._hosts[index]
                needed[host] += [source.ref(i) for sources in parts.values() for i in sources]
                builds.append((host, source, result, parts))
        for host, refs in needed.items():
            self._bring(host, refs)
        for host, source, result, parts in builds:
            build = partial(
                do.Build,
                result=result.number,
                tiling=result.spec.tiling,
                source=source.operand_id,
                source_tiling=source.spec.tiling,
                parts=parts,
            )
            result.homes = (*result.homes, Home(host, tuple(parts), self._hosts.start(host, build)))

    def store(self, value: Value, shards: do.Shards) -> None:
        homes = []
        for index, positions in owned_positions(self._host_map, value.spec.devices).items():
            host = self._hosts[index]
            parcel = do.Parcel.pack({(value.number, i): shards[i] for i in positions})
            made = self._hosts.start(host, partial(do.Store, parcel=parcel))
            homes.append(Home(host, positions, made))
        value.homes = homes
        if value.spec.shard_bytes > do.SMALL_BYTES:  # or it would keep a whole batch in memory
            self._hosts.flush()

    def fetch(self, refs: Iterable[ShardRef]) -> list[Task]:
        """Asks for the shards' bytes. Each task's outcome is a parcel, or a failure."""
        tasks: dict[Task, None] = {}
        names: dict[HostLink, list[do.ShardId]] = defaultdict(list)
        for value, position in refs:
            home = value.home_of(position)
            if value.spec.shard_bytes * len(home.positions) > do.SMALL_BYTES:
                names[home.host].append((value.number, position))
                continue
            # JAX asks for one shard at a time, so one trip fetches all of a small value.
            if home.host not in value.fetched:
                whole = tuple((value.number, each) for each in home.positions)
                value.fetched[home.host] = self._return(home.host, whole)
            tasks[value.fetched[home.host]] = None
        return [*tasks, *(self._return(host, tuple(own)) for host, own in names.items())]

    def drop(self, values: Iterable[Value]) -> None:
        numbers = defaultdict(list)
        for value in values:
            for host in {*(home.host for home in value.homes), *value.copies}:
                numbers[host].append(value.number)
        for host, dropped in numbers.items():
            self._hosts.tell(host, do.Drop(tuple(dropped)))

    def cancel(self, client: int) -> None:
        for host in self._hosts.all():
            self._hosts.tell(host, do.Cancel(client))

    def _load_on(self, host: HostLink, program: HostProgram) -> Task:
        host.programs.add(program.number)
        load = partial(do.Load, program=program.number, source=program.source)
        return self._hosts.start(host, load, activity=f"compiling {program.name} for CPUs")

    def _return(self, host: HostLink, shards: tuple[do.ShardId, ...]) -> Task:
        return self._hosts.start(host, partial(do.Return, shards=shards))

    def _bring(self, host: HostLink, refs: Iterable[ShardRef]) -> None:
        """Has those of the shards sent to `host` that are not there yet."""
        by_sender = defaultdict(list)
        for value, position in refs:
            sender = value.home_of(position).host
            if sender is not host and position not in value.copies.get(host, ()):
                by_sender[sender].append((value.number, position))
                value.copies.setdefault(host, set()).add(position)
        for sender, names in by_sender.items():
            key = next(self._delivery_keys)
            shards = tuple(names)
            self._hosts.tell(sender, do.Send(key, sender.incarnation, host.incarnation, shards))
            self._hosts.tell(host, do.Receive(key, sender.incarnation, shards))


def known_failure(arrays: Iterable[Array]) -> Failure | None:
    """A real failure of these arrays that the controller knows of without asking a host."""
    for array in arrays:
        for value in array.values:
            if value.failure:
                return value.failure
        if any(home.host.is_lost for home in array.homes()):
            return do.HOST_LOST
    return None


def _needed(
    host: HostLink, arrays: Iterable[Array], positions: Iterable[int]
) -> Iterable[ShardRef]:
    """The shards that a run at `positions` reads, less whole values that are plainly there."""
    for array in arrays:
        value = array.operand
        if isinstance(value, Value):
            own = sum(len(home.positions) for home in value.homes if home.host is host)
            if own + len(value.copies.get(host, ())) == len(value.spec.devices):
                continue
        yield from map(array.ref, positions)


@lru_cache(maxsize=1024)
def _parts_by_host(host_map: HostMap, move: Move) -> Mapping[int, Mapping[int, tuple[int, ...]]]:
    """By host and by the target's shard there, the source's shards that it is cut from."""
    pieces = move.pieces(host_map.fleet)
    sources = defaultdict(list)
    for source, target in zip(pieces.sources.tolist(), pieces.targets.tolist(), strict=True):
        sources[target].append(source)
    return {
        host: {target: tuple(sources[target]) for target in targets}
        for host, targets in owned_positions(host_map, move.target.devices).items()
    }
