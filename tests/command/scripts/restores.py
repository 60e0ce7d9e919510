"""Restores many arrays of different sizes, which Orbax reads at once."""

from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "d"), jax.P("d"))
tree = jax.device_put([np.ones(4 * 8 ** (index % 6), np.float32) for index in range(24)], rows)
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(Path("saved").absolute(), tree)
    checkpointer.wait_until_finished()
    jax.block_until_ready(checkpointer.restore(Path("saved").absolute(), tree))
