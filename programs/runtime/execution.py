"""How a host computes shards: by running a program, or by cutting them from other shards."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from byways.programs.graph import Failure
from byways.programs.runtime import instructions as do
from byways.programs.runtime import ram
from byways.programs.runtime.instructions import Shard, Shards
from byways.programs.runtime.shard_store import Operands, TaskFailed
from byways.programs.tiling import cut_box

# Takes a callback's index and pickled arguments, and waits for its pickled results.
CallScript = Callable[[int, bytes], bytes | Failure]


class Executable(Protocol):
    """A program that is loaded on a host. `run` raises `TaskFailed` if it cannot finish."""

    compiled: do.Compiled
    result_bytes: int  # the real memory that one run's results take
    temporary_bytes: int

    def run(
        self, inputs: Sequence[Shards], call_script: CallScript | None = None
    ) -> Sequence[Shards]: ...


def run_program(
    program: Executable, run: do.Run, operands: Operands, call_script: CallScript
) -> Sequence[Shards]:
    if run.spread == "per shard":
        return _run_per_shard(program, run, operands)
    inputs = [operands.shards(operand, run.positions) for operand in run.inputs]
    _require_room("a program", program.result_bytes + program.temporary_bytes)
    return program.run(inputs, call_script)


def _run_per_shard(program: Executable, run: do.Run, operands: Operands) -> Sequence[Shards]:
    """Replicas usually share one object, and then they share one run and its results too."""
    inputs = {
        position: [operands.shard(operand, position) for operand in run.inputs]
        for position in run.positions
    }
    keys = {position: tuple(map(id, shards)) for position, shards in inputs.items()}
    distinct = {keys[position]: shards for position, shards in inputs.items()}
    _require_room("a program", len(distinct) * program.result_bytes + program.temporary_bytes)
    results = {key: program.run([{0: x} for x in shards]) for key, shards in distinct.items()}
    return [
        {position: results[key][index][0] for position, key in keys.items()}
        for index in range(len(run.outputs))
    ]


def build_shards(build: do.Build, operands: Operands) -> Shards:
    """A shard that needs no cutting is shared with its source, as are replicas with each other."""
    built: dict[tuple[int, ...], Shard] = {}
    shards = {}
    for target, sources in build.parts.items():
        parts = {source: operands.shard(build.source, source) for source in sources}
        key = (build.tiling.tiles[target], *map(id, parts.values()))
        if key not in built:
            if build.tiling.shard_shape != build.source_tiling.shard_shape:
                element_bytes = next(iter(parts.values())).itemsize
                _require_room("a reshard", math.prod(build.tiling.shard_shape) * element_bytes)
            built[key] = cut_box(build.tiling.box(target), build.source_tiling, parts)
        shards[target] = built[key]
    return shards


def flip_bit(flip: do.Flip, shards: Shards) -> Shards:
    """Changes a copy, since replicas and earlier values may share the shard."""
    changed = np.array(shards[flip.position], order="C")
    element = changed.reshape(-1)[flip.element : flip.element + 1]
    element.view(np.uint8)[flip.bit // 8] ^= 1 << flip.bit % 8
    return {**shards, flip.position: changed}


def _require_room(what: str, needed_bytes: int) -> None:
    if failure := ram.check_room(what, needed_bytes):
        raise TaskFailed(failure)
