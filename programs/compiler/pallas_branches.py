"""How a module holds a Pallas kernel twice, and how each of its readers picks one.

`pallas_lowering` emits a marked `stablehlo.case` that always takes its first branch, the kernel as
JAX lowers it for TPUs. So the module is still right for a TPU. The second branch interprets it.
"""

from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo

from byways.cluster.errors import UnsupportedError
from byways.programs.compiler import editing, modules

MARK = "byways.pallas"  # its value is one of the next two, or why there are no values
PURE = "pure"
WITH_CALLBACKS = "with callbacks"


def keep_kernels(module: Any) -> None:
    """Leaves the module as JAX alone would have lowered it, but for its functions.

    If it has kernels, calls are inlined, so that each kernel's operands can be traced.
    """
    ops = modules.all_operations(module)
    has_kernels = any("kernel_name" in op.attributes for op in ops if "custom_call" in op.name)
    for op in list(filter(_is_marked, ops)):
        editing.replace_with_block(op, op.regions[0].blocks[0])
    if has_kernels:
        modules.inline_calls(module)


def keep_interpreters(module: Any) -> None:
    marks = {op.attributes[MARK].value for op in _marked(module)}
    if not marks:
        return
    if problems := marks - {PURE, WITH_CALLBACKS}:
        raise UnsupportedError(min(problems))
    if WITH_CALLBACKS in marks:
        modules.inline_calls(module)
        main = ir.SymbolTable(module.operation)["main"].regions[0].blocks[0]
        with ir.InsertionPoint.at_block_begin(main):
            token = stablehlo.create_token()
        _run_in_order(main, token)
    for op in _marked(module):
        editing.replace_with_block(op, op.regions[1].blocks[0])
    modules.remove_unused_functions(module)


def _marked(root: Any) -> list[Any]:
    return list(filter(_is_marked, modules.all_operations(root)))


def _is_marked(op: Any) -> bool:
    return op.name == "stablehlo.case" and MARK in op.attributes


def _run_in_order(block: Any, token: Any) -> Any:
    """Passes `token` through each kernel that calls back, and returns what it has become.

    JAX's TPU interpreter holds one kernel at a time, but XLA:CPU may run several at once.
    """
    for op in [view.operation for view in block.operations]:
        if not any(kernel.attributes[MARK].value == WITH_CALLBACKS for kernel in _marked(op)):
            continue
        token = _interpret_after(op, token) if MARK in op.attributes else _carry_through(op, token)
    return token


def _interpret_after(op: Any, token: Any) -> Any:
    block = op.regions[1].blocks[0]
    first, *_, last = (
        result
        for inner in block.operations
        for result in inner.results
        if result.type == token.type
    )
    first.replace_all_uses_with(token)
    editing.replace_with_block(op, block)
    return last


def _carry_through(op: Any, token: Any) -> Any:
    """Rebuilds a loop, a conditional or a `shard_map` with a token as its last result."""
    takes_operands = op.name not in ("stablehlo.case", "stablehlo.if")
    attributes = {name: op.attributes[name] for name in op.attributes}
    for name in ("in_shardings", "out_shardings", "sdy.sharding"):
        if name in attributes:
            attributes[name] = _with_token_sharding(op, attributes[name])
    rebuilt = ir.Operation.create(
        op.name,
        results=[*op.results.types, token.type],
        operands=[*op.operands, token] if takes_operands else list(op.operands),
        attributes=attributes,
        regions=len(op.regions),
        ip=ir.InsertionPoint(op),
    )
    for index, region in enumerate(rebuilt.regions):
        op.regions[index].blocks[0].append_to(region)
        block = region.blocks[0]
        inner = block.add_argument(token.type, op.location) if takes_operands else token
        inner = _run_in_order(block, inner)
        if op.name != "stablehlo.while" or index > 0:  # a condition returns only its answer
            *_, end = block.operations
            ip = ir.InsertionPoint(end)
            ir.Operation.create(end.operation.name, operands=[*end.operands, inner], ip=ip)
            end.erase()
    *results, token = rebuilt.results
    editing.replace(op, results)
    return token


def _with_token_sharding(op: Any, per_value: Any) -> Any:
    names = [n for n in ("in_shardings", "out_shardings", "sdy.sharding") if n in op.attributes]
    known = [s for n in names for s in sdy.TensorShardingPerValueAttr(op.attributes[n]).shardings]
    of_token = sdy.TensorShardingAttr.get(sdy.TensorShardingAttr(known[0]).mesh_or_ref, [])
    shardings = sdy.TensorShardingPerValueAttr(per_value).shardings
    return sdy.TensorShardingPerValueAttr.get([*shardings, of_token])
