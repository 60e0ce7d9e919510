"""Finds the values of a program that lie in host memory."""

from byways.programs.cost.ir import Block, Program, Tensor
from byways.programs.cost.kinds import INDEXING


def tensors_on_host(program: Program, body: Block) -> frozenset[Tensor]:
    """A value stays where it was put as it is sliced, stacked or carried round a loop."""
    ops = list(body.walk())
    found = {port.tensor for port in program.arguments if port.memory_kind != "device"}
    found |= {op.outputs[0] for op in ops if op.kind == "to_host"}
    count = 0
    while count < (count := len(found)):
        for op in ops:
            together: list[tuple[Tensor, ...]] = []
            if op.kind == "while":
                condition, loop = op.blocks
                ports = op.inputs, op.outputs, condition.arguments, loop.arguments, loop.results
                together += zip(*ports, strict=True)
            elif op.kind == "dynamic_update_slice":
                together.append((*op.inputs[:2], *op.outputs))
            elif op.kind == "optimization_barrier":
                together += zip(op.inputs, op.outputs, strict=True)
            elif op.kind in INDEXING and op.inputs and op.inputs[0] in found:
                found.update(op.outputs)
            for tensors in together:
                if not found.isdisjoint(tensors):
                    found.update(tensors)
    return frozenset(found)
