"""Reinforcement learning with a sampler, a reward and a trainer, each on its own slice.

A small transformer learns to add one to each digit of a string (3907 becomes 4018). It never sees
an answer, only the share of digits that it got right. Samplers may run ahead of the trainer.

    byways demo rl -- --off-policy-steps 2
    byways demo rl --tpu v6e-16 --shapes-only -- --model llama3.1-8b --steps 20
"""

import argparse
import math
import os
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

import byways
from byways import transformer
from byways.transformer import PRESETS, Model, Recipe

Weights = dict[str, Any]

DIGITS = 10
PROMPTS = 32  # in each step
GROUP = 8  # completions for each prompt
CLIP = 0.2  # how far from 1 a likelihood ratio still counts
OPTIMIZER = transformer.adamw(learning_rate=2e-3)


@dataclass(frozen=True)
class Size:
    """How large a job is, besides its model."""

    recipe: Recipe
    prompt: int
    longest: int  # of a completion
    chunk: int  # tokens that one program draws


SMALL = Size(Recipe(attention="dense", remat="none", precision="f32"), prompt=4, longest=4, chunk=2)
LARGE = Size(Recipe(vocab_tiling=8), prompt=512, longest=1024, chunk=128)


class Sampler:
    """Generates completions on its own slice, from weights that the trainer sends it."""

    def __init__(self, model: Model, trainer: Model, size: Size, sync_chunks: int) -> None:
        """The weights travel in `sync_chunks` parts."""
        self._chunk = size.chunk
        self._begin = jax.jit(partial(transformer.begin, model, longest=size.longest))
        self._extend = jax.jit(
            partial(transformer.extend, model, count=size.chunk), donate_argnums=1
        )
        shapes = jax.tree.leaves(model.weight_shapes())
        by_size = sorted(range(len(shapes)), key=lambda i: -shapes[i].size)
        self._parts = [by_size[i::sync_chunks] for i in range(min(sync_chunks, len(shapes)))]
        self._stagers = [make_stager(model, trainer, part) for part in self._parts]
        self._shardings = [shape.sharding for shape in shapes]
        self._weights: Weights | None = None
        self._version: int | None = None

    def sync(self, weights: Weights, version: int) -> None:
        """Each part crosses DCN while the trainer narrows the next. Nothing is waited for."""
        if version == self._version:
            return
        self._version = version
        self._weights = None  # frees the old ones first
        leaves, tree = jax.tree.flatten(weights)
        for part, stage in zip(self._parts, self._stagers, strict=True):
            shardings = [self._shardings[i] for i in part]
            sent = jax.device_put(stage([leaves[i] for i in part]), shardings)
            for i, leaf in zip(part, sent, strict=True):
                leaves[i] = leaf
        self._weights = jax.tree.unflatten(tree, leaves)

    def sample(
        self, seed: tuple[int, int], prompts: np.ndarray, length: int
    ) -> tuple[Array, Array]:
        """Draws `length` tokens or more. Returns the sequences, and the draws' log-likelihoods."""
        draft = self._begin(self._weights, np.array(seed, np.uint32), prompts)
        for _ in range(math.ceil(length / self._chunk)):
            draft = self._extend(self._weights, draft)
        return draft.tokens, draft.likelihoods


def make_stager(sampler: Model, trainer: Model, part: list[int]) -> Any:
    """A program on the trainer's devices that gives some weights the sampler's type and sharding.

    JAX moves an array between slices directly only if it is cut alike on both.
    """
    layout = np.reshape(trainer.mesh.devices, sampler.mesh.axis_sizes)
    staged = replace(sampler, mesh=Mesh(layout, sampler.mesh.axis_names))
    shapes = jax.tree.leaves(staged.weight_shapes())

    def stage_weights(leaves: list[Array]) -> list[Array]:
        return [leaf.astype(shapes[0].dtype) for leaf in leaves]

    def on_staged_mesh(sharding: NamedSharding) -> NamedSharding:
        """The trainer's mesh has one axis, which is all of this one's."""
        return staged.sharding(
            *(staged.mesh.axis_names if axes else None for axes in sharding.spec)
        )

    trained = jax.tree.leaves(trainer.weight_shardings())
    return jax.jit(
        stage_weights,
        in_shardings=([on_staged_mesh(trained[i]) for i in part],),
        out_shardings=[shapes[i].sharding for i in part],
    )


@dataclass(frozen=True)
class Rollout:
    """A batch of completions, which its sampler may still be drawing."""

    version: int  # how many updates the sampler's weights had had
    sampler: Sampler
    lengths: np.ndarray
    arrays: tuple[Array, Array]  # the tokens, and the draws' log-likelihoods


def problems(size: Size, seed: int, batch: int) -> tuple[np.ndarray, np.ndarray]:
    """Prompts, and how long an answer each asks for. Some batches are much longer than others."""
    random = np.random.default_rng([seed, batch])
    longest = min(size.longest, 0.75 * size.longest * random.lognormal(sigma=0.5))
    lengths = np.ceil(longest * random.uniform(0.6, 1, PROMPTS)).astype(np.int32)
    prompts = random.integers(DIGITS, size=(PROMPTS, size.prompt), dtype=np.int32)
    return prompts.repeat(GROUP, axis=0), lengths.repeat(GROUP)


def advantages(rewards: Array) -> Array:
    """Compares each completion with the others for the same prompt, which lie next to it."""
    groups = rewards.reshape(-1, GROUP)
    centred = groups - groups.mean(axis=1, keepdims=True)
    return (centred / (groups.std(axis=1, keepdims=True) + 1e-4)).reshape(-1)


