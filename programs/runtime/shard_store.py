"""A host's shards, and the instructions that act on them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from byways.programs.graph import Failure, Operand, ShardRef, Unload, value_ids
from byways.programs.runtime import instructions as do
from byways.programs.runtime.instructions import HostReply, Parcel
from byways.programs.tiling import cut_box

Shards = Mapping[int, NDArray[Any]]  # by position in a device list


HOST_LOST = Failure(
    "DATA_LOSS", "a real host process was lost, and this array with it; that was no simulated fault"
)


class Executable(Protocol):
    def run(self, inputs: Sequence[Shards]) -> Sequence[Shards] | Failure: ...


class ShardStore:
    """Shards are never written to, so values may share them freely and donation needs no copy."""

    def __init__(
        self,
        send: Callable[[int, int, Parcel], None],
        receive: Callable[[int, int | None], Parcel | None],
        reply: Callable[[HostReply], None],
    ) -> None:
        self._send, self._receive, self._reply = send, receive, reply
        self._values: dict[int, Shards | Failure] = {}
        self.forgetful = False  # some host has been replaced, so a value may be missing
        self.programs: dict[int, Executable] = {}

    def __len__(self) -> int:
        return len(self._values)

    def execute(self, instruction: do.Instruction) -> None:
        try:
            self._execute(instruction)
        except (LookupError, ValueError, TypeError) as error:
            if not isinstance(instruction, do.Run | do.Build):
                raise
            # The host before this one held the shard, or a client sent arrays that do not match.
            misfit = Failure("INVALID_ARGUMENT", f"the shards do not fit the request: {error!r}")
            made = instruction.outputs if isinstance(instruction, do.Run) else (instruction.result,)
            self._values |= dict.fromkeys(made, HOST_LOST if self.forgetful else misfit)

    def _execute(self, instruction: do.Instruction) -> None:
        match instruction:
            case do.Run():
                outputs = self._failure(value_ids(*instruction.inputs)) or self._run(instruction)
                for i, value in enumerate(instruction.outputs):
                    self._values[value] = outputs if isinstance(outputs, Failure) else outputs[i]
            case do.Drop(values):
                for value in values:
                    self._values.pop(value, None)
            case do.Confirm(ticket, values):
                self._reply(HostReply(ticket, self._failure(values) or Parcel.pack({})))
            case do.Return(ticket, shards):
                self._reply(HostReply(ticket, self._pack(shards)))
            case do.Send(key, host, shards):
                self._send(host, key, self._pack(shards))
            case do.Receive(key, sender, values):
                if (parcel := self._receive(key, sender)) is None:
                    self._values |= dict.fromkeys(values, HOST_LOST)
                else:
                    self._store(parcel)
            case do.Build():
                failure = self._failure(value_ids(instruction.source))
                self._values[instruction.result] = failure or self._build(instruction)
            case Unload(program):
                self.programs.pop(program, None)

    def _run(self, run: do.Run) -> Sequence[Shards] | Failure:
        program = self.programs[run.program]
        if run.positions is None:
            return program.run([self._whole(operand) for operand in run.inputs])
        if run.together:
            return program.run([{i: self._shard(x, i) for i in run.positions} for x in run.inputs])
        # Replicas usually share one object, and then they share one run and its results too.
        results: dict[tuple[int, ...], Sequence[Shards]] = {}
        outputs: list[dict[int, NDArray[Any]]] = [{} for _ in run.outputs]
        for position in run.positions:
            inputs = [self._shard(operand, position) for operand in run.inputs]
            key = tuple(map(id, inputs))
            if key not in results:
                result = program.run([{0: shard} for shard in inputs])
                if isinstance(result, Failure):
                    return result
                results[key] = result
            for output, shards in zip(outputs, results[key], strict=True):
                output[position] = shards[0]
        return outputs

    def _build(self, build: do.Build) -> Shards:
        built: dict[tuple[int, ...], NDArray[Any]] = {}
        shards = {}
        for target, sources in build.parts.items():
            parts = {source: self._shard(build.source, source) for source in sources}
            key = (build.tiling.tiles[target], *map(id, parts.values()))
            if key not in built:
                built[key] = cut_box(build.tiling.box(target), build.source_tiling, parts)
            shards[target] = built[key]
        return shards

    def _failure(self, values: Iterable[int]) -> Failure | None:
        for value in values:
            if isinstance(
                held := self._values.get(value, HOST_LOST if self.forgetful else None), Failure
            ):
                return held
        return None

    def _shards(self, value: int) -> Shards:
        held = self._values[value]
        assert not isinstance(held, Failure)
        return held

    def _whole(self, operand: Operand) -> Shards:
        if isinstance(operand, int):
            return self._shards(operand)
        return {i: self._shards(value)[shard] for i, (value, shard) in enumerate(operand)}

    def _shard(self, operand: Operand, position: int) -> NDArray[Any]:
        value, shard = (operand, position) if isinstance(operand, int) else operand[position]
        return self._shards(value)[shard]

    def _pack(self, refs: Iterable[ShardRef]) -> Parcel:
        return Parcel.pack(
            {
                (v, shard): self._failure([v]) or self._shards(v).get(shard, HOST_LOST)
                for v, shard in refs
            }
        )

    def _store(self, parcel: Parcel) -> None:
        for (value, position), shard in parcel.unpack().items():
            held = self._values.setdefault(value, {})
            if isinstance(shard, Failure):
                self._values[value] = shard
            elif isinstance(held, dict):
                held[position] = shard
