"""Pipeline training, with a stage on each slice or subslice.

The model is cut into chunks, and chunk c runs on stage c modulo the number of stages. A schedule
lists each stage's passes. One controller dispatches them all, and waits only at the end of a step.

    byways demo pipeline -- --schedule gpipe
    byways demo pipeline --tpu v5e-16 --shapes-only -- --model pathways-3b --subslices 4 \\
        --microbatches 64 --batch 2048 --seq-len 1024 --steps 1
"""

import argparse
import math
import re
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh

import byways
from byways import transformer
from byways.transformer import BATCH, PRESETS, Architecture, Model, Recipe

Weights = dict[str, Any]


class Task(NamedTuple):
    """One pass of one microbatch through one chunk."""

    direction: Literal["forward", "backward"]
    chunk: int
    microbatch: int


Schedule = list[list[Task]]  # each stage's tasks, in order


def gpipe(stages: int, microbatches: int) -> Schedule:
    """All forward passes, then all backward ones (arXiv 1811.06965)."""
    return [
        _alternate(stage, stages, microbatches, warm_up=microbatches) for stage in range(stages)
    ]


def one_f_one_b(stages: int, microbatches: int) -> Schedule:
    """The same bubble, but a stage holds at most `stages` microbatches (arXiv 2104.04473)."""
    return [_alternate(s, stages, microbatches, warm_up=stages - s - 1) for s in range(stages)]


def interleaved(stages: int, microbatches: int, chunks_each: int = 2) -> Schedule:
    """1F1B with several chunks on each stage, which divides the bubble by that number."""
    if microbatches % stages:
        raise byways.BywaysError(
            f"interleaving needs a multiple of the {stages} stages as microbatches, and there are "
            f"{microbatches}; valid is {math.ceil(microbatches / stages) * stages}"
        )
    lead = (chunks_each - 1) * stages
    return [
        _alternate(stage, stages, microbatches, lead + 2 * (stages - stage - 1), chunks_each)
        for stage in range(stages)
    ]


SCHEDULES = {"gpipe": gpipe, "1f1b": one_f_one_b, "interleaved": interleaved}


def _alternate(
    stage: int, stages: int, microbatches: int, warm_up: int, chunks_each: int = 1
) -> list[Task]:
    """After `warm_up` forward passes, forward and backward ones take turns."""
    forward, backward = deque[Task](), deque[Task]()
    for first in range(0, microbatches, stages):
        for turn in range(chunks_each):
            for microbatch in range(first, min(first + stages, microbatches)):
                forward.append(Task("forward", turn * stages + stage, microbatch))
                backward.append(
                    Task("backward", (chunks_each - 1 - turn) * stages + stage, microbatch)
                )
    tasks = [forward.popleft() for _ in range(min(warm_up, len(forward)))]
    while forward:
        tasks += [forward.popleft(), backward.popleft()]
    return tasks + list(backward)


def chunk_count(schedule: Schedule) -> int:
    return 1 + max(task.chunk for task in schedule[-1])


def dispatch_order(schedule: Schedule) -> list[Task]:
    """One order for a single controller, in which each task follows the one that it needs."""
    queues = [deque(tasks) for tasks in schedule]
    last = chunk_count(schedule) - 1
    order: dict[Task, None] = {}

    def is_ready(task: Task) -> bool:
        if task.direction == "forward":
            return task.chunk == 0 or task._replace(chunk=task.chunk - 1) in order
        if task.chunk == last:
            return task._replace(direction="forward") in order
        return task._replace(chunk=task.chunk + 1) in order

    while any(queues):
        ready = [queue.popleft() for queue in queues if queue and is_ready(queue[0])]
        if not ready:
            stuck = [queue[0] for queue in queues if queue]
            raise byways.BywaysError(f"this schedule deadlocks; its stages wait at {stuck}")
        order |= dict.fromkeys(ready)
    return list(order)


def stage_meshes(devices: Sequence[Any], stages: int | None, subslices: int) -> list[Mesh]:
    """Cuts each slice into `subslices` of whole hosts, and gives each stage one."""
    indices = sorted({device.slice_index for device in devices})
    slices = [[device for device in devices if device.slice_index == i] for i in indices]
    hosts = len({re.findall(r"task=\d+", repr(device))[0] for device in slices[0]})
    valid = [count for count in range(1, hosts + 1) if hosts % count == 0]
    if subslices not in valid:
        raise byways.BywaysError(
            f"{subslices} subslices would cut through a host, since a slice has {hosts}; "
            f"valid is --subslices {min(valid, key=lambda count: abs(count - subslices))}"
        )
    parts = [part for own in slices for part in np.split(np.array(own), subslices)]
    if stages is not None and not 1 <= stages <= len(parts):
        finer = [f", or --subslices {n}" for n in valid if n * len(slices) >= stages > 0]
        raise byways.BywaysError(
            f"{stages} stages need as many slices or subslices, and there are {len(parts)}; "
            f"valid is --stages {len(parts)}{''.join(finer[:1])}"
        )
    return [Mesh(part, ("fsdp",)) for part in parts[:stages]]


