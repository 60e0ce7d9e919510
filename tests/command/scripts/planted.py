"""Trains on two slices and recovers from its own checkpoints, with the bug that its argument names.

It marks no steps or saves, and writes to the working folder.
"""

import sys
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import byways

BUG = sys.argv[1]
STEPS = 8
SAVE_EVERY = 3
FOLDER = Path("checkpoints")

mesh = jax.sharding.Mesh(np.array(jax.devices()), "d")
rows = jax.NamedSharding(mesh, jax.P("d"))
first_weights = np.zeros(8, np.float32)


@jax.jit
def update(weights, momentum, batch):
    momentum = 0.9 * momentum + weights - batch
    return weights - 0.1 * momentum, momentum, jnp.sum((weights - batch) ** 2)


def batches(position):
    while True:
        yield np.random.default_rng(position).normal(size=8).astype(np.float32)
        position += 1


def save(step, weights, momentum):
    FOLDER.mkdir(exist_ok=True)
    if BUG == "uncommitted":  # it overwrites the only checkpoint, file by file
        np.save(FOLDER / "weights.npy", np.asarray(weights))
        np.save(FOLDER / "momentum.npy", np.asarray(momentum))
        (FOLDER / "step").write_text(str(step))
        return
    weights, momentum = np.asarray(weights), np.asarray(momentum)
    np.save(FOLDER / "weights.npy", weights)
    np.save(FOLDER / "momentum.npy", momentum)
    (FOLDER / "step").write_text(str(step))


def restore():
    step, weights, momentum = 0, first_weights, first_weights
    if (FOLDER / "step").exists():
        step = int((FOLDER / "step").read_text())
        weights = np.load(FOLDER / "weights.npy")
        if BUG != "momentum":
            momentum = np.load(FOLDER / "momentum.npy")
    return step, *jax.block_until_ready(jax.device_put((weights, momentum), rows))


def wait_for_slices():
    while True:
        try:
            return jax.device_put(first_weights, rows).block_until_ready()
        except jax.errors.JaxRuntimeError:
            time.sleep(10)


def recover():
    while True:
        wait_for_slices()
        try:
            return restore()
        except jax.errors.JaxRuntimeError:
            if BUG == "second-fault":
                raise


def new_counter(value):
    return jax.device_put(np.int32(value), jax.devices()[0])


step, weights, momentum = restore()
data = batches(0)
counter = new_counter(0)
lock = threading.Lock()
while True:
    try:
        while step < STEPS:
            weights, momentum, loss = update(weights, momentum, next(data))
            counter += 1
            byways.record("loss", loss)
            step += 1
            if step % SAVE_EVERY == 0:
                lock.acquire()
                save(step, weights, momentum)
                lock.release()
        byways.record("count", counter)
        break
    except jax.errors.JaxRuntimeError:
        if BUG != "held-lock":
            lock = threading.Lock()
        if BUG == "dead-arrays":
            time.sleep(60)
            continue
        step, weights, momentum = recover()
        if BUG != "data-position":
            data = batches(step)
        if BUG != "counter":
            counter = new_counter(step)
        else:  # it trusts the device's copy, unless that is lost
            try:
                counter = jnp.minimum(counter, step).block_until_ready()
            except jax.errors.JaxRuntimeError:
                counter = new_counter(0)
