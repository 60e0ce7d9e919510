"""Predicted against measured time and peak memory, for the single kernels in data/kernels.csv.

    .venv-compat/bin/python benchmarks/kernels.py lower FOLDER
    .venv-compat/bin/python benchmarks/kernels.py reprice FOLDER [--every N] [--group TEXT]

The figures are from openxla/tokamax at 783ea95, `tokamax/data/autotuning`. A TPU7x row is one
device, so half a chip. `lower` builds each program with the `tokamax` package and keeps it in
FOLDER, passing over those that are there. `reprice` does not need Tokamax.
"""

import csv
import functools
import importlib
import json
from dataclasses import dataclass

import jax
import saved_programs
from published import DATA

# Each operation's class, under tokamax._src.ops.
_LOSS = "linear_softmax_cross_entropy_loss"
CLASSES = {
    "dot_product_attention": "attention.base.DotProductAttention",
    "dot_product_attention_vjp": "attention.base.DotProductAttentionVjp",
    "xla_chunked_dot_product_attention": "attention.xla_chunked.XlaChunkedDotProductAttention",
    "gated_linear_unit": "gated_linear_unit.base.GatedLinearUnit",
    "normalization": "normalization.base.Normalization",
    "normalization_vjp": "normalization.base.NormalizationVjp",
    "ragged_dot": "ragged_dot.base.RaggedDot",
    "triangle_multiplication": "triangle_multiplication.base.TriangleMultiplication",
    _LOSS: f"{_LOSS}.base.LinearSoftmaxCrossEntropyLoss",
    f"{_LOSS}_vjp": f"{_LOSS}.base.LinearSoftmaxCrossEntropyLossVjp",
    f"chunked_xla_{_LOSS}": f"{_LOSS}.chunked_xla.ChunkedXlaLinearSoftmaxCrossEntropyLoss",
    "pallas_mosaic_tpu_flash_attention": (
        "attention.pallas_mosaic_tpu.PallasMosaicTpuFlashAttention"
    ),
    "pallas_mosaic_tpu_flash_attention_vjp": (
        "attention.pallas_mosaic_tpu_vjp.PallasMosaicTpuFlashAttentionVjp"
    ),
    "pallas_mosaic_tpu_ragged_dot": "ragged_dot.pallas_mosaic_tpu.PallasMosaicTpuRaggedDot",
    f"pallas_mosaic_tpu_{_LOSS}": (
        f"{_LOSS}.pallas_mosaic_tpu.PallasMosaicTpuLinearSoftmaxCrossEntropyLoss"
    ),
    f"pallas_mosaic_tpu_{_LOSS}_vjp": (
        f"{_LOSS}.pallas_mosaic_tpu.PallasMosaicTpuLinearSoftmaxCrossEntropyLossVjp"
    ),
}


@dataclass(frozen=True, kw_only=True)
class Row(saved_programs.Row):
    """A measured kernel. Its family is Tokamax's name for the operation."""

    arguments: str  # JSON, without those that are null
    config: str  # JSON


def read_rows():
    with (DATA / "kernels.csv").open(newline="") as file:
        return [
            Row(
                id=row["id"],
                chip=row["chip"],
                group=f"kernel {row['implementation']}",
                family=row["op"],
                measured_seconds=float(row["median_ms"]) / 1e3,
                compiler_peak_bytes=int(row["compiler_peak_bytes"] or 0) or None,
                arguments=row["arguments"],
                config=row["config"],
            )
            for row in csv.DictReader(file)
        ]


def cases(folder, every=1):
    rows = saved_programs.saved(read_rows(), folder, every)
    return [saved_programs.case(row, folder) for row in rows]


@functools.cache
def _operation(name):
    """The operation, and readers for its arguments and its configuration."""
    import pydantic
    from tokamax._src.pydantic import get_arg_spec_model

    module, class_name = CLASSES[name].rsplit(".", 1)
    operation = getattr(importlib.import_module(f"tokamax._src.ops.{module}"), class_name)()
    if name == "xla_chunked_dot_product_attention":  # with the chunks of Tokamax's own API
        operation = importlib.import_module("tokamax._src.ops.attention.api").IMPLEMENTATIONS[
            "xla_chunked"
        ]
    arguments = pydantic.TypeAdapter(get_arg_spec_model(class_name, operation._fwd_signature))
    return operation, arguments, pydantic.TypeAdapter(operation.config_cls)


def _arguments_today(row):
    """Tokamax has renamed this field since the rows were recorded, and would silently drop it."""
    return row.arguments.replace('"is_causal":true', '"causal_mask":{}')


def _config_today(row):
    """Where the right side is transposed, Tokamax now swaps two tile sizes.

    Rows that record `zero_initialize` came after that change: only so do their tiles fit.
    """
    config = json.loads(row.config)
    is_transposed = '"dot_dimension_numbers":[[[1],[2]]' in row.arguments
    if "tile_k" in config and is_transposed and "zero_initialize" not in row.arguments:
        config |= {"tile_k": config["tile_n"], "tile_n": config["tile_k"]}
    return json.dumps(config)


def _build(row):
    """Calls the implementation itself, so that Tokamax looks nothing up in its own measurements."""
    from tokamax._src.benchmarking import standardize_function

    operation, argument_reader, config_reader = _operation(row.family)
    parameters = operation._fwd_signature.parameters.items()
    nulls = {name: None for name, given in parameters if given.default is given.empty}
    arguments = nulls | argument_reader.validate_json(_arguments_today(row))
    arguments.pop("zero_initialize", None)  # some rows record it, but these kernels never do it
    bound = operation.bind(**arguments)
    forward = functools.partial(
        operation._fwd, config=config_reader.validate_json(_config_today(row))
    )
    function, arrays = standardize_function(
        lambda *args, **kwargs: forward(*args, **kwargs),
        *bound.args,
        kwargs=bound.kwargs,
        seed=None,
    )
    return function, ([jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays],)


def lower(rows, folder):
    import tokamax

    programs = {}

    def lower_row(row):
        """Only a Pallas kernel depends on the chip."""
        key = (row.family, row.arguments, row.config, row.group == "kernel pallas" and row.chip)
        if key not in programs:
            programs[key] = saved_programs.lower_for(row, lambda: _build(row))
        return programs[key]

    with tokamax.config.ignore_autotuning_cache(True), tokamax.config.cross_compile(True):
        saved_programs.save_missing(rows, folder, lower_row)


def main():
    options = saved_programs.parser(__doc__).parse_args()
    if options.mode == "lower":
        lower([row for row in read_rows() if options.group in row.label], options.folder)
    else:
        saved_programs.reprice(read_rows(), options)


if __name__ == "__main__":
    main()