class Sums(NamedTuple):
    """What a chunk has added up over the microbatches so far."""

    grads: Weights
    loss: Array


class ChunkState(NamedTuple):
    """What a chunk keeps on its devices from step to step."""

    weights: Weights
    moments: Any
    sums: Sums


class Residuals(NamedTuple):
    """What a forward pass keeps for its backward pass."""

    tokens: Array | None  # only in the first chunk
    layer_inputs: Array
    output: Array | None  # only in the last chunk


class Chunk:
    """The jitted programs for some layers. The first chunk also embeds, and the last scores."""

    def __init__(self, model: Model, optimizer: Any, *, is_first: bool, is_last: bool) -> None:
        self.model = model
        self.is_first = is_first
        self.is_last = is_last
        self._optimizer = optimizer
        self._names = ["layers"]
        if is_first:
            self._names += ["embedding"]
        if is_last:
            self._names += ["final_norm", "unembedding"]
        shapes = {name: model.weight_shapes()[name] for name in self._names}
        state_shapes = transformer.state_shapes(model, optimizer, shapes)
        weights, moments = jax.tree.map(lambda x: x.sharding, state_shapes)
        replicated: Any = model.sharding()
        state = ChunkState(weights, moments, Sums(grads=weights, loss=replicated))
        by_batch = model.sharding(BATCH)
        self.init = jax.jit(self.init_chunk, out_shardings=state)
        self.forward = jax.jit(self.forward_pass)
        self.backward = jax.jit(
            self.backward_pass, out_shardings=(state.sums, by_batch), donate_argnums=0
        )
        self.update = jax.jit(
            self.update_chunk, out_shardings=(state, replicated), donate_argnums=0
        )

    def init_chunk(self, key: Array) -> ChunkState:
        whole = self.model.init(key)
        weights = {name: whole[name] for name in self._names}
        return ChunkState(weights, self._optimizer.init(weights), _no_sums(weights))

    def forward_pass(self, weights: Weights, x: Array) -> tuple[Array, Array]:
        """Returns the output, and each layer's input for the backward pass."""

        def step(x: Array, layer: Weights) -> tuple[Array, Array]:
            return transformer.apply_layer(self.model, x, layer), x

        if self.is_first:
            x = transformer.embed(self.model, weights, x)
        y, layer_inputs = lax.scan(step, x, weights["layers"])
        return self.model.place(y, BATCH), self.model.place(layer_inputs, None, BATCH)

    def backward_pass(
        self, sums: Sums, weights: Weights, kept: Residuals, incoming: Array
    ) -> tuple[Sums, Array | None]:
        """`incoming` is the output's gradient, or for the last chunk the targets."""
        model = self.model

        def mean_loss(outer: Weights, output: Array) -> Array:
            return -transformer.score(model, outer, output, incoming).mean()

        def step(dy: Array, primals: tuple[Array, Weights]) -> Any:
            _, pull_back = jax.vjp(partial(transformer.apply_layer, model), *primals)
            return pull_back(dy)

        loss = jnp.float32(0)
        outer = {name: weights[name] for name in self._names if name != "layers"}
        grads = jax.tree.map(jnp.zeros_like, outer)
        dy = incoming
        if self.is_last:
            loss, (grads, dy) = jax.value_and_grad(mean_loss, argnums=(0, 1))(outer, kept.output)
        dx, grads["layers"] = lax.scan(
            step, dy, (kept.layer_inputs, weights["layers"]), reverse=True
        )
        if kept.tokens is not None:
            _, pull_back = jax.vjp(partial(transformer.embed, model, tokens=kept.tokens), outer)
            grads["embedding"] = pull_back(dx)[0]["embedding"]
        sums = jax.tree.map(jnp.add, sums, Sums(grads, loss))
        return sums, None if self.is_first else dx

    def update_chunk(self, state: ChunkState, microbatches: int) -> tuple[ChunkState, Array]:
        grads, loss = jax.tree.map(lambda x: x / microbatches, state.sums)
        updates, moments = self._optimizer.update(grads, state.moments, state.weights)
        weights = optax.apply_updates(state.weights, updates)
        return ChunkState(weights, moments, _no_sums(weights)), loss


def _no_sums(weights: Weights) -> Sums:
    return Sums(grads=jax.tree.map(jnp.zeros_like, weights), loss=jnp.float32(0))


def make_chunks(
    arch: Architecture, recipe: Recipe, meshes: Sequence[Mesh], count: int, optimizer: Any
) -> list[Chunk]:
    """Layers that do not divide evenly go to the middle, since the ends have other work."""
    if arch.tied_embeddings:
        raise byways.BywaysError(
            "tied embeddings cannot be pipelined; valid is a model without them"
        )
    if count > arch.layers:
        raise byways.BywaysError(
            f"{count} chunks need as many layers, and there are {arch.layers}; valid is --layers "
            f"{count}"
        )
    each, extra = divmod(arch.layers, count)
    longer = sorted(range(count), key=lambda i: abs(2 * i + 1 - count))[:extra]
    chunks = []
    for i in range(count):
        layers = each + 1 if i in longer else each
        model = Model(replace(arch, layers=layers), recipe, meshes[i % len(meshes)])
        chunks.append(Chunk(model, optimizer, is_first=i == 0, is_last=i == count - 1))
    return chunks


