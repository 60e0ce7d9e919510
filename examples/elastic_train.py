"""Training that survives losing slices, with stock pathwaysutils and Orbax.

Every slice keeps a snapshot of the whole state in its hosts' memory. After a loss, training goes on
from a survivor's snapshot on the slices that remain, and grows again when one returns. If no
snapshot is left, it falls back on the last checkpoint. The global batch never changes.

    byways demo elastic --fault 'slice-down slice=1 step=8 for=90s'
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import pathwaysutils
from jax.sharding import Mesh
from pathwaysutils.elastic.manager import Manager, ScaleUpSignalError
from pathwaysutils.experimental.split_by_mesh_axis import split_by_mesh_axis
from pathwaysutils.reshard import reshard

import byways
from byways import transformer
from byways.transformer import PRESETS, Model, Recipe

OPTIMIZER = transformer.adamw(3e-3)
SEED = int(os.environ.get("BYWAYS_SEED", 0))


@cache
def programs(name: str, slices: tuple[int, ...]) -> tuple[Model, Any, Any]:
    """The model on those slices, a function that makes its first state, and its step."""
    devices = [[d for d in jax.devices() if d.slice_index == index] for index in slices]
    recipe = (
        Recipe(attention="dense", precision="f32") if name == "tiny" else Recipe(vocab_tiling=4)
    )
    model = Model(PRESETS[name], recipe, Mesh(np.array(devices), ("dp", "fsdp")))
    return model, transformer.make_init(model, OPTIMIZER), transformer.make_step(model, OPTIMIZER)


def in_memory(state: Any, kind: str) -> Any:
    return jax.device_put(state, jax.tree.map(lambda x: x.sharding.with_memory_kind(kind), state))


class Clock:
    """Simulated time under `byways run` or `byways.start`, and wall time under plain Python."""

    def __init__(self) -> None:
        try:
            byways.now()
        except byways.BywaysError:
            self._origin_seconds = time.perf_counter()
            self.sleep: Callable[[float], None] = time.sleep
        else:
            self._origin_seconds = 0  # the run's start, even if this script has been restarted
            self.sleep = byways.sleep

    def seconds(self) -> float:
        return time.perf_counter() - self._origin_seconds


class Trainer:
    """Trains on whichever slices are up, and keeps what it needs to go on after losing some."""

    def __init__(self, options: argparse.Namespace) -> None:
        # A slice fails as a whole, so checking one device of each is enough, and far quicker.
        probes = {device.slice_index: device for device in jax.devices()}
        self.options = options
        self.clock = Clock()
        self.manager = Manager(list(probes.values()))
        self.snapshot: tuple[int, Any] | None = None  # the next step, and the state before it
        self.checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False))
        self.folder = Path(options.checkpoints).absolute()

    def run(self) -> Any:
        """Returns the final weights. `elastic_retry` calls `attempt` again after each event."""
        fewest = self.options.min_slices or None
        retry = self.manager.elastic_retry(
            minimum_slice_count=fewest, poll_interval=self.options.poll
        )
        return retry(self.attempt)()

    def attempt(self) -> Any:
        """Trains on the slices that are up now, until the end or until they change."""
        options = self.options
        active = tuple(sorted(self.manager.active_slice_indices))
        model, init, train = programs(options.model, active)
        with byways.span("reinitialize"):
            first, state = self.recover(model) or (0, init(np.zeros(2, np.uint32)))
        print(f"{self.clock.seconds():9.1f} s: from step {first} on slices {active}", flush=True)
        batches = transformer.counting_batches(
            model, options.batch, options.seq_len, first=first, seed=SEED
        )
        for step in range(first, options.steps):
            with byways.span("step", step=step):
                state, loss = train(state, *next(batches))
                byways.record("loss", loss)
                self.clock.sleep(options.pause)
            grow = bool(self.manager.available_inactive_slices)
            if options.snapshot_every and (grow or (step + 1) % options.snapshot_every == 0):
                with byways.span("scale_up" if grow else "snapshot"):  # the old one stays till then
                    self.snapshot = step + 1, jax.block_until_ready(in_memory(state, "pinned_host"))
            if (step + 1) % options.checkpoint_every == 0:  # Orbax renames it once it is whole
                one_copy = jax.tree.leaves(split_by_mesh_axis(state, "dp")[0])
                self.checkpointer.save(self.folder / str(step + 1), one_copy, force=True)
            if self.clock.seconds() > 3600 * options.hours:
                break
            if grow:
                raise ScaleUpSignalError
        return jax.device_get(state[0]) if options.model == "tiny" else None

    def recover(self, model: Model) -> tuple[int, Any] | None:
        """The next step and the state before it, on `model`'s slices. None if nothing was saved."""
        shapes = transformer.state_shapes(model, OPTIMIZER)
        return self.from_snapshot(shapes) or self.from_checkpoint(shapes)

    def from_snapshot(self, shapes: Any) -> tuple[int, Any] | None:
        if self.snapshot is None:
            return None
        step, snapshot = self.snapshot
        for copy in split_by_mesh_axis(snapshot, "dp"):
            try:
                survivor = jax.block_until_ready(in_memory(copy, "device"))
            except jax.errors.JaxRuntimeError:  # this copy's slice was lost
                continue
            shardings = jax.tree.map(lambda x: x.sharding, shapes)
            return step, jax.block_until_ready(reshard(survivor, shardings, donate=True))
        return None

    def from_checkpoint(self, shapes: Any) -> tuple[int, Any] | None:
        step = max((int(p.name) for p in self.folder.glob("*") if p.name.isdigit()), default=0)
        if not step:
            return None
        leaves, tree = jax.tree.flatten(shapes)
        arguments = ocp.checkpoint_utils.construct_restore_args(leaves)
        restored = self.checkpointer.restore(
            self.folder / str(step), leaves, restore_args=arguments
        )
        return step, jax.block_until_ready(jax.tree.unflatten(tree, restored))


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PRESETS, default="tiny")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--hours", type=float, default=float("inf"), help="stop by then")
    parser.add_argument("--batch", type=int, default=6 * len(jax.devices()) // 3)
    parser.add_argument("--seq-len", type=int, default=16)
    parser.add_argument("--pause", type=float, default=10, help="seconds that each step adds")
    parser.add_argument("--snapshot-every", type=int, default=2, help="0: keep none")
    parser.add_argument("--checkpoint-every", type=int, default=10)
    parser.add_argument("--min-slices", type=int, default=1, help="0: wait for all of them")
    parser.add_argument("--poll", type=float, default=10, help="seconds between health checks")
    parser.add_argument("--checkpoints", help="a folder; default: one for this run alone")
    return parser.parse_args(arguments)


def main() -> None:
    pathwaysutils.initialize()
    options = parse()
    with tempfile.TemporaryDirectory() as temporary:
        # `byways run` names a folder that lasts even if it restarts this script.
        scratch = os.environ.get("BYWAYS_SCRATCH", temporary)
        options.checkpoints = options.checkpoints or Path(scratch, "checkpoints")
        weights = Trainer(options).run()
    if weights is not None:
        flat = np.concatenate([np.ravel(x) for x in jax.tree.leaves(weights)])
        byways.record("weights", flat @ np.cos(np.arange(flat.size)))  # for `byways hunt --same`
        print(f"final weights: norm {np.linalg.norm(flat):.5f}, mean {flat.mean():.7f}")


if __name__ == "__main__":
    main()