def grpo_loss(
    model: Model, weights: Weights, tokens: Array, sampled_log_likelihoods: Array, advantage: Array
) -> Array:
    """Group relative policy optimization (arXiv 2402.03300), with no reference model.

    `tokens` are prompts and completions. The other two have an entry for each completed token.
    The ratio to the sampler's likelihoods corrects for a sampler whose weights lag behind.
    """
    current = transformer.log_likelihoods(model, weights, tokens, jnp.roll(tokens, -1, axis=1))
    ratio = jnp.exp(current[:, -advantage.shape[1] - 1 : -1] - sampled_log_likelihoods)
    clipped = jnp.clip(ratio, 1 - CLIP, 1 + CLIP)
    return -jnp.minimum(ratio * advantage, clipped * advantage).mean()


def score(size: Size, tokens: Array, lengths: Array) -> tuple[Array, Array]:
    """Each token's weight in the loss, and the mean reward."""
    answers = (jnp.tile(tokens[:, : size.prompt], size.longest // size.prompt) + 1) % DIGITS
    asked = jnp.arange(size.longest) < lengths[:, None]
    rewards = ((tokens[:, size.prompt :] == answers) & asked).sum(axis=1) / lengths
    return advantages(rewards)[:, None] * asked / asked.mean(), rewards.mean()


def roles(options: argparse.Namespace, size: Size) -> tuple[list[Sampler], Model, Model]:
    """The last two slices score and train, and the others sample."""
    arch = PRESETS[options.model]
    count = 1 + jax.devices()[-1].slice_index
    slices = list(np.reshape(jax.devices(), (count, -1)))
    if not options.colocated and count < 3:
        raise SystemExit("separate roles need three slices; pass --slices 3, or -- --colocated")
    *sampling, judging, learning = [slices[0]] * 3 if options.colocated else slices
    trainer = Model(arch, size.recipe, Mesh(learning, ("dp" if size is SMALL else "fsdp",)))
    tp = 1 if size is SMALL else math.gcd(len(learning), arch.kv_heads)
    recipe = replace(size.recipe, weight_dtype="f32" if size is SMALL else "bf16")
    models = [Model(arch, recipe, Mesh(own.reshape(-1, tp), ("dp", "tp"))) for own in sampling]
    samplers = [Sampler(m, trainer, size, options.sync_chunks) for m in models]
    return samplers, replace(trainer, mesh=Mesh(judging, ("dp",))), trainer


def next_rollout(ahead: list[Rollout], step: int, lag: int) -> Rollout:
    """The first to finish, among those that can go first without another getting too stale."""
    due = (i + 1 for i, rollout in enumerate(ahead) if rollout.version + lag <= step + i)
    allowed = ahead[: next(due, len(ahead))]
    return ahead.pop(byways.wait_any([r.arrays for r in allowed]) if len(allowed) > 1 else 0)


def learn(options: argparse.Namespace, seed: int) -> Any:
    size = SMALL if options.model == "tiny" else LARGE
    lag = options.off_policy_steps
    samplers, judge, trainer = roles(options, size)
    rate = jax.jit(score, static_argnums=0)
    train = transformer.make_step(trainer, OPTIMIZER, grpo_loss)
    state = transformer.make_init(trainer, OPTIMIZER)(np.array([1, seed], np.uint32))
    # One sampler uses the lag as a buffer. Several keep some of it, so as to overtake each other.
    depth = 1 + (lag if len(samplers) == 1 else min(lag, len(samplers)))
    ahead: list[Rollout] = []
    start = time.perf_counter()
    for step in range(options.steps):
        with byways.span("step", step=step):
            for batch in range(step + len(ahead), min(step + depth, options.steps)):
                sampler = min(samplers, key=lambda s: [r.sampler for r in ahead].count(s))
                sampler.sync(state[0], version=step)
                prompts, lengths = problems(size, seed, batch)
                arrays = sampler.sample((seed, batch), prompts, int(lengths.max()))
                ahead.append(Rollout(version=step, sampler=sampler, lengths=lengths, arrays=arrays))
            rollout = next_rollout(ahead, step, lag)
            tokens = jax.device_put(rollout.arrays[0], judge.sharding())
            weights, reward = rate(size, tokens, rollout.lengths)
            state, _ = train(state, *jax.device_put((*rollout.arrays, weights), trainer.sharding()))
            byways.record("reward", reward)
            byways.record("staleness", step - rollout.version)
            if step == options.steps - 1:
                jax.block_until_ready(state)
        if step % 10 == 0 or step == options.steps - 1:
            seconds = time.perf_counter() - start
            print(f"step {step:3}  reward {reward:.2f}  at {seconds:.3f} s", flush=True)
    return state[0]


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PRESETS, default="tiny")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--off-policy-steps", type=int, default=0, help="the most staleness")
    parser.add_argument("--colocated", action="store_true", help="all roles share the first slice")
    parser.add_argument("--sync-chunks", type=int, default=1, help="parts that weights travel in")
    options = parser.parse_args(arguments)
    if options.off_policy_steps < 0 or options.sync_chunks < 1:
        parser.error("valid are --off-policy-steps 0 or more, and --sync-chunks 1 or more")
    return options


if __name__ == "__main__":
    learn(parse(), int(os.environ.get("BYWAYS_SEED", 0)))
