"""Rewrites a program that needs no communication into the program for a single shard."""

from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo

from byways.programs.compiler import editing, modules
from byways.programs.cost.ir import Op, Program, Tensor
from byways.programs.cost.kinds import COLLECTIVES, ELEMENTWISE

# On sharded values, only these are known to do the same on every shard with no attribute changed.
_SHARD_BLIND = ELEMENTWISE | {"broadcast_in_dim", "dot_general", "reduce", "reshape", "transpose"}
_DEVICE_AWARE = COLLECTIVES | {"all_slice", "partition_id", "replica_id"}
_SHARDY_OPS = ("sdy.mesh", "sdy.constant", "sdy.manual_computation", "sdy.return")


def single_shard_code(module: Any, program: Program) -> bytes | None:
    """Returns None unless the partitioned `module` surely qualifies. It may spoil `module`."""
    meshes, ops = modules.Meshes(module), modules.all_operations(module)
    ports = [port.tensor for port in (*program.arguments, *program.results)]
    if (
        program.caveats
        or meshes.reorder_devices
        or not all(map(_is_even, ports))
        or not all(map(_is_shard_blind, program.body.walk()))
        or any(op.name == "stablehlo.custom_call" for op in ops)
        or any(op.name.startswith("sdy.") and op.name not in _SHARDY_OPS for op in ops)
        or any(map(modules.is_complex_constant, ops))
        or any(map(_is_irregular, _all_shardings(ops)))
    ):
        return None
    try:
        _shrink(module, ops, meshes)
        module.operation.verify()
    except (ir.MLIRError, ValueError):
        return None
    return modules.to_bytecode(module)


def _is_even(tensor: Tensor) -> bool:
    return all(n % parts == 0 for n, parts in zip(tensor.global_shape, tensor.grid, strict=True))


def _is_shard_blind(op: Op) -> bool:
    tensors = (*op.inputs, *op.outputs)
    if op.kind in _DEVICE_AWARE or not all(map(_is_even, tensors)):
        return False
    if op.kind == "iota":
        return not op.outputs[0].sharding[op.attributes["iota_dimension"]]
    return op.kind in (*_SHARD_BLIND, "view", "constant") or not any(t.axes for t in tensors)


def _all_shardings(ops: list[Any]) -> list[Any]:
    found = []
    for op in ops:
        found += modules.result_shardings(op)
        if op.name == "func.func":
            for name in ("arg_attrs", "res_attrs"):
                found += [p.get("sdy.sharding") for p in modules.port_attributes(op, name, 0)]
    return [sdy.TensorShardingAttr(sharding) for sharding in set(found) if sharding is not None]


def _is_irregular(sharding: Any) -> bool:
    """Partial sums, or parts of axes, which JAX cannot name in a result's sharding."""
    dimensions = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
    refs = [sdy.AxisRefAttr(ref) for dimension in dimensions for ref in dimension.axes]
    return bool(sharding.unreduced_axes) or any(ref.sub_axis_info is not None for ref in refs)


def _shrink(module: Any, ops: list[Any], meshes: modules.Meshes) -> None:
    def local(type_: Any, attribute: Any) -> Any:
        if attribute is None or not isinstance(type_, ir.RankedTensorType):
            return type_
        shape = Tensor("", tuple(type_.shape), meshes.sharding(attribute, type_.rank)).shape
        return ir.RankedTensorType.get(shape, type_.element_type)

    for op in ops:
        for result, sharding in zip(op.results, modules.result_shardings(op), strict=True):
            result.set_type(local(result.type, sharding))
        if "sdy.sharding" in op.attributes:
            del op.attributes["sdy.sharding"]
        if op.name == "func.func":
            signature, types = op.attributes["function_type"].value, []
            for name, old in (("arg_attrs", signature.inputs), ("res_attrs", signature.results)):
                ports = modules.port_attributes(op, name, len(old))
                types.append(
                    [local(t, p.get("sdy.sharding")) for t, p in zip(old, ports, strict=True)]
                )
                modules.set_port_attributes(op, name, [{} for _ in old])
            op.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
            for argument, type_ in zip(op.regions[0].blocks[0].arguments, types[0], strict=True):
                argument.set_type(type_)
    for op in reversed([op for op in ops if op.name in _SHARDY_OPS[:3]]):
        _remove_shardy_op(op)
    del module.operation.attributes["mhlo.num_partitions"]


def _remove_shardy_op(op: Any) -> None:
    replacements = []
    if op.name == "sdy.constant":
        value, type_ = op.attributes["value"], op.result.type
        if value.type != type_:  # raises ValueError unless every element is the same
            value = ir.DenseElementsAttr.get_splat(type_, value.get_splat_value())
        with ir.InsertionPoint(op):
            replacements = [stablehlo.constant(value)]
    elif op.name == "sdy.manual_computation":
        block = op.regions[0].blocks[0]
        for argument, operand in zip(block.arguments, op.operands, strict=True):
            argument.replace_all_uses_with(operand)
        *body, terminator = block.operations
        replacements = list(terminator.operands)
        for inner in body:
            inner.move_before(op)
    editing.replace(op, replacements)
