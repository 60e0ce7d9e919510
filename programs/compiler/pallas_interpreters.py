"""Chooses which of JAX's two interpreters gives a Pallas kernel its values, and lowers it.

The HLO interpreter is plain XLA, and fast. The TPU interpreter models memories, DMAs and semaphores
across devices, and calls back into the script for every load and store.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax._src import callback, config, core
from jax._src.interpreters import mlir
from jax._src.pallas import mpmd
from jax.experimental.pallas import tpu as pltpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from byways.programs.compiler.pallas_branches import MARK, PURE, WITH_CALLBACKS
from byways.programs.compiler.pallas_cores import run_on_cores
from byways.programs.compiler.pallas_dma import local_copies
from byways.programs.cost.ir import describe

_Rule = Callable[..., Any]

# The TPU interpreter gives zeros for these, which would pass for values.
_HARDWARE_RANDOM = frozenset({"prng_seed", "prng_random_bits", "stochastic_round"})


def lower_twice(for_tpu: _Rule, ctx: Any, operands: Sequence[Any], params: dict[str, Any]) -> Any:
    """`for_tpu` is JAX's own rule, so what Mosaic's lowering refuses is still refused."""
    scratch = ir.Module.create()  # the results' types are known only once they are lowered
    with ir.InsertionPoint(scratch.body):
        results = list(for_tpu(ctx, *operands, **params))
    first_branch = mlir.ir_constant(np.int32(0))
    case = stablehlo.CaseOp([result.type for result in results], first_branch, num_branches=2)
    with ir.InsertionPoint(case.regions[0].blocks.append()):
        end = stablehlo.ReturnOp(results)
    for op in list(scratch.body.operations):
        op.move_before(end)
    with ir.InsertionPoint(case.regions[1].blocks.append()):
        mark = _lower_values(for_tpu, ctx, operands, params, list(case.results.types))
    case.attributes[MARK] = ir.StringAttr.get(mark)
    return case.results


def _lower_values(
    rule: _Rule, ctx: Any, operands: Sequence[Any], params: dict[str, Any], types: list[Any]
) -> str:
    """Fills the current block, and returns its mark. A failure matters only if it is to run."""
    block = ir.InsertionPoint.current.block
    jaxprs = params["jaxprs"] if "jaxprs" in params else [params["jaxpr"]]
    equations = [equation for jaxpr in jaxprs for equation in _equations(jaxpr)]
    marks = (
        [WITH_CALLBACKS] if _needs_tpu_interpreter(equations, params) else [PURE, WITH_CALLBACKS]
    )
    problems = []
    if ctx.module_context.lowering_parameters.for_export:
        marks.remove(WITH_CALLBACKS)
        problems = ["an exported module cannot hold callbacks"]
    if any(equation.primitive.name in _HARDWARE_RANDOM for equation in equations):
        marks = []
        problems = ["it uses the TPU's own random number generator"]
    for mark in marks:
        try:
            stablehlo.return_(_interpret(rule, ctx, operands, params, mark))
        except Exception as error:  # the interpreters raise many kinds for what they lack
            problems.append(f"the interpreter ({mark}) raised {describe(error)}")
            for op in reversed(list(block.operations)):
                op.erase()
        else:
            return mark
    stablehlo.return_(mlir.custom_call("AllocateBuffer", result_types=types, operands=[]).results)
    name = jaxprs[0].debug_info.func_src_info
    reason = ", and ".join(problems)
    return f"the Pallas kernel {name} has no values on CPUs: {reason}; run with --shapes-only"


def _interpret(
    rule: _Rule, ctx: Any, operands: Sequence[Any], params: dict[str, Any], mark: str
) -> list[Any]:
    interpret: Any = True
    tokens = mlir.TokenSet()
    if mark == WITH_CALLBACKS:
        # A TPU reads whatever lies past a buffer's end, and kernels mask it afterwards.
        interpret = pltpu.InterpretParams(out_of_bounds_reads="uninitialized")
        tokens = mlir.TokenSet.create([callback._OrderedIOEffect])
    is_on_cores = "jaxprs" in params  # from `pl.kernel` or `core_map`
    if is_on_cores:
        rule = mlir.lower_fun(run_on_cores) if mark == PURE else mpmd._mpmd_map_fallback_lowering
    if mark == PURE or not is_on_cores:  # that fallback finds its blocks' memory spaces in these
        ctx = ctx.replace(avals_in=[_plain(aval) for aval in ctx.avals_in])
    inner = ctx.replace(tokens_in=tokens, tokens_out=None)
    # JAX has checked the kernel's varying axes, and the interpreters' own loops would fail that.
    with (
        config._check_vma(new_val=False),
        local_copies() if mark == PURE else contextlib.nullcontext(),
    ):
        return list(rule(inner, *operands, **{**params, "interpret": interpret}))


def _plain(aval: Any) -> Any:
    """Without the memory space and the varying axes, on which values do not depend."""
    return core.ShapedArray(aval.shape, aval.dtype) if isinstance(aval, core.ShapedArray) else aval


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _needs_tpu_interpreter(equations: list[Any], params: dict[str, Any]) -> bool:
    """Whether the HLO interpreter might accept the kernel, and give other values than a TPU.

    It runs devices in lockstep and cores in turn, gives an aliased input its own copy, and does not
    count what DMAs signal.
    """
    names = {equation.primitive.name for equation in equations}
    return (
        "get_barrier_semaphore" in names
        or any(map(_is_remote, equations))
        or {"dma_start", "semaphore_read"} <= names
        or ("dma_start" in names and "jaxpr" in params and bool(params["input_output_aliases"]))
    )


def _is_remote(equation: Any) -> bool:
    """Both primitives have the target device among their operands, or None."""
    if equation.primitive.name == "semaphore_signal":
        *_, device, core_index = equation.params["args_tree"].unflatten(equation.invars)
        return device is not None or core_index is not None
    if equation.primitive.name == "dma_start":
        return equation.params["tree"].unflatten(equation.invars)[-1] is not None
    return False
