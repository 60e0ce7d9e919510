"""Reads a Mosaic function: scalar operations one by one, and vector operations as amounts."""

import math
import re
from dataclasses import replace
from typing import Any

from jaxlib.mlir import ir

from byways.cluster.chips import LANES, SUBLANES
from byways.programs.cost.mxu import Matmul
from byways.programs.cost.pallas import Copy, Instruction, Region, VectorWork
from byways.programs.dtypes import bits, dtype_name, size_bytes

_DIALECT = "stable_mosaic."
_IN_HBM = re.compile(r"memory_space<(any|hbm)\b")
_DIMENSION_LIST = re.compile(r"\[([\d, ]*)\]")
_FULL_PRECISION_PASSES = 6

_CONTROL = ("scf.if", "scf.for", "scf.while", "tpu.region")
_LOADS = ("vector.load", "tpu.load", "tpu.vector_load", "tpu.strided_load")
_STORES = ("vector.store", "tpu.store", "tpu.vector_store", "tpu.strided_store")
_SHUFFLES = (
    "tpu.transpose",
    "vector.transpose",
    "tpu.rotate",
    "tpu.dynamic_rotate",
    "tpu.dynamic_gather",
)
_REDUCTIONS = ("vector.multi_reduction", "tpu.reduce_index")
_DIVISIONS = ("arith.divf", "tpu.reciprocal")
_SIMPLE_MATH = ("math.absf", "math.absi", "math.ceil", "math.floor", "math.round", "math.roundeven")
_ARITHMETIC = ("arith.", "math.", "tpu.prng_random_bits", "tpu.fptosi", "tpu.sitofp", "tpu.truncf")


def is_in_hbm(memref: Any) -> bool:
    return _IN_HBM.search(str(memref)) is not None


def bytes_of(memref: Any) -> int:
    if "semaphore" in str(memref):
        return 0
    return size_bytes(_dtype(memref), tuple(memref.shape))


def read_function(function: Any) -> Region:
    reader = _FunctionReader()
    return replace(reader.region(function.regions[0]), constants=reader.constants)


