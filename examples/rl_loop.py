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
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

import byways
from byways.programs.models import grpo, training
from byways.programs.models.architecture import PRESETS, Recipe
from byways.programs.models.model import Model
from byways.programs.models.sampler import Sampler

DIGITS = 10
PROMPTS, GROUP = 32, 8  # in each step; completions for each prompt
OPTIMIZER = training.adamw(learning_rate=2e-3)


@dataclass(frozen=True)
class Size:
    recipe: Recipe
    prompt: int
    longest: int  # of a completion
    chunk: int  # tokens that one program draws


SMALL = Size(Recipe("dense", remat="none", precision="f32"), 4, 4, 2)
LARGE = Size(Recipe(vocab_tiling=8), 512, 1024, 128)


@dataclass(frozen=True)
class Rollout:
    version: int  # how many updates the sampler's weights had had
    sampler: Sampler
    lengths: np.ndarray
    arrays: tuple[Array, Array]


def problems(size: Size, seed: int, batch: int) -> tuple[np.ndarray, np.ndarray]:
    """Prompts, and how long an answer each asks for. Some batches are much longer than others."""
    random = np.random.default_rng([seed, batch])
    longest = min(size.longest, 0.75 * size.longest * random.lognormal(sigma=0.5))
    lengths = np.ceil(longest * random.uniform(0.6, 1, PROMPTS)).astype(np.int32)
    prompts = random.integers(DIGITS, size=(PROMPTS, size.prompt), dtype=np.int32)
    return prompts.repeat(GROUP, axis=0), lengths.repeat(GROUP)


def score(size: Size, tokens: Array, lengths: Array) -> tuple[Array, Array]:
    """Each token's weight in the loss, and the mean reward."""
    answers = (jnp.tile(tokens[:, : size.prompt], size.longest // size.prompt) + 1) % DIGITS
    asked = jnp.arange(size.longest) < lengths[:, None]
    rewards = ((tokens[:, size.prompt :] == answers) & asked).sum(axis=1) / lengths
    return grpo.advantages(rewards, GROUP)[:, None] * asked / asked.mean(), rewards.mean()


def roles(options: argparse.Namespace, size: Size) -> tuple[list[Sampler], Model, Model]:
    """The last two slices score and train, and the others sample."""
    arch, count = PRESETS[options.model], 1 + jax.devices()[-1].slice_index
    slices = list(np.reshape(jax.devices(), (count, -1)))
    if not options.colocated and count < 3:
        raise SystemExit("separate roles need three slices; pass --slices 3, or -- --colocated")
    *sampling, judging, learning = [slices[0]] * 3 if options.colocated else slices
    trainer = Model(arch, size.recipe, Mesh(learning, ("dp" if size is SMALL else "fsdp",)))
    tp = 1 if size is SMALL else math.gcd(len(learning), arch.kv_heads)
    recipe = replace(size.recipe, weight_dtype="f32" if size is SMALL else "bf16")
    models = [Model(arch, recipe, Mesh(own.reshape(-1, tp), ("dp", "tp"))) for own in sampling]
    samplers = [Sampler(m, trainer, size.longest, size.chunk, options.sync_chunks) for m in models]
    return samplers, replace(trainer, mesh=Mesh(judging, ("dp",))), trainer


def next_rollout(ahead: list[Rollout], step: int, lag: int) -> Rollout:
    """The first to finish, among those that can go first without another getting too stale."""
    due = (i + 1 for i, rollout in enumerate(ahead) if rollout.version + lag <= step + i)
    allowed = ahead[: next(due, len(ahead))]
    return ahead.pop(byways.wait_any([r.arrays for r in allowed]) if len(allowed) > 1 else 0)


def learn(options: argparse.Namespace, seed: int) -> Any:
    size, lag = SMALL if options.model == "tiny" else LARGE, options.off_policy_steps
    samplers, judge, trainer = roles(options, size)
    rate, train = (
        jax.jit(score, static_argnums=0),
        training.make_step(trainer, OPTIMIZER, grpo.loss),
    )
    state = training.make_init(trainer, OPTIMIZER)(np.array([1, seed], np.uint32))
    # One sampler uses the lag as a buffer. Several keep some of it, so as to overtake each other.
    depth = 1 + (lag if len(samplers) == 1 else min(lag, len(samplers)))
    ahead: list[Rollout] = []
    start = time.perf_counter()
    for step in range(options.steps):
        with byways.span("step", step=step):
            for batch in range(step + len(ahead), min(step + depth, options.steps)):
                sampler = min(samplers, key=lambda s: sum(r.sampler is s for r in ahead))
                sampler.sync(state[0], version=step)
                prompts, lengths = problems(size, seed, batch)
                arrays = sampler.sample((seed, batch), prompts, int(lengths.max()))
                ahead.append(Rollout(step, sampler, lengths, arrays))
            rollout = next_rollout(ahead, step, lag)
            tokens = jax.device_put(rollout.arrays[0], judge.sharding())
            weights, reward = rate(size, tokens, rollout.lengths)
            state, _ = train(state, *jax.device_put((*rollout.arrays, weights), trainer.sharding()))
            byways.record("reward", reward)
            byways.record("staleness", step - rollout.version)
            if step == options.steps - 1:
                jax.block_until_ready(state)
        if step % 10 == 0 or step == options.steps - 1:
            print(
                f"step {step:3}  reward {reward:.2f}  at {time.perf_counter() - start:.3f} s",
                flush=True,
            )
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
