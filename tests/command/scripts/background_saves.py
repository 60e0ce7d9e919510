"""Trains through asynchronous saves of 16 MiB, by both of Orbax's APIs, and loses one."""

import os
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pathwaysutils
from orbax.checkpoint.experimental import v1

import byways

pathwaysutils.initialize()
sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "d"), jax.P("d"))
registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
registry.add(None, ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler(use_ocdbt=False))
options = ocp.CheckpointManagerOptions(max_to_keep=1)
manager = ocp.CheckpointManager(os.path.abspath("v0"), options=options, handler_registry=registry)


def state():
    return {"w": jax.device_put(np.ones(2**22, np.float32), sharding)}


def report(name, start, folder):
    print(name, round(time.perf_counter() - start), os.path.exists(folder))


start = time.perf_counter()
manager.save(1, args=ocp.args.PyTreeSave(state()))
report("returned", start, "v0/1")
time.sleep(20)
report("slept", start, "v0/1")
manager.save(2, args=ocp.args.PyTreeSave(state()))
manager.save(3, args=ocp.args.PyTreeSave(state()))
report("queued", start, "v0/3")
manager.wait_until_finished()
report("waited", start, "v0/3")
print(manager.all_steps())

start = time.perf_counter()
response = v1.save_async(os.path.abspath("v1"), state())
report("v1 returned", start, "v1")
response.result()
report("v1 waited", start, "v1")

start = time.perf_counter()
with v1.training.Checkpointer(os.path.abspath("loop")) as checkpointer:
    checkpointer.save_async(1, state()).result()
    report("loop waited", start, "loop/1")

byways.inject("slice-down slice=1 during=checkpoint-write at=5s for=1s")
manager.save(4, args=ocp.args.PyTreeSave(state()))
try:
    manager.wait_until_finished()
except jax.errors.JaxRuntimeError as error:
    print(str(error).partition(":")[0], end=" ")
print(os.path.exists("v0/4"))
