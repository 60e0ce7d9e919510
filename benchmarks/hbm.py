"""Compares Byways' peak HBM with the TPU compiler's.

    python benchmarks/hbm.py [--compile]

The compiler's figures are in data/compiler-hbm.csv, from libtpu 0.0.42.1. `--compile` asks the
compiler instead, and needs `pip install '.[tpu-compiler]'`.
"""

import argparse
import csv
import os
from pathlib import Path

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="true")

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import byways
from byways._estimate import inputs, tpu_compiler
from byways._estimate.custom_chip import make_fleet
from byways.cluster.chips import GIB

RECORDED = Path(__file__).parent / "data" / "compiler-hbm.csv"
WORKLOADS = {
    "8B, FSDP, full remat": "model=llama3.1-8b tpu=v6e-16 seq_len=4096 batch=32",
    "8B, host offload": "model=llama3.1-8b tpu=v6e-8 seq_len=8192 batch=24 remat=custom "
    "remat_offload=layer_input,q,k,v,out_proj",
    "7B, TP 4, minimal remat": "model=mistral-7b tpu=v5p-32 seq_len=2048 batch=32 remat=minimal "
    "ici.fsdp=4 ici.tp=4",
    "22B, dense attention": "model=maxtext-22b tpu=v4-128 seq_len=1024 batch=512 attention=dense",
    "8x7B, 8 expert shards": "model=mixtral-8x7b tpu=v5p-64 seq_len=2048 batch=128 ici.fsdp=4 "
    "ici.expert=8",
    "70B, context 4, vocabulary tiles": "model=llama3.1-70b tpu=tpu7x-64 seq_len=32768 batch=16 "
    "ici.fsdp=16 ici.context=4 vocab_tiling=4 remat=custom remat_keep=layer_input,context",
    "4 layers, unrolled, no remat": "model=mistral-7b layers=4 tpu=v5e-8 seq_len=1024 batch=32 "
    "remat=none scan_layers=false",
    "8B prefill": "model=llama3.1-8b task=prefill tpu=v6e-4 seq_len=8192 batch=8",
    "70B int8 decode": "model=llama3.1-70b task=decode tpu=v5e-16 seq_len=2048 batch=32 "
    "weight_dtype=int8",
}


def shaped(mesh, shape, *axes, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*axes)))


def mlp_gradient(mesh):
    def loss(weights, x):
        for weight in weights:
            x = jax.nn.gelu(x @ weight)
        return jnp.mean(x.astype(jnp.float32) ** 2)

    return jax.jit(jax.grad(loss)), (
        [shaped(mesh, (8192, 8192))] * 6,
        shaped(mesh, (131072, 8192), "d"),
    )


def convolution_gradient(mesh):
    def loss(kernels, x):
        for kernel in kernels:
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.nn.relu(
                jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
            )
        return jnp.mean(x.astype(jnp.float32) ** 2)

    return jax.jit(jax.grad(loss)), (
        [shaped(mesh, (3, 3, 256, 256))] * 5,
        shaped(mesh, (512, 96, 96, 256), "d"),
    )


def recurrent_gradient(mesh):
    def loss(weight, inputs):
        def step(state, x):
            return jnp.tanh(state @ weight + x), None

        return jax.lax.scan(step, inputs[0], inputs)[0].astype(jnp.float32).sum()

    return jax.jit(jax.grad(loss)), (
        shaped(mesh, (4096, 4096)),
        shaped(mesh, (256, 2048, 4096), None, "d"),
    )


def programs():
    """Each one's name, slice type, mesh, and a function from a mesh to the program."""
    for name, text in WORKLOADS.items():
        settings = dict(pair.split("=") for pair in text.split())
        ici = {
            key.removeprefix("ici."): settings.pop(key)
            for key in list(settings)
            if key.startswith("ici.")
        }
        job = inputs.make_workload({**settings, "ici": ici or None})
        yield name, settings["tpu"], job.mesh(), job.function
    others = {"MLP": mlp_gradient, "CNN": convolution_gradient, "RNN": recurrent_gradient}
    for name, build in others.items():
        yield f"{name} gradient", "v5e-4", byways.abstract_mesh("v5e-4", ici={"d": 4}), build


def compiler_bytes(tpu, mesh, build):
    function, arguments = build(tpu_compiler.compiler_mesh(make_fleet(tpu, 1), mesh))
    return tpu_compiler.compiled_memory(function, arguments).peak_bytes


def recorded_bytes():
    with RECORDED.open(newline="") as file:
        return {row["program"]: float(row["compiler_gib"]) * GIB for row in csv.DictReader(file)}


def predicted_bytes(tpu, mesh, build):
    function, arguments = build(mesh)
    return byways.estimate(function, *arguments, tpu=tpu).hbm_peak_bytes


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--compile", action="store_true", help="run the TPU compiler")
    options = parser.parse_args()
    recorded = recorded_bytes()
    print("| Program | Slice | Byways, GiB | Compiler, GiB | Error |\n|---|---|---|---|---|")
    for name, tpu, mesh, build in programs():
        ours = predicted_bytes(tpu, mesh, build)
        theirs = compiler_bytes(tpu, mesh, build) if options.compile else recorded[name]
        figures = f"{ours / GIB:.2f} | {theirs / GIB:.2f} | {ours / theirs - 1:+.1%}"
        print(f"| {name} | {tpu} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
