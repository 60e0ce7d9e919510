"""Loses a slice during the second of two saves, and prints what is then restored."""

import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
import pathwaysutils

import byways

pathwaysutils.initialize()
sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "d"), jax.P("d"))
registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
for arguments in (ocp.args.PyTreeSave, ocp.args.PyTreeRestore):
    registry.add(None, arguments, ocp.PyTreeCheckpointHandler(use_ocdbt=False))


def manager():
    return ocp.CheckpointManager(sys.argv[1], handler_registry=registry)


def save(step):
    state = {name: jax.device_put(np.full(2**20, step, np.float32), sharding) for name in "ab"}
    with manager() as saver:
        start = byways.now()
        saver.save(step, args=ocp.args.PyTreeSave(jax.block_until_ready(state)))
    return byways.now() - start


print(f"saved in {save(1):.1f} s")
byways.inject("slice-down slice=1 during=checkpoint for=5s")
try:
    save(2)
except jax.errors.JaxRuntimeError as error:
    print(str(error).partition(":")[0])
byways.sleep(10)
like = {name: jax.ShapeDtypeStruct((2**20,), np.float32, sharding=sharding) for name in "ab"}
with manager() as loader:
    arguments = ocp.args.PyTreeRestore(like, ocp.checkpoint_utils.construct_restore_args(like))
    restored = loader.restore(loader.latest_step(), args=arguments)
    print(loader.all_steps(), np.unique(jax.tree.leaves(restored)))
