"""Serving across the hosts of a slice: latency, throughput and cost, in bf16 and in int8.

byways demo inference
byways demo inference --shapes-only -- --model llama3.1-70b --prompt 1024 --batches 8 32 64
"""

import argparse
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

import byways
from byways import transformer
from byways.transformer import PRESETS, Model, Recipe

Weights = dict[str, Any]

KEY = np.zeros(2, np.uint32)

# On demand, as in docs/hardware.md. A TPU7x chip is two devices.
USD_PER_DEVICE_HOUR = {
    "TPU v4": 3.22,
    "TPU v5 lite": 1.20,
    "TPU v5": 4.20,
    "TPU v6 lite": 2.70,
    "TPU7x": 6.00,
}


@dataclass(frozen=True)
class Timing:
    """How fast one batch was served."""

    prefill_seconds: float  # until the first token can be drawn
    token_seconds: float
    tokens_per_second: float  # over the whole batch, prefill included


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(function(*arguments)), time.perf_counter() - start


def serve(model: Model, weights: Weights, prompts: np.ndarray, tokens: int) -> Timing | None:
    """Generates `tokens` after each prompt. Returns None if the batch does not fit in HBM."""
    prefill = jax.jit(partial(transformer.begin, model, longest=tokens))
    decode = jax.jit(partial(transformer.extend, model, count=tokens), donate_argnums=1)
    try:
        draft, prefill_seconds = timed(prefill, jax.block_until_ready(weights), KEY, prompts)
        _, decode_seconds = timed(decode, weights, draft)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None
    return Timing(
        prefill_seconds=prefill_seconds,
        token_seconds=decode_seconds / tokens,
        tokens_per_second=len(prompts) * tokens / (prefill_seconds + decode_seconds),
    )


def layer_outputs(model: Model, weights: Weights, prompts: Array) -> Array:
    def step(x: Array, layer: Weights) -> tuple[Array, Array]:
        return transformer.apply_layer(model, x, layer), x

    last, inputs = lax.scan(step, transformer.embed(model, weights, prompts), weights["layers"])
    return jnp.concatenate([inputs[1:], last[None]]).astype(jnp.float32)


def layer_errors(models: list[Model], weights: list[Weights], prompts: Array) -> Array:
    """How far each layer's output in int8 is from that in bf16, relative to its size."""
    wide = layer_outputs(models[0], weights[0], prompts)
    narrow = layer_outputs(models[1], weights[1], prompts)
    return jnp.sqrt(((narrow - wide) ** 2).sum((1, 2, 3)) / (wide**2).sum((1, 2, 3)))


class Table:
    """Prints a row for each batch, and compares it with the same batch in bf16."""

    def __init__(self, devices: list[Any]) -> None:
        self._usd_per_second = len(devices) * USD_PER_DEVICE_HOUR[devices[0].device_kind] / 3600
        self._bf16_token_seconds: dict[int, float] = {}
        print("weights  batch  prefill ms  ms a token  tokens/s  $ a million  decode speed-up")

    def add(self, dtype: str, batch: int, timing: Timing | None) -> None:
        if timing is None:
            print(f"{dtype:7} {batch:6}  does not fit in HBM")
            return
        byways.record(f"{dtype} tokens a second", timing.tokens_per_second)
        if dtype == "bf16":
            self._bf16_token_seconds[batch] = timing.token_seconds
        speed_up = self._bf16_token_seconds.get(batch, math.nan) / timing.token_seconds
        usd_per_million = 1e6 * self._usd_per_second / timing.tokens_per_second
        print(
            f"{dtype:7} {batch:6} {1e3 * timing.prefill_seconds:11.2f} "
            f"{1e3 * timing.token_seconds:11.3f} {timing.tokens_per_second:9,.0f} "
            f"{usd_per_million:12.3f} {speed_up:16.2f}",
            flush=True,
        )


def compare(mesh: Mesh, options: argparse.Namespace) -> None:
    arch = PRESETS[options.model]
    random = np.random.default_rng(0)
    batches = [
        random.integers(arch.vocab, size=(size, options.prompt), dtype=np.int32)
        for size in options.batches
    ]
    table = Table(list(mesh.devices.flat))

    wide = Model(arch, Recipe(weight_dtype="bf16"), mesh)
    wide_weights = jax.jit(wide.init, out_shardings=wide.weight_shardings())(KEY)
    for prompts in batches:
        table.add("bf16", len(prompts), serve(wide, wide_weights, prompts, options.tokens))

    narrow = Model(arch, Recipe(weight_dtype="int8"), mesh)
    weights = jax.jit(narrow.quantized, out_shardings=narrow.weight_shardings())(wide_weights)
    measure = jax.jit(partial(layer_errors, [wide, narrow]))
    errors = np.asarray(measure([wide_weights, weights], batches[0][: mesh.shape["dp"]]))
    del wide_weights  # to make room for the KV cache
    for prompts in batches:
        table.add("int8", len(prompts), serve(narrow, weights, prompts, options.tokens))

    by_layer = " ".join(f"{error:.2%}" for error in errors) if errors.any() else "not computed"
    print(f"int8's relative error after each layer: {by_layer}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PRESETS, default="tiny")
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--prompt", type=int, default=16, help="tokens")
    parser.add_argument("--tokens", type=int, default=16, help="to generate")
    options = parser.parse_args()
    devices = [device for device in jax.devices() if device.slice_index == 0]
    tp = math.gcd(len(devices), PRESETS[options.model].heads)
    mesh = Mesh(np.reshape(devices, (-1, tp)), ("dp", "tp"))
    if any(batch < 1 or batch % mesh.shape["dp"] for batch in options.batches):
        parser.error(f"valid --batches are multiples of {mesh.shape['dp']}, the number of replicas")
    compare(mesh, options)


if __name__ == "__main__":
    main()
