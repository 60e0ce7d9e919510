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
from byways.cluster.units import BYTES, quantity


@dataclass(frozen=True)
class CompiledMemory:
    """The TPU compiler's verdict on one device's HBM."""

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
    """The mesh over libtpu's own devices, each where Byways would place it."""
    by_place = {
        (getattr(device, "slice_index", 0), *device.coords, device.core_on_chip): device
        for device in _compiler_devices(fleet)
    }
    chosen = [
        by_place[fleet.slice_of(device), *fleet.coords_of(device), device % fleet.chip.devices]
        for device in mesh_devices(fleet, abstract.shape)
    ]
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
            text = str(error)
            used = re.search(r"(?:Used |temporaries \()([\d.]+[KMGT])", text)
            if "RESOURCE_EXHAUSTED" in text and "hbm" in text.lower() and used:
                return CompiledMemory(round(quantity(f"{used[1]}iB", BYTES)), fits=False)
            raise UnsupportedError(f"the TPU compiler refused the program: {text[:600]}") from None
        reports = "".join(
            path.read_text() for path in Path(folder).glob("*memory-usage-report.txt")
        )
    if (total := re.search(r"\(color=0\)\s+Total bytes: (\d+)", reports)) is None:
        raise UnsupportedError("this libtpu writes no memory report; libtpu 0.0.42 does")
    return CompiledMemory(int(total[1]), fits=True)


def workload_memory(workload: Workload) -> CompiledMemory:
    return compiled_memory(*workload.function(compiler_mesh(workload.fleet, workload.mesh())))
