"""Adapts a module that was lowered for TPUs so that XLA:CPU computes the same values."""

from typing import Any

from jax._src.lax import linalg
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from byways.cluster.errors import UnsupportedError
from byways.programs.compiler import editing, modules, pallas_branches
from byways.programs.compiler.cpu_matmuls import rewrite_matmul
from byways.programs.compiler.cpu_ragged import rewrite_ragged_all_to_all
from byways.programs.compiler.cpu_ragged_dot import is_ragged_dot, rewrite_ragged_dot

# On a host, shards are immutable, row-major and in the one kind of memory that it has.
_PORT_HINTS = ("mhlo.memory_kind", "mhlo.layout_mode", "tf.aliasing_output", "jax.buffer_donor")
_IDENTITIES = ("annotate_device_placement", "LayoutConstraint", "Pin", "Unpin")

_UNSUPPORTED = {
    "tpu_custom_call": (
        "a Pallas kernel (tpu_custom_call) that was lowered outside Byways cannot run on CPUs; "
        "use `byways run`, pass interpret=True to pallas_call, or run with --shapes-only"
    ),
    "CustomSPMDPartitioning": (
        "custom_partitioning calls back into the client while compiling, which the proxy "
        "protocol cannot do; use jax.shard_map"
    ),
    "InspectSharding": (
        "jax.debug.inspect_array_sharding calls back into the client while compiling, which the "
        "proxy protocol cannot do; return the array and look at its .sharding"
    ),
}


def rewrite_for_cpu(module: Any, *, tpu_precision: bool = False) -> None:
    """With `tpu_precision`, f32 matmuls lose the digits that they lose on a TPU."""
    pallas_branches.keep_interpreters(module)
    main = ir.SymbolTable(module.operation)["main"]
    _remove_port_hints(main)
    _replace_token_ports(main)
    ops = modules.all_operations(module)
    if ragged_dots := list(filter(is_ragged_dot, ops)):
        for op in ragged_dots:
            rewrite_ragged_dot(module, op)
        ops = modules.all_operations(module)  # with the new dots
    if any(_target(op) in ("Pin", "CreateBuffer") for op in ops):
        _replace_buffer_types(ops)
    for op in ops:
        if "mhlo.frontend_attributes" in op.attributes and op.name == "func.call":
            del op.attributes["mhlo.frontend_attributes"]  # compute_on("device_host")
        if op.name == "stablehlo.custom_call":
            _rewrite_custom_call(module, op)
        elif op.name in ("stablehlo.dot_general", "stablehlo.convolution"):
            rewrite_matmul(op, tpu_precision=tpu_precision)


def _target(op: Any) -> str:
    is_custom_call = op.name == "stablehlo.custom_call"
    return op.attributes["call_target_name"].value if is_custom_call else ""


def _rewrite_custom_call(module: Any, op: Any) -> None:
    target = _target(op)
    if target in _UNSUPPORTED:
        raise UnsupportedError(_UNSUPPORTED[target])
    if target in _IDENTITIES:
        editing.replace(op, list(op.operands))
    elif target == "LuDecomposition":  # only the TPU compiler expands it
        editing.replace_with_function(module, op, linalg._lu_python, op.operands)
    elif target == "ragged_all_to_all":
        rewrite_ragged_all_to_all(module, op)
    elif target == "ApproxTopK":  # XLA then sorts, so the recall is perfect
        name = modules.backend_config_name(op)
        config = {named.name: named.attr for named in op.attributes[name]}
        op.attributes[name] = ir.DictAttr.get(config | {"is_fallback": ir.BoolAttr.get(True)})
    elif target in ("AllocateBuffer", "CreateBuffer"):
        with ir.InsertionPoint(op):
            buffers = [editing.zeros(type_) for type_ in op.results.types]
        editing.replace(op, buffers)


def _replace_buffer_types(ops: list[Any]) -> None:
    """A pinned buffer has one user at a time, so an array gives the same values."""

    def as_array(type_: Any) -> Any:
        is_buffer = isinstance(type_, ir.MemRefType)
        return ir.RankedTensorType.get(type_.shape, type_.element_type) if is_buffer else type_

    for op in ops:
        arguments = [value for region in op.regions for b in region for value in b.arguments]
        for value in (*op.results, *arguments):
            value.set_type(as_array(value.type))
        if op.name == "func.func":
            old = op.attributes["function_type"].value
            new = ir.FunctionType.get([*map(as_array, old.inputs)], [*map(as_array, old.results)])
            op.attributes["function_type"] = ir.TypeAttr.get(new)


def _remove_port_hints(main: Any) -> None:
    signature = main.attributes["function_type"].value
    for name, types in (("arg_attrs", signature.inputs), ("res_attrs", signature.results)):
        if ports := modules.port_attributes(main, name, 0):
            kept = [
                {k: v for k, v in port.items() if k not in _PORT_HINTS}
                if isinstance(type_, ir.RankedTensorType)
                else {}  # a token's sharding would not fit the array that replaces it
                for port, type_ in zip(ports, types, strict=True)
            ]
            modules.set_port_attributes(main, name, kept)


def _replace_token_ports(main: Any) -> None:
    """Hosts run programs in order anyway, so a token can be an empty array, as it is in JAX."""
    block = main.regions[0].blocks[0]
    terminator = block.operations[len(block.operations) - 1]
    boolean = ir.RankedTensorType.get((0,), ir.IntegerType.get_signless(1))
    for argument in block.arguments:
        if not isinstance(argument.type, ir.RankedTensorType):
            with ir.InsertionPoint.at_block_begin(block):
                argument.replace_all_uses_with(stablehlo.create_token())
            argument.set_type(boolean)
    for i, result in enumerate(terminator.operands):
        if not isinstance(result.type, ir.RankedTensorType):
            with ir.InsertionPoint(terminator):
                false = ir.DenseElementsAttr.get_splat(boolean, ir.BoolAttr.get(False))
                terminator.operands[i] = stablehlo.constant(false)
    signature = ir.FunctionType.get(
        [argument.type for argument in block.arguments], [r.type for r in terminator.operands]
    )
    main.attributes["function_type"] = ir.TypeAttr.get(signature)
