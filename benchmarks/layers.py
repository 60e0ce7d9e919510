"""Predicted against measured times, for the whole layers on v6e in data/layers.csv.

    .venv-compat/bin/python benchmarks/layers.py lower FOLDER --jaxbench CHECKOUT
    .venv-compat/bin/python benchmarks/layers.py reprice FOLDER [--every N] [--group TEXT]

The figures are from aryatschand/JAXBench at 999e01e, `benchmark/`, measured with JAX 0.6.2. Check
out that commit: later ones changed programs and kept the times. `lower` keeps each program in
FOLDER, passing over those that are there. `reprice` does not need the checkout.

The matmul layers numbered with a "k" were measured on weights of zero, at up to 95% of the peak
rate. The one on random weights reaches 79%.
"""

import csv
import importlib.util
import inspect
import sys
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import saved_programs
from published import DATA


@dataclass(frozen=True, kw_only=True)
class Row(saved_programs.Row):
    """A measured layer. Its family is JAXBench's name for the workload."""

    file: str

    @property
    def label(self):
        return f"{self.group}, {self.id}"


def read_rows():
    with (DATA / "layers.csv").open(newline="") as file:
        return [
            Row(
                id=f"{row['workload']}-{Path(row['file']).stem}",
                chip="v6e",
                group="layer",
                family=row["workload"],
                measured_seconds=float(row["median_ms"]) / 1e3,
                file=row["file"],
            )
            for row in csv.DictReader(file)
        ]


def cases(folder, every=1):
    rows = saved_programs.saved(read_rows()[::every], folder)
    return [saved_programs.case(row, folder) for row in rows]


def _build(row, checkout):
    path = checkout / "benchmark" / row.family / row.file
    spec = importlib.util.spec_from_file_location(row.id, path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[row.id] = module  # dataclasses look their module up
    spec.loader.exec_module(module)
    takes_dtype = "dtype" in inspect.signature(module.create_inputs).parameters
    options = {"dtype": jnp.bfloat16} if takes_dtype else {}
    inputs = jax.eval_shape(lambda: module.create_inputs(**options))
    return module.workload, inputs if isinstance(inputs, tuple | list) else (inputs,)


def _restore_removed_names():
    """Some of the kernels use functions that JAX has dropped since 0.6.2."""
    from jax._src import dtypes
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    def repeat(x, repeats, axis):
        return jnp.tile(x, [repeats if dim == axis % x.ndim else 1 for dim in range(x.ndim)])

    def load(ref, index):
        return ref[index]

    def store(ref, idx, val, mask=None):
        pltpu.store(ref.at[idx], val, mask=mask)

    removed = {
        pltpu: {"repeat": repeat, "ANY": pl.ANY},
        pl: {"load": load, "store": store},
        dtypes: {"bit_width": dtypes.itemsize_bits},
    }
    for module, names in removed.items():
        for name, value in names.items():
            vars(module).setdefault(name, value)


def main():
    parser = saved_programs.parser(__doc__)
    parser.add_argument("--jaxbench", type=Path, metavar="CHECKOUT", help="needed to lower")
    options = parser.parse_args()
    if options.mode == "reprice":
        saved_programs.reprice(read_rows()[:: options.every], options)
        return
    if not options.jaxbench or not (options.jaxbench / "benchmark").is_dir():
        parser.error("give --jaxbench the path of a JAXBench checkout, which holds benchmark/")
    _restore_removed_names()
    saved_programs.save_missing(
        [row for row in read_rows() if options.group in row.label],
        options.folder,
        lambda row: saved_programs.lower_for(row, lambda: _build(row, options.jaxbench)),
    )


if __name__ == "__main__":
    main()
