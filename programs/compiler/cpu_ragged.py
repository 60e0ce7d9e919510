"""`ragged_all_to_all`, which XLA:CPU lacks, from collectives that it has."""

from typing import Any

import jax.numpy as jnp
from jax._src.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from byways.programs.compiler import editing, modules


def rewrite_ragged_all_to_all(module: Any, op: Any) -> None:
    """Each device gathers every operand, learns which rows are meant for it, and picks them."""
    operand, output, input_offsets, send_sizes, output_offsets, _ = op.operands
    config = op.attributes[modules.backend_config_name(op)]
    groups = config["replica_groups"]
    group_size = groups.type.shape[1]
    channel = None
    if "channel_id" in config:
        channel = stablehlo.ChannelHandle.get(
            config["channel_id"].value, mlir.DEVICE_TO_DEVICE_TYPE
        )
    with ir.InsertionPoint(op):
        shape, element_type = operand.type.shape, operand.type.element_type
        own = stablehlo.reshape(ir.RankedTensorType.get([1, *shape], element_type), operand)
        operands = stablehlo.AllGatherOp(
            [ir.RankedTensorType.get([group_size, *shape], element_type)],
            [own],
            all_gather_dim=0,
            replica_groups=groups,
            channel_handle=channel,
            use_global_device_ids=channel is not None,
        ).result
        slices = [
            stablehlo.AllToAllOp(
                [vector],
                split_dimension=0,
                concat_dimension=0,
                split_count=group_size,
                replica_groups=groups,
                channel_handle=channel,
            ).result
            for vector in (input_offsets, send_sizes, output_offsets)
        ]
    editing.replace_with_function(module, op, _receive, [operands, output, *slices])


def _receive(
    operands: Any, output: Any, input_offsets: Any, sizes: Any, output_offsets: Any
) -> Any:
    """The last three describe the slices that come to this device, in the order of senders."""
    if not operands.size or not output.size:
        return output
    rows = jnp.arange(len(output))
    starts = output_offsets.astype(rows.dtype)
    is_within = (starts <= rows[:, None]) & (rows[:, None] < starts + sizes.astype(rows.dtype))
    slice_of_row = is_within.argmax(axis=1)
    senders = slice_of_row // (len(sizes) // len(operands))
    sources = input_offsets.astype(rows.dtype)[slice_of_row] + rows - starts[slice_of_row]
    is_received = jnp.expand_dims(is_within.any(axis=1), range(1, output.ndim))
    return jnp.where(is_received, operands[senders, sources], output)
