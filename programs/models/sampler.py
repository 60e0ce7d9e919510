"""An RL sampler: it generates in chunks, from weights that a trainer sends it."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from byways.programs.models import decoding
from byways.programs.models.model import Model, Weights


class Sampler:
    def __init__(
        self, model: Model, trainer: Model, longest: int, chunk: int, sync_chunks: int
    ) -> None:
        """`chunk` tokens are drawn by each program. The weights travel in `sync_chunks` parts."""
        self._model, self._chunk = model, chunk
        self._begin = jax.jit(partial(decoding.begin, model, longest=longest))
        self._extend = jax.jit(partial(decoding.extend, model, count=chunk), donate_argnums=1)
        # JAX moves an array between slices directly only if it is cut alike on both.
        layout = np.reshape(trainer.mesh.devices, model.mesh.axis_sizes)
        staged = replace(model, mesh=Mesh(layout, model.mesh.axis_names))
        shapes = jax.tree.leaves(staged.weight_shapes())
        by_size = sorted(range(len(shapes)), key=lambda i: -shapes[i].size)
        self._parts = [by_size[i::sync_chunks] for i in range(min(sync_chunks, len(shapes)))]

        def stage_weights(leaves: list[Array]) -> list[Array]:
            return [leaf.astype(shapes[0].dtype) for leaf in leaves]

        def on_staged_mesh(sharding: NamedSharding) -> NamedSharding:
            """The trainer's mesh has one axis, which is all of this one's."""
            return staged.sharding(*(axes and staged.mesh.axis_names for axes in sharding.spec))

        trained = list(map(on_staged_mesh, jax.tree.leaves(trainer.weight_shardings())))
        self._stagers = [
            jax.jit(
                stage_weights,
                in_shardings=([trained[i] for i in part],),
                out_shardings=[shapes[i].sharding for i in part],
            )
            for part in self._parts
        ]
        self._shardings = jax.tree.leaves(model.weight_shardings())
        self._weights: Weights | None = None
        self.version = -1

    def sync(self, weights: Weights, version: int) -> None:
        """Each part crosses DCN while the trainer narrows the next. Nothing is waited for."""
        if version == self.version:
            return
        self._weights, self.version = None, version
        leaves, tree = jax.tree.flatten(weights)
        for part, stage in zip(self._parts, self._stagers, strict=True):
            sent = jax.device_put(
                stage([leaves[i] for i in part]), [self._shardings[i] for i in part]
            )
            for i, leaf in zip(part, sent, strict=True):
                leaves[i] = leaf
        self._weights = jax.tree.unflatten(tree, leaves)

    def sample(
        self, seed: tuple[int, int], prompts: np.ndarray, length: int
    ) -> tuple[Array, Array]:
        """Draws `length` tokens or more. Returns the sequences, and the draws' log-likelihoods."""
        draft = self._begin(self._weights, np.array(seed, np.uint32), prompts)
        for _ in range(-(-length // self._chunk)):
            draft = self._extend(self._weights, draft)
        return draft.tokens, draft.likelihoods
