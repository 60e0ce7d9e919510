"""The integer arithmetic of a kernel's scalar unit, for many steps of its grid at once."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from byways.programs.cost.pallas import Instruction


class Scalar(NamedTuple):
    """An integer: one for all steps, or an array with one for each.

    If it is data, `value` only stands in for it, and changes between steps when it might.
    """

    value: Any
    is_data: bool = False
    may_hold: Any = True  # for a condition on data: false in the steps where it cannot hold


class Table(NamedTuple):
    """An integer array in SMEM."""

    shape: tuple[int, ...]
    values: NDArray[np.int64] | None  # None for data


DATA = Scalar(0, is_data=True)


def _divide(a: Any, b: Any) -> Any:
    """Rounds towards zero. Steps that do not reach a division may have any divisor."""
    b = b + (b == 0)
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0)))


def _remainder(a: Any, b: Any) -> Any:
    return a - _divide(a, b) * b


def _select(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(condition, np.ndarray):
        return np.where(condition, a, b)
    return a if condition else b


def _unchanged(a: Any) -> Any:
    return a


_ORDERS = (operator.lt, operator.le, operator.gt, operator.ge)
_COMPARISONS = (operator.eq, operator.ne, *_ORDERS, *_ORDERS)  # signed, and then unsigned
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divsi": _divide,
    "arith.divui": _divide,
    "arith.remsi": _remainder,
    "arith.remui": _remainder,
    "arith.floordivsi": lambda a, b: a // (b + (b == 0)),
    "arith.ceildivsi": lambda a, b: -(-a // (b + (b == 0))),
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": np.right_shift,
    "arith.maxsi": np.maximum,
    "arith.maxui": np.maximum,
    "arith.minsi": np.minimum,
    "arith.minui": np.minimum,
    "math.absi": abs,
    "arith.select": _select,
    "arith.extui": lambda a: a * 1,  # NumPy would add booleans as `or`
    "arith.extsi": _unchanged,
    "arith.trunci": _unchanged,
    "arith.index_cast": _unchanged,
    "tpu.assume_multiple": _unchanged,
}


def compute(instruction: Instruction, operands: Sequence[Scalar]) -> Scalar:
    name = instruction.name
    function = _COMPARISONS[instruction.predicate] if name == "arith.cmpi" else _FUNCTIONS.get(name)
    if function is None:
        return DATA
    value = function(*[operand.value for operand in operands])
    is_data = any(operand.is_data for operand in operands)
    if not is_data:
        return Scalar(value)
    return Scalar(value, is_data=True, may_hold=_may_hold(instruction, operands))


def _may_hold(instruction: Instruction, operands: Sequence[Scalar]) -> Any:
    """Where a result that depends on data may be other than zero."""
    bounds = [each.may_hold if each.is_data else each.value != 0 for each in operands]
    if instruction.name == "arith.andi":
        return bounds[0] & bounds[1]
    if instruction.name == "arith.extui":
        return bounds[0]
    if instruction.name == "arith.cmpi" and _COMPARISONS[instruction.predicate] is operator.ne:
        return bounds[0] | bounds[1]
    return True


def load(table: Table | None, indices: Sequence[Scalar]) -> Scalar:
    """Where the table is data, its entries are taken to differ."""
    if table is None:
        return DATA
    position = 0
    for index, size in zip(indices, table.shape, strict=False):
        position = position * size + index.value
    if table.values is None:
        return Scalar(position, is_data=True)
    value = table.values.take(position, mode="clip")
    is_data = any(index.is_data for index in indices)
    return Scalar(value if isinstance(value, np.ndarray) else int(value), is_data)