class _FunctionReader:
    """Numbers the values of one function as it reads it."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}
        self._just_started: set[tuple[Any, ...]] = set()  # the semaphores of DMAs
        self.constants: dict[int, int] = {}

    def region(self, region: Any) -> Region:
        work = VectorWork()
        if len(region.blocks) == 0:  # a missing `else`
            return Region(arguments=(), instructions=(), results=(), work=work)
        block = region.blocks[0]
        *body, terminator = (view.operation for view in block.operations)
        instructions = []
        for op in body:
            name = op.name.removeprefix(_DIALECT)
            if name == "tpu.matmul" or name in _CONTROL:
                self._just_started.clear()
            if name not in _CONTROL and any(map(_is_vector, (*op.results, *op.operands))):
                _add_vector_work(work, name, op)
            elif instruction := self._instruction(name, op):
                instructions.append(instruction)
        self._just_started.clear()
        results = self._numbered(terminator.operands)
        return Region(
            arguments=self._numbered(block.arguments),
            instructions=_needed(instructions, results),
            results=results,
            work=work,
        )

    def _numbered(self, values: Any) -> tuple[int, ...]:
        return tuple(self._numbers.setdefault(value, len(self._numbers)) for value in values)

    def _semaphores(self, dma: Any) -> list[tuple[Any, ...]]:
        """Each as its array and indices, so that two mentions of the same one are equal."""
        found = []
        for semaphore in (value for value in dma.operands if "semaphore" in str(value.type)):
            *parts, array = _views(semaphore)
            indices = [index for part in parts for index in list(part.owner.operands)[1:]]
            numbers = self._numbered(indices)
            found.append((array, *(self.constants.get(n, f"value {n}") for n in numbers)))
        return found

    def _wait(self, dma: Any) -> Copy:
        return Copy(
            waited_bytes=min(map(_most_bytes, _ends(dma))),
            is_exposed=not self._just_started.isdisjoint(self._semaphores(dma)),
        )

    def _start(self, dma: Any) -> Copy:
        semaphores = self._semaphores(dma)
        self._just_started.update(semaphores)
        copy = Copy(is_remote=len(semaphores) > 1)
        array = _views(_ends(dma)[0])[-1]
        if not is_in_hbm(array.type):
            return copy
        return replace(copy, array=self._numbered([array])[0], array_bytes=bytes_of(array.type))

    def _instruction(self, name: str, op: Any) -> Instruction | None:
        if name == "tpu.enqueue_dma":
            return Instruction(name=name, copy=self._start(op))
        if name.startswith("tpu.wait_dma"):
            return Instruction(name=name, copy=self._wait(op))
        if name not in _CONTROL and not (op.results and _is_integer(op.results[0])):
            return None
        if name == "arith.constant":
            (number,) = self._numbered(op.results)
            self.constants[number] = int(op.attributes["value"].value)
            return None
        return Instruction(
            name=name,
            operands=self._numbered(op.operands),
            results=self._numbered(op.results),
            predicate=op.attributes["predicate"].value if name == "arith.cmpi" else 0,
            regions=tuple(map(self.region, op.regions)),
        )


def _needed(instructions: list[Instruction], results: tuple[int, ...]) -> tuple[Instruction, ...]:
    """Leaves out the arithmetic that steers nothing, such as that of addresses."""
    used = set(results)
    needed = []
    for instruction in reversed(instructions):
        if instruction.regions or instruction.copy or not used.isdisjoint(instruction.results):
            needed.append(instruction)
            used.update(instruction.operands)
            for region in instruction.regions:
                used.update(region.results, *(inner.operands for inner in region.walk()))
                used.update(*(part.results for inner in region.walk() for part in inner.regions))
    return tuple(reversed(needed))


def _is_vector(value: Any) -> bool:
    return isinstance(value.type, ir.VectorType)


def _is_integer(value: Any) -> bool:
    return isinstance(value.type, ir.IntegerType | ir.IndexType)


def _dtype(type_: Any) -> str:
    return dtype_name(str(type_.element_type))


def _views(memref: Any) -> list[Any]:
    """A reference, then the one that it is a part of, and so on."""
    views = [memref]
    while not isinstance(owner := views[-1].owner, ir.Block) and len(owner.operands):
        views.append(owner.operands[0])
    return [view for view in views if isinstance(view.type, ir.MemRefType)]


def _most_bytes(memref: Any) -> int:
    """A slice whose size is data counts as all of the dimension that it is cut from."""
    shape = list(memref.type.shape)
    for view in _views(memref)[1:] if min(shape, default=0) < 0 else ():
        for axis, size in enumerate(reversed(view.type.shape[-len(shape) :]), start=1):
            if shape[-axis] < 0:
                shape[-axis] = size
    return size_bytes(_dtype(memref.type), tuple(max(size, 1) for size in shape))


def _ends(dma: Any) -> list[Any]:
    """Its source and its target. Some waits name only the target."""
    references = [value for value in dma.operands if isinstance(value.type, ir.MemRefType)]
    return [value for value in references if "semaphore" not in str(value.type)]


def _registers(type_: Any) -> float:
    """How many vector registers a value fills. Narrow types share one, but masks do not."""
    shape: list[int] = [1, 1, *type_.shape]
    *major, rows, columns = shape
    width = 32 if str(type_.element_type) in ("i1", "index") else bits(_dtype(type_))
    return math.prod(major) * math.ceil(rows * width / 32 / SUBLANES) * math.ceil(columns / LANES)


def _add_vector_work(work: VectorWork, name: str, op: Any) -> None:
    """Broadcasts, slices and changes of shape only rename registers."""
    if op.results and not any(True for result in op.results for _ in result.uses):
        return
    registers = max(_registers(v.type) for v in (*op.results, *op.operands) if _is_vector(v))
    if name == "tpu.matmul":
        work.matmuls += (_matmul(op),)
    elif name in _LOADS:
        work.loads += registers
    elif name in _STORES:
        work.stores += registers
    elif name in _SHUFFLES:
        work.shuffles += registers
    elif name in _REDUCTIONS:
        work.arithmetic += registers
        shape = op.operands[0].type.shape
        if "reduction_dims" in op.attributes and len(shape) - 1 in op.attributes["reduction_dims"]:
            work.shuffles += registers / math.ceil(shape[-1] / LANES)
    elif name in _DIVISIONS or (name.startswith("math.") and name not in _SIMPLE_MATH):
        work.transcendentals += registers
    elif name.startswith(_ARITHMETIC) and name not in ("arith.constant", "arith.bitcast"):
        work.arithmetic += registers


def _matmul(op: Any) -> Matmul:
    lhs, rhs = (operand.type for operand in op.operands[:2])
    lists = _DIMENSION_LIST.findall(str(op.attributes["dimension_numbers"]))
    sizes = [
        math.prod(lhs.shape[int(axis)] for axis in re.findall(r"\d+", lists[position]))
        for position in (0, 2, 5)  # those of the left side: contracting, free and batch
    ]
    depth, rows, batch = sizes
    is_precise = "precision" in op.attributes and "fp32" in str(op.attributes["precision"])
    return Matmul(
        batch=batch,
        rows=rows,
        depth=depth,
        columns=math.prod(rhs.shape) // (batch * depth),
        dtype=max(_dtype(lhs), _dtype(rhs), key=bits),
        passes=_FULL_PRECISION_PASSES if is_precise else 1,
    )
