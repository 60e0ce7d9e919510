"""For the multi-controller baseline. With `torn`, it takes a half-written checkpoint for whole."""

import os
import sys
from pathlib import Path

import jax
import numpy as np

import byways

folder = Path(os.environ["BYWAYS_SCRATCH"])
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "d"), jax.P("d"))
step = jax.jit(lambda x, y: (x + y, y * 1.5))

pattern = "*" if sys.argv[1] == "torn" else "*/done"
first = max((int(path.relative_to(folder).parts[0]) for path in folder.glob(pattern)), default=0)
state = [np.load(folder / f"{first}/{name}.npy") if first else np.ones(4096, "f4") for name in "xy"]
state = jax.device_put(state, rows)
for number in range(first, 6):
    with byways.span("step", step=number):
        state = jax.block_until_ready(step(*state))
    if number % 2:
        with byways.span("checkpoint"):
            (saved := folder / str(number + 1)).mkdir(exist_ok=True)
            for name, array in zip("xy", state, strict=True):
                np.save(saved / f"{name}.npy", np.asarray(array))
            (saved / "done").touch()
byways.record("x", np.asarray(state[0])[0])
