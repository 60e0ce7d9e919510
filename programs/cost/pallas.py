"""A Pallas kernel as plain data: its grid, its blocks, and the scalar program that steers it.

`compiler.mosaic` reads one, `pallas_steps` follows it over its grid, and `pallas_time` prices that.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from byways.programs.cost.mxu import Matmul
from byways.programs.dtypes import size_bytes
from byways.programs.tiling import Shape


@dataclass(frozen=True, kw_only=True)
class KernelBuffer:
    """A block of an operand, or scratch, that a Pallas kernel keeps in VMEM."""

    dtype: str
    shape: Shape
    copies: int  # two, if the next block is fetched while this one is in use

    @property
    def size_bytes(self) -> int:
        return self.copies * size_bytes(self.dtype, self.shape)


@dataclass(kw_only=True)
class VectorWork:
    """The work of a stretch of code with no branch. Amounts are in vector registers."""

    matmuls: tuple[Matmul, ...] = ()
    arithmetic: float = 0
    transcendentals: float = 0
    loads: float = 0
    stores: float = 0
    shuffles: float = 0  # across lanes: transposes, rotations and reductions


@dataclass(frozen=True, kw_only=True)
class Copy:
    """The start of a DMA in a kernel's body, or a wait for one.

    Bytes count at the wait. A kernel may start a copy in several places, but waits for it in one.
    """

    waited_bytes: int = 0
    is_exposed: bool = False  # the wait follows the start, with no matmul or branch between them
    array: int | None = None  # the number of the array in HBM that it starts to read
    array_bytes: int = 0  # of all of that array
    is_remote: bool = False


@dataclass(frozen=True, kw_only=True)
class Instruction:
    """A scalar operation, a branch, a loop or a DMA. Values go by number."""

    name: str  # Mosaic's
    operands: tuple[int, ...] = ()
    results: tuple[int, ...] = ()
    predicate: int = 0  # of a comparison
    regions: tuple["Region", ...] = ()
    copy: Copy | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Region:
    """A function, a branch or a loop's body. `work` leaves out that of the regions within it."""

    arguments: tuple[int, ...]
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]
    work: VectorWork
    constants: Mapping[int, int] = field(default_factory=dict)  # a function has all of its own

    def walk(self) -> Iterator[Instruction]:
        for instruction in self.instructions:
            yield instruction
            for region in instruction.regions:
                yield from region.walk()


@dataclass(frozen=True, kw_only=True)
class Window:
    """The block of an operand that Pallas moves between HBM and VMEM when its index changes."""

    size_bytes: int
    index_map: Region | None  # None for a whole array
    is_output: bool
    is_pipelined: bool  # if not, the body waits for it


@dataclass(frozen=True, kw_only=True, eq=False)
class PallasKernel:
    """A Pallas kernel, as the TPU compiler gets it."""

    name: str
    grid: tuple[int | None, ...]  # None where the program computes the size
    parallel_axes: tuple[int, ...]  # of the grid, which a chip's cores may share
    vmem_buffers: tuple[KernelBuffer, ...]
    windows: tuple[Window, ...]
    tables: tuple[int, ...]  # which of the body's operands are whole integer arrays in SMEM
    body: Region  # it takes the grid's indices, and then the operands