def accumulate(
    chunks: Sequence[Chunk], states: Sequence[ChunkState], schedule: Schedule, tokens: Any
) -> list[ChunkState]:
    """Dispatches every pass, without waiting. `tokens` is [microbatch, sequence, length + 1]."""
    sums = [state.sums for state in states]
    kept: dict[tuple[int, int], Residuals] = {}  # by chunk and microbatch
    inputs: dict[Task, Array] = {}

    def send(x: Any, task: Task) -> None:
        inputs[task] = jax.device_put(x, chunks[task.chunk].model.sharding(BATCH))

    def forward(task: Task) -> None:
        chunk = chunks[task.chunk]
        if chunk.is_first:
            send(tokens[task.microbatch, :, :-1].copy(), task)
        x = inputs.pop(task)
        y, layer_inputs = chunk.forward(states[task.chunk].weights, x)
        kept[task.chunk, task.microbatch] = Residuals(
            tokens=x if chunk.is_first else None,
            layer_inputs=layer_inputs,
            output=y if chunk.is_last else None,
        )
        if chunk.is_last:
            send(tokens[task.microbatch, :, 1:].copy(), task._replace(direction="backward"))
        else:
            send(y, task._replace(chunk=task.chunk + 1))

    for task in dispatch_order(schedule):
        i = task.chunk
        if task.direction == "forward":
            forward(task)
            continue
        sums[i], dx = chunks[i].backward(
            sums[i], states[i].weights, kept.pop((i, task.microbatch)), inputs.pop(task)
        )
        if not chunks[i].is_first:
            send(dx, task._replace(chunk=i - 1))
    return [state._replace(sums=own) for state, own in zip(states, sums, strict=True)]


def train_step(
    chunks: Sequence[Chunk], states: Sequence[ChunkState], schedule: Schedule, tokens: np.ndarray
) -> tuple[list[ChunkState], Array]:
    """Returns the updated states once they are ready, and the mean loss."""
    states = accumulate(chunks, states, schedule, tokens)
    updated = [
        chunk.update(state, len(tokens)) for chunk, state in zip(chunks, states, strict=True)
    ]
    _, loss = updated[-1]
    return jax.block_until_ready([state for state, _ in updated]), loss


def counting_tokens(step: int, vocab: int, sequences: tuple[int, int], length: int) -> np.ndarray:
    """Each sequence counts up from a random token, and has one more as the last target."""
    starts = np.random.default_rng(step).integers(vocab, size=(*sequences, 1))
    return ((starts + np.arange(length + 1)) % vocab).astype(np.int32)


def train(options: argparse.Namespace) -> None:
    meshes = stage_meshes(jax.devices(), options.stages, options.subslices)
    stages = len(meshes)
    microbatches = options.microbatches
    schedule = SCHEDULES[options.schedule](stages, microbatches)
    count = chunk_count(schedule)
    arch = PRESETS[options.model]
    arch = replace(arch, layers=options.layers or max(arch.layers, count))
    large = Recipe(vocab_tiling=4 if arch.vocab > 2**16 else 1)
    recipe = Recipe(attention="dense", precision="f32") if options.model == "tiny" else large
    chunks = make_chunks(arch, recipe, meshes, count, optax.adamw(3e-3))
    unit = microbatches * meshes[0].size
    batch = options.batch or unit
    if batch % unit:
        valid = math.ceil(batch / unit) * unit
        raise SystemExit(f"--batch {batch} is not a multiple of {unit}; valid is {valid}")

    states = [chunk.init(np.array([0, i], np.uint32)) for i, chunk in enumerate(chunks)]
    jax.block_until_ready(states)
    bubble = (stages - 1) / (microbatches * count / stages + stages - 1)
    print(f"{stages} stages, {microbatches} microbatches: an ideal bubble of {bubble:.1%}")
    for step in range(options.steps):
        tokens = counting_tokens(
            step, arch.vocab, (microbatches, batch // microbatches), options.seq_len
        )
        start = time.perf_counter()
        with byways.span("step", step=step):
            states, loss = train_step(chunks, states, schedule, tokens)
        byways.record("loss", loss)
        print(f"step {step:3}  loss {loss:.3f}  {time.perf_counter() - start:.4f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PRESETS, default="tiny")
    parser.add_argument("--layers", type=int, help="default: the model's, and one for each chunk")
    parser.add_argument("--schedule", choices=SCHEDULES, default="1f1b")
    parser.add_argument("--stages", type=int, help="default: one for each subslice")
    parser.add_argument("--subslices", type=int, default=1, help="to cut each slice into")
    parser.add_argument("--microbatches", type=int, default=8)
    parser.add_argument("--batch", type=int, help="sequences in a step; default: the fewest")
    parser.add_argument("--seq-len", type=int, default=16)
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    if options.microbatches < 1:
        parser.error("valid is --microbatches 1 or more")
    try:
        train(options)
    except byways.BywaysError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
