"""Reinforcement learning on three slices: a sampler, a reward and a trainer.

A small transformer learns to add one to each digit of a string (3907 becomes 4018). It never sees
an answer, only the share of digits that it got right.

    byways demo rl -- --steps 100
"""

import argparse
import os
import time

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

import byways
from byways.programs.models import decoding, grpo, training
from byways.programs.models.architecture import PRESETS, Recipe
from byways.programs.models.model import BATCH, Model, Weights

DIGITS, LENGTH = 10, 4
PROMPTS, GROUP = 32, 8  # in each step; completions for each prompt


def model_on(slice_index: int) -> Model:
    devices = [device for device in jax.devices() if device.slice_index == slice_index]
    if not devices:
        raise SystemExit("this example needs three slices; run it with --slices 3")
    recipe = Recipe(attention="dense", remat="none", precision="f32")
    return Model(PRESETS["tiny"], recipe, Mesh(np.array(devices), ("dp",)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120)
    steps, seed = parser.parse_args().steps, int(os.environ.get("BYWAYS_SEED", 0))
    sampler, judge, trainer = map(model_on, range(3))

    @jax.jit
    def sample(weights: Weights, step: int) -> tuple[Array, Array, Array]:
        prompt_key, key = jax.random.split(jax.random.fold_in(jax.random.key(seed), step))
        prompts = jax.random.randint(prompt_key, (PROMPTS, LENGTH), 0, DIGITS).repeat(GROUP, axis=0)
        prompts = sampler.place(prompts, BATCH)
        return prompts, *decoding.sample(sampler, weights, key, prompts, LENGTH)

    @jax.jit
    def score(prompts: Array, completions: Array) -> tuple[Array, Array]:
        rewards = (completions == (prompts + 1) % DIGITS).mean(axis=1)
        return judge.place(grpo.advantages(rewards, GROUP), BATCH), rewards.mean()

    optimizer = training.adamw(learning_rate=2e-3)
    train = training.make_step(trainer, optimizer, grpo.loss)
    state = training.make_init(trainer, optimizer)(np.array([1, seed], np.uint32))

    start = time.perf_counter()
    for step in range(steps):
        with byways.span("step", step=step):
            weights = jax.device_put(state[0], sampler.weight_shardings())  # over DCN
            rollout = sample(weights, step)
            advantages, reward = score(*jax.device_put(rollout[:2], judge.sharding(BATCH)))
            state, _ = train(
                state, *jax.device_put((*rollout, advantages), trainer.sharding(BATCH))
            )
            byways.record("reward", reward)
        if step % 10 == 0 or step == steps - 1:
            elapsed_ms = 1e3 * (time.perf_counter() - start)
            print(f"step {step:3}  reward {reward:.2f}  at {elapsed_ms:6.1f} ms", flush=True)


if __name__ == "__main__":
    main()
