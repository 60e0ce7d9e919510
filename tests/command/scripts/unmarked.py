"""Training as it is usually written: no Byways calls, a long start, a loader and an evaluation."""

import argparse
import contextlib
import time

import jax
import jax.numpy as jnp

parser = argparse.ArgumentParser()
parser.add_argument("--hidden", type=int, default=8192)
parser.add_argument("--loader", type=float, default=0)
parser.add_argument("--microbatches", type=int, default=1)
parser.add_argument("--remat", action="store_true")
parser.add_argument("--annotate", action="store_true")
options = parser.parse_args()


def loss(weights, x):
    with jax.named_scope("mlp"):
        x = jnp.tanh(x @ weights["up"]) @ weights["down"]
    with jax.named_scope("head"):
        return jnp.square(x @ weights["head"]).mean()


@jax.jit
def accumulate(total, weights, x):
    function = jax.checkpoint(loss) if options.remat else loss
    value, gradients = jax.value_and_grad(function)(weights, x)
    return jax.tree.map(jnp.add, total, gradients), value


@jax.jit
def apply(weights, total):
    updated = jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, weights, total)
    return updated, jax.tree.map(jnp.zeros_like, total)


@jax.profiler.annotate_function
def load():
    time.sleep(options.loader)
    return batch


shapes = {"up": (4096, options.hidden), "down": (options.hidden, 4096), "head": (4096, 4096)}
weights = {name: jnp.ones(shape, jnp.bfloat16) for name, shape in shapes.items()}
total = jax.tree.map(jnp.zeros_like, weights)
batch = jnp.ones((16384, 4096), jnp.bfloat16)
score = jax.jit(loss)
time.sleep(60)
for step in range(20):
    annotation = jax.profiler.StepTraceAnnotation("train", step_num=step)
    with annotation if options.annotate else contextlib.nullcontext():
        x = load()
        for _ in range(options.microbatches):
            total, _ = accumulate(total, weights, x)
        weights, total = apply(weights, total)
    if step % 5 == 4:
        with jax.profiler.StepTraceAnnotation("eval", step_num=step):
            for _ in range(3):
                score(weights, batch)
