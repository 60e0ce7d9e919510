"""The transformer cut into chunks that run on different devices, and one step over them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh

from byways.cluster.errors import ConfigError
from byways.programs.models import schedules, training, transformer
from byways.programs.models.architecture import Architecture, Recipe
from byways.programs.models.model import BATCH, Model, Weights


def stage_meshes(devices: Sequence[Any], stages: int | None, subslices: int) -> list[Mesh]:
    """Cuts each slice into `subslices` of whole hosts, and gives each stage one."""
    indices = sorted({device.slice_index for device in devices})
    slices = [[device for device in devices if device.slice_index == i] for i in indices]
    hosts = len({re.findall(r"task=\d+", repr(device))[0] for device in slices[0]})
    valid = [count for count in range(1, hosts + 1) if hosts % count == 0]
    if subslices not in valid:
        raise ConfigError(
            f"{subslices} subslices would cut through a host, since a slice has {hosts}; "
            f"valid is --subslices {min(valid, key=lambda count: abs(count - subslices))}"
        )
    parts = [part for own in slices for part in np.split(np.array(own), subslices)]
    if stages is not None and not 1 <= stages <= len(parts):
        finer = [f", or --subslices {n}" for n in valid if n * len(slices) >= stages > 0]
        raise ConfigError(
            f"{stages} stages need as many slices or subslices, and there are {len(parts)}; "
            f"valid is --stages {len(parts)}{''.join(finer[:1])}"
        )
    return [Mesh(part, ("fsdp",)) for part in parts[:stages]]


class ChunkState(NamedTuple):
    weights: Weights
    moments: Any
    sums: tuple[Weights, Array]  # over the microbatches so far: the gradients, and the loss


class Chunk:
    """Some layers. The first chunk also embeds, and the last also scores."""

    def __init__(self, model: Model, is_first: bool, is_last: bool, optimizer: Any) -> None:
        self.model, self.is_first, self.is_last = model, is_first, is_last
        self._optimizer = optimizer
        self._names = [
            "layers",
            *["embedding"] * is_first,
            *["final_norm", "unembedding"] * is_last,
        ]
        shapes = {name: model.weight_shapes()[name] for name in self._names}
        weights, moments = jax.tree.map(
            lambda x: x.sharding, training.state_shapes(model, optimizer, shapes)
        )
        whole: Any = model.sharding()
        state = ChunkState(weights, moments, (weights, whole))
        self.init = jax.jit(self.init_chunk, out_shardings=state)
        self.forward = jax.jit(self.forward_pass)
        between = model.sharding(BATCH)
        self.backward = jax.jit(
            self.backward_pass, out_shardings=(state.sums, between), donate_argnums=0
        )
        self.update = jax.jit(
            self.update_chunk, out_shardings=(state, model.sharding()), donate_argnums=0
        )

    def init_chunk(self, key: Array) -> ChunkState:
        whole = self.model.init(key)
        weights = {name: whole[name] for name in self._names}
        return ChunkState(weights, self._optimizer.init(weights), _no_sums(weights))

    def forward_pass(self, weights: Weights, x: Array) -> tuple[Array, Array]:
        """Returns the output, and each layer's input for the backward pass."""
        x = transformer.embed(self.model, weights, x) if self.is_first else x
        y, saved = transformer.layer_states(self.model, x, weights["layers"])
        return self.model.place(y, BATCH), self.model.place(saved, None, BATCH)

    def backward_pass(
        self, sums: tuple[Weights, Array], weights: Weights, kept: Any, incoming: Array
    ) -> tuple[tuple[Weights, Array], Array | None]:
        """`incoming` is the output's gradient, or for the last chunk the targets."""
        model, (tokens, saved, y), loss = self.model, kept, jnp.float32(0)
        outer = {name: weights[name] for name in self._names[1:]}
        grads = jax.tree.map(jnp.zeros_like, outer)
        if self.is_last:
            loss, (grads, incoming) = jax.value_and_grad(
                lambda w, y: -training.score(model, w, y, incoming).mean(), (0, 1)
            )(outer, y)

        def back(dy: Array, layer: tuple[Array, Weights]) -> Any:
            return jax.vjp(transformer.whole_layer(model), *layer)[1](dy)

        dx, layers = lax.scan(back, incoming, (saved, weights["layers"]), reverse=True)
        if self.is_first:
            [table] = jax.vjp(lambda w: transformer.embed(model, w, tokens), outer)[1](dx)
            grads["embedding"] = table["embedding"]
        sums = jax.tree.map(jnp.add, sums, (grads | {"layers": layers}, loss))
        return sums, None if self.is_first else dx

    def update_chunk(self, state: ChunkState, microbatches: int) -> tuple[ChunkState, Array]:
        grads, loss = jax.tree.map(lambda x: x / microbatches, state.sums)
        updates, moments = self._optimizer.update(grads, state.moments, state.weights)
        weights = optax.apply_updates(state.weights, updates)
        return ChunkState(weights, moments, _no_sums(weights)), loss


def _no_sums(weights: Weights) -> tuple[Weights, Array]:
    return jax.tree.map(jnp.zeros_like, weights), jnp.float32(0)


def make_chunks(
    arch: Architecture, recipe: Recipe, meshes: Sequence[Mesh], count: int, optimizer: Any
) -> list[Chunk]:
    """Layers that do not divide evenly go to the middle, since the ends have other work."""
    if arch.tied_embeddings:
        raise ConfigError("tied embeddings cannot be pipelined; valid is a model without them")
    if count > arch.layers:
        raise ConfigError(
            f"{count} chunks need as many layers, and there are {arch.layers}; valid is --layers "
            f"{count}"
        )
    each, extra = divmod(arch.layers, count)
    longer = sorted(range(count), key=lambda i: abs(2 * i + 1 - count))[:extra]
    return [
        Chunk(
            Model(replace(arch, layers=each + (i in longer)), recipe, meshes[i % len(meshes)]),
            i == 0,
            i == count - 1,
            optimizer,
        )
        for i in range(count)
    ]


def accumulate(
    chunks: Sequence[Chunk], states: Sequence[ChunkState], schedule: schedules.Schedule, tokens: Any
) -> list[ChunkState]:
    """Dispatches every pass, and waits for none. `tokens` is [microbatch, sequence, length + 1]."""
    sums, kept = [state.sums for state in states], {}
    arriving: dict[schedules.Task, Any] = {}

    def send(x: Any, direction: Any, chunk: int, microbatch: int) -> None:
        sent = jax.device_put(x, chunks[chunk].model.sharding(BATCH))
        arriving[schedules.Task(direction, chunk, microbatch)] = sent

    for task in schedules.dispatch_order(schedule):
        direction, index, microbatch = task
        chunk, weights = chunks[index], states[index].weights
        if direction == "forward":
            if chunk.is_first:
                send(tokens[microbatch, :, :-1].copy(), *task)
            y, saved = chunk.forward(weights, x := arriving.pop(task))
            kept[index, microbatch] = (
                x if chunk.is_first else None,
                saved,
                y if chunk.is_last else None,
            )
            if chunk.is_last:
                send(tokens[microbatch, :, 1:].copy(), "backward", index, microbatch)
            else:
                send(y, "forward", index + 1, microbatch)
            del x, y, saved
        else:
            sums[index], dx = chunk.backward(
                sums[index], weights, kept.pop(task[1:]), arriving.pop(task)
            )
            if not chunk.is_first:
                send(dx, "backward", index - 1, microbatch)
    return [state._replace(sums=own) for state, own in zip(states, sums, strict=True)]
