"""Lowers a function for TPUs with no devices at hand."""

from collections.abc import Sequence
from typing import Any

import jax
from jaxlib.mlir.dialects import sdy

from byways.programs.compiler import modules
from byways.programs.compiler.reader import read_program
from byways.programs.cost.ir import Program


def lower(function: Any, arguments: Sequence[Any]) -> tuple[Program, dict[str, int]]:
    """Returns the partitioned program, and the axes of its mesh."""
    jitted = function if hasattr(function, "trace") else jax.jit(function)
    lowered = jitted.trace(*arguments).lower(lowering_platforms=("tpu",))
    with modules.open_module(modules.to_bytecode(lowered.compiler_ir())) as module:
        meshes = [
            {
                axis.name: axis.size
                for axis in map(sdy.MeshAxisAttr, sdy.MeshAttr(op.attributes["mesh"]).axes)
            }
            for op in module.body.operations
            if op.operation.name == "sdy.mesh"
        ]
        return read_program(module), max(meshes, key=len, default={})
