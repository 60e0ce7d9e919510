"""Serving across the hosts of a slice: latency, throughput and cost, in bf16 and in int8.

byways demo inference
byways demo inference --shapes-only -- --model llama3.1-70b --prompt 1024 --batches 8 32 64
"""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

import byways
from byways.cluster.chips import CHIPS
from byways.programs.models import decoding, transformer
from byways.programs.models.architecture import PRESETS, Recipe
from byways.programs.models.model import Model, Weights

KEY = np.zeros(2, np.uint32)


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(function(*arguments)), time.perf_counter() - start


def serve(model: Model, weights: Weights, prompts: np.ndarray, tokens: int) -> tuple[float, float]:
    """The seconds until the first token can be drawn, and those for each token."""
    prefill = jax.jit(partial(decoding.begin, model, longest=tokens))
    decode = jax.jit(partial(decoding.extend, model, count=tokens), donate_argnums=1)
    draft, prefill_seconds = timed(prefill, weights, KEY, prompts)
    return prefill_seconds, timed(decode, weights, draft)[1] / tokens


def layer_errors(models: list[Model], weights: list[Weights], prompts: Array) -> Array:
    """How far each layer's output in int8 is from that in bf16, relative to its size."""
    outputs = []
    for model, own in zip(models, weights, strict=True):
        y, inputs = transformer.layer_states(
            model, transformer.embed(model, own, prompts), own["layers"]
        )
        outputs.append(jnp.concatenate([inputs[1:], y[None]]).astype(jnp.float32))
    wide, narrow = outputs
    return jnp.sqrt(((narrow - wide) ** 2).sum((1, 2, 3)) / (wide**2).sum((1, 2, 3)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PRESETS, default="tiny")
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--prompt", type=int, default=16, help="tokens")
    parser.add_argument("--tokens", type=int, default=16, help="to generate")
    options = parser.parse_args()
    arch, devices = PRESETS[options.model], [d for d in jax.devices() if d.slice_index == 0]
    mesh = Mesh(np.reshape(devices, (-1, math.gcd(len(devices), arch.heads))), ("dp", "tp"))
    if any(batch < 1 or batch % mesh.shape["dp"] for batch in options.batches):
        parser.error(f"valid --batches are multiples of {mesh.shape['dp']}, the number of replicas")
    chip = next(chip for chip in CHIPS.values() if chip.device_kind == devices[0].device_kind)
    usd_per_second = len(devices) / chip.devices * chip.usd_per_hour / 3600
    random = np.random.default_rng(0)
    prompts = [
        random.integers(arch.vocab, size=(n, options.prompt), dtype=np.int32)
        for n in options.batches
    ]

    models = [Model(arch, Recipe(weight_dtype=dtype), mesh) for dtype in ("bf16", "int8")]
    weights = [jax.jit(models[0].init, out_shardings=models[0].weight_shardings())(KEY)]
    print("weights  batch  prefill ms  ms a token  tokens/s  $ a million  decode speed-up")
    wide_seconds: dict[int, float] = {}
    for model in models:
        if model is models[1]:  # each output channel gets its own scale
            narrow = jax.jit(model.quantized, out_shardings=model.weight_shardings())(weights[0])
            errors = np.asarray(
                jax.jit(partial(layer_errors, models))(
                    [weights.pop(), narrow], prompts[0][: mesh.shape["dp"]]
                )
            )
            weights = [narrow]
        for batch in prompts:
            try:
                first_seconds, each_seconds = serve(
                    model, jax.block_until_ready(weights[0]), batch, options.tokens
                )
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                print(f"{model.recipe.weight_dtype:7} {len(batch):6}  does not fit in HBM")
                continue
            rate = len(batch) * options.tokens / (first_seconds + options.tokens * each_seconds)
            byways.record(f"{model.recipe.weight_dtype} tokens a second", rate)
            if model is models[0]:
                wide_seconds[len(batch)] = each_seconds
            print(
                f"{model.recipe.weight_dtype:7} {len(batch):6} {1e3 * first_seconds:11.2f} "
                f"{1e3 * each_seconds:11.3f} "
                f"{rate:9,.0f} {1e6 * usd_per_second / rate:12.3f} "
                f"{wide_seconds.get(len(batch), math.nan) / each_seconds:16.2f}",
                flush=True,
            )
    by_layer = " ".join(f"{error:.2%}" for error in errors) if errors.any() else "not computed"
    print(f"int8's relative error after each layer: {by_layer}")


if __name__ == "__main__":
    main()
