"""Pipeline training, with a stage on each slice or subslice.

    byways demo pipeline -- --schedule gpipe
    byways demo pipeline --tpu v5e-16 --shapes-only -- --model pathways-3b --subslices 4 \\
        --microbatches 64 --batch 2048 --seq-len 1024 --steps 1
"""

import argparse
import time
from dataclasses import replace

import jax
import numpy as np
import optax

import byways
from byways.programs.models import pipeline, schedules
from byways.programs.models.architecture import PRESETS, Recipe


def train(options: argparse.Namespace) -> None:
    meshes = pipeline.stage_meshes(jax.devices(), options.stages, options.subslices)
    stages, microbatches = len(meshes), options.microbatches
    schedule = schedules.SCHEDULES[options.schedule](stages, microbatches)
    count, arch = schedules.chunk_count(schedule), PRESETS[options.model]
    arch = replace(arch, layers=options.layers or max(arch.layers, count))
    large = Recipe(vocab_tiling=4 if arch.vocab > 2**16 else 1)
    recipe = Recipe("dense", precision="f32") if options.model == "tiny" else large
    chunks = pipeline.make_chunks(arch, recipe, meshes, count, optax.adamw(3e-3))
    unit = microbatches * meshes[0].size
    if (batch := options.batch or unit) % unit:
        raise SystemExit(
            f"--batch {batch} is not a multiple of {unit}; valid is {-(-batch // unit) * unit}"
        )

    states = [chunk.init(np.array([0, i], np.uint32)) for i, chunk in enumerate(chunks)]
    jax.block_until_ready(states)
    bubble = (stages - 1) / (microbatches * count / stages + stages - 1)
    print(f"{stages} stages, {microbatches} microbatches: an ideal bubble of {bubble:.1%}")
    for step in range(options.steps):
        starts = np.random.default_rng(step).integers(
            arch.vocab, size=(microbatches, batch // microbatches, 1)
        )
        tokens = ((starts + np.arange(options.seq_len + 1)) % arch.vocab).astype(np.int32)
        start = time.perf_counter()
        with byways.span("step", step=step):
            states = pipeline.accumulate(chunks, states, schedule, tokens)
            updated = [
                chunk.update(s, microbatches) for chunk, s in zip(chunks, states, strict=True)
            ]
            states, loss = [state for state, _ in updated], updated[-1][1]
            jax.block_until_ready(states)
        byways.record("loss", loss)
        print(f"step {step:3}  loss {loss:.3f}  {time.perf_counter() - start:.4f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PRESETS, default="tiny")
    parser.add_argument("--layers", type=int, help="default: the model's, and one for each chunk")
    parser.add_argument("--schedule", choices=schedules.SCHEDULES, default="1f1b")
    parser.add_argument("--stages", type=int, help="default: one for each subslice")
    parser.add_argument("--subslices", type=int, default=1, help="to cut each slice into")
    parser.add_argument("--microbatches", type=int, default=8)
    parser.add_argument("--batch", type=int, help="sequences in a step; default: the fewest")
    parser.add_argument("--seq-len", type=int, default=16)
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    if options.microbatches < 1:
        parser.error("valid is --microbatches 1 or more")
    try:
        train(options)
    except byways.BywaysError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
