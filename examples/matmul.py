"""One sharded matmul on a host, a slice and two slices, checked against NumPy.

byways demo matmul
byways demo matmul --shapes-only -- --size 32768 --no-check
"""

import argparse
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

RUNS = 3
AXES = ("slice", "x", "y")


def meshes() -> dict[str, Mesh]:
    first, second = ([d for d in jax.devices() if d.slice_index == i] for i in range(2))
    if not second:
        raise SystemExit("this example needs two slices; run it with --slices 2")

    def square(devices: list[Any]) -> Any:
        side = 2 ** (len(devices).bit_length() // 2) if len(devices) % 4 == 0 else 1
        return mesh_utils.create_device_mesh((side, len(devices) // side), devices)

    return {
        "one host": Mesh(square(first[:4])[None], AXES),
        "one slice": Mesh(square(first)[None], AXES),
        "two slices": Mesh(np.stack([square(first), square(second)]), AXES),
    }


def measure(mesh: Mesh, size: int, *, check: bool) -> str:
    """The sum runs over the `slice` and `y` axes, so it ends in an all-reduce over both."""
    summed = ("slice", "y")
    shardings = NamedSharding(mesh, P("x", summed)), NamedSharding(mesh, P(summed))

    def draw() -> tuple[jax.Array, jax.Array]:
        a, b = (jax.random.normal(jax.random.key(i), (size, size), jnp.bfloat16) for i in range(2))
        return a, b

    def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.dot(a, b, preferred_element_type=jnp.float32)

    a, b = jax.block_until_ready(jax.jit(draw, out_shardings=shardings)())
    compiled = jax.jit(matmul, out_shardings=NamedSharding(mesh, P("x"))).lower(a, b).compile()
    start = time.perf_counter()
    for _ in range(RUNS):
        product = compiled(a, b).block_until_ready()
    call_seconds = (time.perf_counter() - start) / RUNS
    if check:
        expected = np.asarray(a, np.float32) @ np.asarray(b, np.float32)
        np.testing.assert_allclose(product, expected, atol=1e-5 * size)
    cost: Any = compiled.cost_analysis()
    seconds = cost["optimal_seconds"]
    return (
        f"{mesh.size:7} {call_seconds * 1e3:8.2f} {seconds * 1e3:9.3f} "
        f"{2 * size**3 / seconds / 1e12:8.1f} {cost['ici_seconds'] / seconds:4.0%} "
        f"{cost['dcn_seconds'] / seconds:4.0%}  {'matches NumPy' if check else 'not checked'}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048)
    parser.add_argument("--check", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    print("           devices  call ms device ms  TFLOP/s  ICI  DCN")
    for name, mesh in meshes().items():
        print(f"{name:10} {measure(mesh, options.size, check=options.check)}", flush=True)


if __name__ == "__main__":
    main()
