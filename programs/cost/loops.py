"""Works out how many times a loop runs: from the program alone, or from a real run's counts."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from byways.cluster.calibration import SCALAR_BYTES
from byways.programs.cost.ir import Block, Op, Tensor

Known = Mapping[Tensor, int]  # integer scalars whose values are known, beyond plain constants

# What each comparison becomes when its operands swap.
_FLIPPED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "NE": "NE"}


@dataclass(frozen=True)
class Trips:
    """How many times a loop runs, as far as the program alone tells."""

    count: int | None  # None if nothing bounds it
    exact: bool  # if not, data may end it sooner


def _value_of(tensor: Tensor, known: Known) -> int | None:
    return known.get(tensor, tensor.constant)


def _fold(op: Op, known: Known) -> int | None:
    """The value of `op`'s result, if it is simple arithmetic on known integers."""
    values = [_value_of(tensor, known) for tensor in op.inputs]
    match op.kind, values:
        case "convert" | "view", [int(a)] if "int" in op.outputs[0].dtype:
            return a
        case "add", [int(a), int(b)]:
            return a + b
        case "subtract", [int(a), int(b)]:
            return a - b
        case "multiply", [int(a), int(b)]:
            return a * b
    return None


def fold_all(ops: Iterable[Op], known: Known) -> Known:
    """`known`, with the values that `ops` compute from it."""
    folded = dict(known)
    for op in ops:
        if (value := _fold(op, folded)) is not None:
            folded[op.outputs[0]] = value
    return folded


def invariants(loop: Op, known: Known) -> Known:
    """`known`, with the known values that `loop` carries unchanged or computes afresh."""
    condition, body = loop.blocks
    inside = dict(known)
    for start, argument, result in zip(loop.inputs, body.arguments, body.results, strict=True):
        if result is argument and (value := _value_of(start, known)) is not None:
            inside[argument] = value
    return fold_all((*condition.ops, *body.ops), inside)


def trips(loop: Op, known: Known) -> Trips:
    """Finds counters that step towards a known limit among the loop's conditions."""
    condition = loop.blocks[0]
    inside = invariants(loop, known)
    counts = [_count(loop, test, known, inside) for test in _tests(condition, condition.results[0])]
    bounds = [count for count in counts if count is not None]
    return Trips(count=min(bounds, default=None), exact=len(bounds) == len(counts))


def data_dependent(block: Block, outer: Known) -> Iterator[Op]:
    """The loops and conditionals whose cost the program alone does not tell."""
    known = fold_all(block.ops, outer)
    for op in block.ops:
        if op.kind == "while":
            if not trips(op, known).exact:
                yield op
        elif any(map(_does_work, op.blocks)):
            yield op
        for inner in op.blocks:
            yield from data_dependent(inner, invariants(op, known) if op.kind == "while" else known)


def _does_work(block: Block) -> bool:
    return any(tensor.size_bytes > SCALAR_BYTES for op in block.walk() for tensor in op.outputs)


def counted(op: Op, counts: Mapping[int, int]) -> tuple[float, ...]:
    """A loop's mean trips, or each branch's share of the turns. See `compiler.counters`.

    With no counts, a loop makes one trip and all branches are as likely.
    """
    own = [counts.get(op.attributes["counter"] + index, 1) for index in range(len(op.blocks))]
    if op.kind == "while":
        entries, total_trips = own
        return (total_trips / max(entries, 1),)
    return tuple(turns / max(sum(own), 1) for turns in own)


def _producer(block: Block, tensor: Tensor) -> Op | None:
    return next((op for op in block.ops if tensor in op.outputs), None)


def _unconverted(block: Block, tensor: Tensor) -> Tensor:
    op = _producer(block, tensor)
    return _unconverted(block, op.inputs[0]) if op and op.kind == "convert" else tensor


def _tests(block: Block, predicate: Tensor) -> list[Op | None]:
    """The operations that `predicate` is the conjunction of."""
    op = _producer(block, _unconverted(block, predicate))
    if op is not None and op.kind == "and":
        return [test for operand in op.inputs for test in _tests(block, operand)]
    if op is not None and op.attributes.get("direction") == "NE" and op.inputs[0].dtype == "bool":
        return [*_tests(block, op.inputs[0]), None]  # how JAX makes a weak boolean strong: `!= 0`
    return [op]


def _count(loop: Op, test: Op | None, known: Known, inside: Known) -> int | None:
    """The trips until `test` fails, if it compares a counter with a known limit."""
    condition, body = loop.blocks
    if test is None or test.kind != "compare" or test.attributes["direction"] not in _FLIPPED:
        return None
    counter, bound = test.inputs
    direction = test.attributes["direction"]
    if _value_of(counter, inside) is not None:
        counter, bound = bound, counter
        direction = _FLIPPED[direction]
    counter = _unconverted(condition, counter)
    if counter not in condition.arguments:
        return None
    index = condition.arguments.index(counter)
    start = _value_of(loop.inputs[index], known)
    limit = _value_of(bound, inside)
    step = _step(body, index, inside)
    if start is None or limit is None or not step:
        return None
    steps_away = step < 0 if direction in ("LT", "LE") else step > 0
    if direction != "NE" and steps_away:
        return None
    limit += {"LE": 1, "GE": -1}.get(direction, 0)
    return max(0, -((start - limit) // step))


def _step(body: Block, index: int, inside: Known) -> int | None:
    """What each trip adds to the carried value at `index`, if that is a known amount."""
    op = _producer(body, _unconverted(body, body.results[index]))
    if op is None or op.kind not in ("add", "subtract"):
        return None
    left, right = (_unconverted(body, tensor) for tensor in op.inputs)
    if op.kind == "add" and right is body.arguments[index]:
        left, right = right, left
    step = _value_of(right, inside)
    if step is None or left is not body.arguments[index]:
        return None
    return step if op.kind == "add" else -step
