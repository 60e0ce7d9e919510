"""Asks the real TPU compiler for a program's HBM. It needs libtpu, but no TPU."""

import importlib.util
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractMesh, Mesh

from byways._estimate.mesh import mesh_devices
from byways._estimate.workload import Workload
from byways.cluster.errors import UnsupportedError
from byways.cluster.topology import Fleet

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@dataclass(frozen=True)
class CompiledMemory:
    peak_bytes: int
    fits: bool


def _compiler_devices(fleet: Fleet) -> list[Any]:
    if importlib.util.find_spec("libtpu") is None:
        raise UnsupportedError(
            "--tpu-compiler needs libtpu, on Linux x86-64; pip install 'byways[tpu-compiler]'"
        )
    if not fleet.chip.torus_rank:
        raise UnsupportedError(f"{fleet.chip.name} is not a TPU; leave out --tpu-compiler")
    os.environ["TPU_SKIP_MDS_QUERY"] = "true"  # or libtpu asks a cloud metadata server
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")  # for this machine; it is unused
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    shape = fleet.shape
    name = f"{fleet.chip.name}:{shape.topology_text}"
    bounds = tuple(map(min, shape.sides, (2, 2, 1)))
    topology = topologies.get_topology_desc(
        name, "tpu", chips_per_host_bounds=bounds, num_slices=fleet.slices, wrap=shape.wraps
    )
    return list(topology.devices)


def compiler_mesh(fleet: Fleet, abstract: AbstractMesh) -> Mesh:
    devices = _compiler_devices(fleet)
    at = {(getattr(d, "slice_index", 0), *d.coords, d.core_on_chip): d for d in devices}
    order = mesh_devices(fleet, abstract.shape)
    chosen = [at[fleet.slice_of(i), *fleet.coords_of(i), i % fleet.chip.devices] for i in order]
    return Mesh(np.reshape(chosen, abstract.axis_sizes), abstract.axis_names)


def compiled_memory(function: Any, arguments: tuple[Any, ...]) -> CompiledMemory:
    """`arguments` must be sharded over a `compiler_mesh`.

    It reads the compiler's own report. `memory_analysis()` will not do: its peak mixes in host
    memory, and its sizes add up to more than is allocated.
    """
    with tempfile.TemporaryDirectory() as folder:
        try:
            function.lower(*arguments).compile(
                {"xla_dump_to": folder, "xla_dump_hlo_as_text": True}
            )
        except jax.errors.JaxRuntimeError as error:
            used = re.search(r"(?:Used |temporaries \()([\d.]+)([KMGT])", text := str(error))
            if "RESOURCE_EXHAUSTED" in text and "hbm" in text.lower() and used:
                return CompiledMemory(round(float(used[1]) * _UNITS[used[2]]), fits=False)
            raise UnsupportedError(f"the TPU compiler refused the program: {text[:600]}") from None
        reports = "".join(
            path.read_text() for path in Path(folder).glob("*memory-usage-report.txt")
        )
    if (total := re.search(r"\(color=0\)\s+Total bytes: (\d+)", reports)) is None:
        raise UnsupportedError("this libtpu writes no memory report; libtpu 0.0.42 does")
    return CompiledMemory(int(total[1]), fits=True)


def workload_memory(workload: Workload) -> CompiledMemory:
    return compiled_memory(*workload.function(compiler_mesh(workload.fleet, workload.mesh())))
