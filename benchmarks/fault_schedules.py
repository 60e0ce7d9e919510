"""Trains the elastic example through seeded fault schedules, and checks its final weights.

    python benchmarks/fault_schedules.py [SCHEDULES]

It needs pathwaysutils. Set ENABLE_PATHWAYS_PERSISTENCE=1 for Orbax's other path.
"""

import contextlib
import faulthandler
import io
import logging
import random
import sys
import tempfile

import jax
import numpy as np
import pathwaysutils

import byways
from byways.examples import elastic_train

OPTIONS = "--steps 6 --pause 5 --checkpoint-every 3 --batch 6"
TRIGGERS = ["step={step}", "at={at}s", "during=checkpoint", "during=snapshot"]
TRIGGERS += ["during=restore", "during=reinitialize", "during=scale_up"]


def schedule(seed):
    """Up to four faults. A third of the schedules also lose every slice at once."""
    draw, faults = random.Random(seed), []
    for _ in range(draw.randint(1, 4)):
        kind = draw.choice(["slice-down", "slice-down", "host-down", "host-stall", "preempt"])
        trigger = draw.choice(TRIGGERS).format(step=draw.randrange(6), at=draw.randrange(40))
        faults.append(f"{kind} slice={draw.randrange(3)} {trigger} for={draw.choice([1, 12, 90])}s")
    at = draw.randrange(35)
    return faults + [f"slice-down slice={i} at={at}s for=20s" for i in range(3) if seed % 3 == 0]


def final_weights(faults):
    byways.sleep(1000)  # earlier outages end
    for fault in faults:
        byways.inject(fault)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as log:
        trainer = elastic_train.Trainer(
            elastic_train.parse([*OPTIONS.split(), "--checkpoints", folder])
        )
        weights = trainer.run()
    return np.concatenate([x.ravel() for x in jax.tree.leaves(weights)]), log.getvalue().count(
        "\n"
    ) - 1


def main(schedules):
    byways.start(tpu="v5e-1", slices=3, embedded=True)
    pathwaysutils.initialize()
    logging.disable(logging.ERROR)
    expected, errors, recoveries = final_weights([])[0], [], 0
    for seed in range(schedules):
        faulthandler.dump_traceback_later(120, exit=True)  # a hang
        weights, attempts = final_weights(schedule(seed))
        errors.append(np.linalg.norm(weights - expected) / np.linalg.norm(expected))
        recoveries += attempts
        assert errors[-1] < 1e-5, (seed, schedule(seed), errors[-1])
        if seed % 20 == 19:  # JAX keeps every health check's program, about 25 MB a schedule
            jax.clear_caches()
    faulthandler.cancel_dump_traceback_later()
    print(
        f"{schedules} schedules, {recoveries} recoveries; the largest relative error is "
        f"{max(errors):.1e}"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
