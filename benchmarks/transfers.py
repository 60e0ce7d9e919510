"""Predicted against measured host offloads and pairwise sums.

PCIe's efficiency is fitted to the first two rows. The others are left out of every fit.
The v6e rows are read from `xprof/convert/test_xplanes/tpu_inference_2.xplane.pb` in openxla/xprof
at 01d85de, and the TPU7x row from a trace in vllm-project/tpu-inference at 93aca414a.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from published import Case, _pricer

from byways.cluster.slice_names import parse_slice
from byways.cluster.topology import Fleet

FIVE_GIB = jax.ShapeDtypeStruct((5, 1024, 1024, 256), jnp.float32)
HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device


def _offload(name, function, arrays, memory_kind, seconds):
    fleet = Fleet(parse_slice("v6e-1"), 1)
    mesh = AbstractMesh((1,), ("devices",), (AxisType.Auto,))
    array = FIVE_GIB.update(sharding=NamedSharding(mesh, P(), memory_kind=memory_kind))
    price = _pricer(fleet, function, (array,) * arrays, devices=(0,))
    return Case(id=name, group="offload", fleet=fleet, measured_seconds=seconds, price=price)


def _pairwise_sum(name, tpu, pairs, array, seconds):
    fleet = Fleet(parse_slice(tpu), 1)
    mesh = AbstractMesh(pairs.shape, ("pairs", "members"), (AxisType.Auto,) * 2)
    function = jax.shard_map(
        lambda x: jax.lax.psum(x, "members"), mesh=mesh, in_specs=P(), out_specs=P()
    )
    array = array.update(sharding=NamedSharding(mesh, P()))
    price = _pricer(fleet, function, (array,), tuple(pairs.ravel().tolist()))
    return Case(id=name, group="collective", fleet=fleet, measured_seconds=seconds, price=price)


def _add_from_host(*arrays):
    return [jax.device_put(jax.device_put(x, DEVICE) + 1, HOST) for x in arrays]


def cases():
    four_apart = np.arange(8).reshape(2, 4).T
    one_chip = np.arange(2).reshape(1, 2)
    ten_mib = jax.ShapeDtypeStruct((1024, 5120), jnp.bfloat16)
    return [
        _offload("v6e-h2d-5GiB", lambda x: jax.device_put(x, DEVICE), 1, "pinned_host", 0.189171),
        _offload("v6e-d2h-5GiB", lambda x: jax.device_put(x, HOST), 1, "device", 0.182361),
        _offload("v6e-offload-step", _add_from_host, 3, "pinned_host", 0.784126),
        _pairwise_sum("v6e-psum-5GiB", "v6e-8", four_apart, FIVE_GIB, 0.123309),
        _pairwise_sum("7x-allreduce-10MiB", "tpu7x-2", one_chip, ten_mib, 27.086e-6),
    ]


def main():
    print("| Row | Measured, ms | Error |\n|---|---|---|")
    for case in cases():
        error = case.seconds() / case.measured_seconds - 1
        print(f"| {case.id} | {1e3 * case.measured_seconds:.4g} | {error:+.1%} |")


if __name__ == "__main__":
    main()
