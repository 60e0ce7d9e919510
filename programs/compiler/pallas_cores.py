"""Interprets a kernel on a mesh of TensorCores (`pl.kernel`, `core_map`) in plain XLA.

The cores take turns, so they must not signal each other.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from jax._src import core
from jax._src.lax import lax, parallel
from jax._src.pallas import hlo_interpreter, mpmd, primitives
from jax._src.pallas.mosaic.core import TensorCoreMesh
from jax._src.state.types import AbstractRef


def run_on_cores(*operands: Any, **params: Any) -> list[Any]:
    """Takes what `mpmd_map_p` does. The kernel's arguments are inputs, outputs and scratch."""
    (jaxpr,), (mesh,) = params["jaxprs"], params["meshes"]
    if not isinstance(mesh, TensorCoreMesh):
        raise NotImplementedError(f"a kernel on a {type(mesh).__name__}")
    ((axis_name, cores),) = mesh.shape.items()
    first_scratch = len(operands) + len(params["out_avals"])
    context = partial(mpmd.mpmd_map_tracing_context, mesh, (mesh,))
    grid: Any = SimpleNamespace(trace_env=context, slice_scratch_ops=slice(len(operands), None))
    pure, constants, blanks = hlo_interpreter.kernel_to_hlo_jaxpr(jaxpr, (), grid)
    values = [*operands, *(primitives.uninitialized_value(a.shape, a.dtype) for a in blanks)]
    scratch = values[first_scratch:]
    results = list(range(len(operands), first_scratch))
    for source, output in params["input_output_aliases"].items():
        values[results[output]] = operands[source]
        results[output] = _used_alias(jaxpr, source, results[output])
    refs = [i for i, variable in enumerate(jaxpr.invars) if isinstance(variable.aval, AbstractRef)]
    for index in range(cores):
        values[first_scratch:] = scratch
        with context():
            written = core.eval_jaxpr(_on_core(pure, axis_name, index), constants, *values)
        for position, value in zip(refs, written, strict=True):
            values[position] = value
    return [values[position] for position in results]


def _used_alias(jaxpr: Any, source: int, output: int) -> int:
    """Of two arguments that are one buffer, the one that the kernel works on."""
    used = {id(variable) for equation in jaxpr.eqns for variable in equation.invars}
    if id(jaxpr.invars[output]) not in used:
        return source
    if id(jaxpr.invars[source]) in used:
        raise NotImplementedError("a kernel that uses one buffer under two names")
    return output


def _on_core(item: Any, axis_name: str, index: int) -> Any:
    """A jaxpr, or any parameter of an equation, with the core's index made a constant."""
    within = partial(_on_core, axis_name=axis_name, index=index)
    if isinstance(item, core.Jaxpr):
        return item.replace(eqns=[_equation_on_core(e, axis_name, index) for e in item.eqns])
    if type(item) is getattr(core, "ClosedJaxpr", None):  # which later versions lack
        return item.replace(jaxpr=within(item.jaxpr))
    return tuple(map(within, item)) if type(item) is tuple else item


def _equation_on_core(equation: Any, axis_name: str, index: int) -> Any:
    is_index = equation.primitive is parallel.axis_index_p
    if is_index and equation.params["axis_name"] in (axis_name, (axis_name,)):
        literal = core.Literal(np.int32(index), core.ShapedArray((), np.int32))
        return equation.replace(primitive=lax.copy_p, invars=[literal], params={}, effects=set())
    params = {name: _on_core(item, axis_name, index) for name, item in equation.params.items()}
    return equation.replace(params=params)
