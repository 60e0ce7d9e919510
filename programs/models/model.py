"""A model on a mesh: its weights, and how they and its activations are sharded."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from byways.programs.models.architecture import Architecture, Recipe
from byways.programs.models.matmul import quantize

Axes = tuple[str, ...] | str | None  # of one dimension
Weights = dict[str, Any]  # by name; "layers" holds the layers' own, stacked

BATCH = ("dp", "fsdp", "expert")
_SHARDS = ("fsdp", "expert", "context")  # a dense weight is cut over these until it is used
EXPERT_SHARDS = ("fsdp", "context")
_MATRICES = {"q", "k", "v", "out", "gate", "up", "down"}  # in int8, each channel has a scale


@dataclass(frozen=True)
class _Weight:
    """One weight's shape, and the mesh axes that cut each of its dimensions."""

    shape: tuple[int, ...]
    axes: tuple[Axes, ...]


@dataclass(frozen=True)
class Model:
    """An architecture and a recipe on a mesh. It describes the weights, and holds none.

    The mesh may have any of `architecture.AXES`. Those that it lacks count as size 1.
    """

    arch: Architecture
    recipe: Recipe
    mesh: Mesh | AbstractMesh

    @property
    def dtype(self) -> Any:
        """The type of activations."""
        return jnp.float32 if self.recipe.precision == "f32" else jnp.bfloat16

    def size(self, *axes: str) -> int:
        """How many parts those mesh axes cut a dimension into."""
        return math.prod(self.mesh.shape.get(axis, 1) for axis in axes)

    def spec(self, *dimensions: Axes) -> PartitionSpec:
        """The given axes for each dimension, without those of size 1."""
        named = [(axes,) if isinstance(axes, str) else axes or () for axes in dimensions]
        return PartitionSpec(
            *(tuple(a for a in axes if self.size(a) > 1) or None for axes in named)
        )

    def sharding(self, *dimensions: Axes) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(*dimensions))

    def place(self, x: Array, *dimensions: Axes) -> Array:
        """Constrains `x` to `sharding(*dimensions)`."""
        placed: Array = jax.lax.with_sharding_constraint(x, self.sharding(*dimensions))
        return placed

    def weight_shapes(self) -> Weights:
        dtype = jnp.float32 if self.recipe.weight_dtype == "f32" else jnp.bfloat16

        def describe(weight: _Weight, *stack: int) -> jax.ShapeDtypeStruct:
            sharding = self.sharding(*(None for _ in stack), *weight.axes)
            return jax.ShapeDtypeStruct((*stack, *weight.shape), dtype, sharding=sharding)

        layers = {n: describe(w, self.arch.layers) for n, w in self._layer_weights().items()}
        if self.recipe.weight_dtype == "int8":
            for name, weight in self._quantized_weights().items():
                scale = _Weight((1, weight.shape[1]), (None, weight.axes[1]))
                layers[f"{name}_scale"] = describe(scale, self.arch.layers)
                layers[name] = layers[name].update(dtype=jnp.int8)
        return {"layers": layers, **{n: describe(w) for n, w in self._outer_weights().items()}}

    def weight_spec(self, name: str) -> PartitionSpec:
        """How one layer's weight of that name is cut."""
        return self.spec(*self._layer_weights()[name].axes)

    def weight_shardings(self) -> Weights:
        shardings: Weights = jax.tree.map(lambda weight: weight.sharding, self.weight_shapes())
        return shardings

    def init(self, key: Array) -> Weights:
        """Random weights. Call it under `jax.jit`, with `out_shardings=weight_shardings()`."""
        if self.recipe.weight_dtype == "int8":
            wide = replace(self, recipe=replace(self.recipe, weight_dtype="bf16"))
            return self.quantized(wide.init(key))
        shapes, tree = jax.tree.flatten_with_path(self.weight_shapes())

        def draw(key: Array, name: str, like: jax.ShapeDtypeStruct) -> Array:
            if name.endswith("norm"):
                return jnp.ones(like.shape, like.dtype)
            fan_in = like.shape[-2]
            if name == "embedding":  # a lookup sums one row; a tied table is a matmul's weight too
                fan_in = like.shape[-1] if self.arch.tied_embeddings else 1
            elif name in ("out", "down", "unembedding"):  # so that training starts near uniform
                fan_in *= 2 * self.arch.layers
            return jax.random.normal(key, like.shape, like.dtype) / math.sqrt(fan_in)

        keys = jax.random.split(key, len(shapes))
        drawn = [draw(keys[i], path[-1].key, like) for i, (path, like) in enumerate(shapes)]
        weights: Weights = jax.tree.unflatten(tree, drawn)
        return weights

    def quantized(self, weights: Weights) -> Weights:
        """Turns bf16 weights into those of this model, whose `weight_dtype` is int8."""
        layers = dict(weights["layers"])
        for name in self._quantized_weights():
            layers[name], scale = quantize(layers[name], "int8", axis=1)
            layers[f"{name}_scale"] = scale.astype(jnp.bfloat16)
        return {**weights, "layers": layers}

    def gathered(self, name: str, weight: Array) -> Array:
        """Undoes FSDP's cut, in the narrow type. The gradient is reduce-scattered likewise."""
        axes = {**self._layer_weights(), **self._outer_weights()}[name].axes
        narrow = weight if weight.dtype.itemsize == 1 else weight.astype(self.dtype)
        whole = (None if part in (_SHARDS, EXPERT_SHARDS) else part for part in axes)
        return self.place(self.place(narrow, *axes), *whole)

    def _quantized_weights(self) -> dict[str, _Weight]:
        """The weights that int8 applies to. Experts' stay in bf16."""
        weights = self._layer_weights().items()
        return {name: w for name, w in weights if name in _MATRICES and len(w.shape) == 2}

    def _outer_weights(self) -> dict[str, _Weight]:
        d = self.arch.d_model
        vocab = self.arch.vocab
        weights = {
            "embedding": _Weight((vocab, d), ("tp", _SHARDS)),
            "final_norm": _Weight((d,), (None,)),
        }
        if not self.arch.tied_embeddings:
            weights["unembedding"] = _Weight((d, vocab), (_SHARDS, "tp"))
        return weights

    def _layer_weights(self) -> dict[str, _Weight]:
        arch = self.arch
        d = arch.d_model
        q = arch.heads * arch.head_dim
        kv = arch.kv_heads * arch.head_dim
        weights = {
            "attention_norm": _Weight((d,), (None,)),
            "q": _Weight((d, q), (_SHARDS, "tp")),
            "k": _Weight((d, kv), (_SHARDS, "tp")),
            "v": _Weight((d, kv), (_SHARDS, "tp")),
            "out": _Weight((q, d), ("tp", _SHARDS)),
        }
        if not arch.parallel_block:
            weights["mlp_norm"] = _Weight((d,), (None,))
        up = _Weight((d, arch.d_ff), (_SHARDS, "tp"))
        down = _Weight((arch.d_ff, d), ("tp", _SHARDS))
        if arch.experts:
            weights["router"] = _Weight((d, arch.experts), (_SHARDS, None))
            up = _Weight((arch.experts, *up.shape), ("expert", EXPERT_SHARDS, "tp"))
            down = _Weight((arch.experts, *down.shape), ("expert", "tp", EXPERT_SHARDS))
        if arch.mlp_gated:
            weights["gate"] = up
        return weights | {"up": up, "down": down}
