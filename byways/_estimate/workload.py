"""A job for the built-in transformer, and the program that it lowers to."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from byways._estimate.mesh import make_mesh, resolve_axes
from byways.cluster.errors import ConfigError
from byways.cluster.topology import Fleet
from byways.programs.models import decoding, training
from byways.programs.models.architecture import AXES, Architecture, Recipe
from byways.programs.models.cache import cache_shapes
from byways.programs.models.model import BATCH, Model

Task = Literal["train", "prefill", "decode"]


@dataclass(frozen=True)
class Workload:
    """One step of the built-in transformer on a fleet, which is what gets estimated.

    `batch` counts sequences in the whole fleet. For decode, `seq_len` is the cache's length.
    """

    fleet: Fleet
    arch: Architecture
    recipe: Recipe
    ici: Mapping[str, int]
    dcn: Mapping[str, int]
    batch: int
    seq_len: int
    task: Task = "train"

    @property
    def tokens(self) -> int:
        return self.batch * (1 if self.task == "decode" else self.seq_len)

    def mesh(self) -> AbstractMesh:
        """Axes go in a fixed order, which gives the busiest the nearest neighbours."""
        for name in (*self.ici, *self.dcn):
            if name not in AXES:
                raise ConfigError(f"there is no mesh axis {name!r}; valid are {', '.join(AXES)}")
        ici, dcn = resolve_axes(self.fleet, self.ici, self.dcn)
        used = [name for name in AXES if ici.get(name, 1) * dcn.get(name, 1) > 1] or ["dp"]
        return make_mesh(
            self.fleet,
            ici={name: ici.get(name, 1) for name in used},
            dcn={name: dcn.get(name, 1) for name in used},
        )

    def function(self, mesh: Mesh | AbstractMesh) -> tuple[Any, tuple[Any, ...]]:
        """One step as a jitted function, and the shapes of its arguments."""
        model = Model(self.arch, self.recipe, mesh)
        self.check(mesh)

        def integers(*shape: int) -> jax.ShapeDtypeStruct:
            sharding = model.sharding(*(BATCH, "context")[: len(shape)])
            return jax.ShapeDtypeStruct(shape, jnp.int32, sharding=sharding)

        tokens = integers(self.batch, self.seq_len)
        if self.task == "train":
            optimizer = training.adamw(3e-4)
            state = training.state_shapes(model, optimizer)
            return training.make_step(model, optimizer), (state, tokens, tokens)
        weights = model.weight_shapes()
        if self.task == "prefill":
            prefill = jax.jit(partial(decoding.prefill, model, capacity=self.seq_len))
            return prefill, (weights, tokens)
        cache = cache_shapes(model, self.batch, self.seq_len)
        step = jax.jit(partial(decoding.decode, model), donate_argnums=1)
        return step, (weights, cache, integers(self.batch), integers())

    def check(self, mesh: Mesh | AbstractMesh) -> None:
        """Refuses what does not divide, naming both numbers and a fix."""
        size = Model(self.arch, self.recipe, mesh).size
        if self.task != "train" and size("context") > 1:
            raise ConfigError(f"context is {size('context')}, but {self.task} needs context: 1")
        if self.task == "train" and self.recipe.weight_dtype == "int8":
            raise ConfigError(
                "weight_dtype is int8, which cannot be trained; valid are f32 and bf16"
            )
        self._check_dimensions(size)
        self._check_batch(size)

    def _check_dimensions(self, size: Callable[..., int]) -> None:
        """`size` gives the product of some mesh axes."""
        arch = self.arch
        sharded = [
            ("d_model", arch.d_model, ("fsdp", "expert", "context")),
            ("d_model", arch.d_model, ("tp",)),
            ("heads", arch.heads, ("tp",)),
            ("d_ff", arch.d_ff, ("tp",)),
            ("vocab", arch.vocab, ("tp",)),
            ("kv_heads", arch.kv_heads, ("tp",) if size("tp") % arch.kv_heads else ()),
            ("experts", arch.experts or 1, ("expert",)),
            ("seq_len", self.seq_len, ("context",)),
        ]
        for name, length, axes in sharded:
            if length % (parts := size(*axes)):
                used = " x ".join(axis for axis in axes if size(axis) > 1)
                raise ConfigError(
                    f"{name} is {length}, which {used} = {parts} does not divide; valid is "
                    f"{used} = {math.gcd(length, parts)}, with the other devices on dp"
                )

    def _check_batch(self, size: Callable[..., int]) -> None:
        devices = self.fleet.devices
        if self.batch % (parts := size(*BATCH)):
            valid = math.ceil(self.batch / parts) * parts
            raise ConfigError(
                f"the batch is {self.batch} sequences, which dp x fsdp x expert = {parts} does not "
                f"divide; valid is {valid}, or {valid / devices:g} for each device"
            )
        own = self.seq_len // size("context")
        tiles = self.recipe.vocab_tiling
        if own % tiles:
            raise ConfigError(
                f"a device has {own} tokens of each sequence, which vocab_tiling = {tiles} does "
                f"not divide; valid is {math.gcd(own, tiles)}"
            )
