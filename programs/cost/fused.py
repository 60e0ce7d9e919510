"""A program as kernels, with where each value lies: in HBM, in VMEM or in host memory."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from byways.cluster.calibration import (
    RESIDENT_SHARE,
    TWO_CORE_RESIDENT_BYTES,
    VECTOR_SERIAL_SHARE,
    VMEM_OPS_PER_BYTE,
)
from byways.cluster.chips import Chip
from byways.programs.cost.fusion import Kernel, Plan, fuse
from byways.programs.cost.ir import Op, Program, Tensor
from byways.programs.cost.kinds import HAND_SCHEDULED, INDEXING, UPDATES
from byways.programs.cost.layouts import copied_bytes
from byways.programs.cost.memory import Memory, program_memory
from byways.programs.cost.multi_output import merges
from byways.programs.cost.simplify import simplify
from byways.programs.cost.work import Work, work_of


@dataclass(frozen=True)
class Fused:
    """All that a program's price depends on besides a chip's rates.

    Making it is the slow part of pricing, so a fit makes it once and prices it many times.
    """

    program: Program
    chip: Chip
    _work: dict[Kernel, Work] = field(default_factory=dict)

    @cached_property
    def plan(self) -> Plan:
        return fuse(simplify(self.program.body))

    @cached_property
    def memory(self) -> Memory:
        return program_memory(self.program, self.plan, self.chip, self.on_host)

    @cached_property
    def on_host(self) -> frozenset[Tensor]:
        """A value stays in host memory as it is sliced, stacked or carried round a loop."""
        ops = list(self.plan.block.walk())
        found = {port.tensor for port in self.program.arguments if not port.on_device}
        found |= {op.outputs[0] for op in ops if op.kind == "to_host"}
        while True:
            count = len(found)
            for op in ops:
                if op.kind in INDEXING and op.inputs and op.inputs[0] in found:
                    found.update(op.outputs)
                for tensors in _in_one_memory(op):
                    if not found.isdisjoint(tensors):
                        found.update(tensors)
            if len(found) == count:
                return frozenset(found)

    def in_hbm(self, tensor: Tensor) -> bool:
        """Small values stay in VMEM, unless they are the program's arguments or results."""
        if tensor in self.on_host:
            return False
        return tensor in self._ports or tensor.size_bytes > self._resident_bytes

    @cached_property
    def _resident_bytes(self) -> float:
        if self.chip.is_megacore:
            return TWO_CORE_RESIDENT_BYTES
        return self.chip.vmem_bytes * RESIDENT_SHARE

    @cached_property
    def _ports(self) -> frozenset[Tensor]:
        ports = {*self.plan.block.arguments, *self.plan.block.results}
        for op in self.plan.block.ops:  # what a loop only reads is still the program's argument
            if op.kind == "while":
                pairs = zip(op.inputs, op.blocks[1].arguments, strict=True)
                ports |= {inner for outer, inner in pairs if outer in ports}
        return frozenset(ports)

    @cached_property
    def _fixed_layouts(self) -> frozenset[Tensor]:
        gathered = (op.outputs[0] for op in self.plan.block.walk() if op.kind == "gather")
        ports = (*self.plan.block.arguments, *self.plan.block.results)
        return frozenset(filter(self.in_hbm, (*ports, *gathered)))

    @cached_property
    def merged_updates(self) -> dict[Kernel, Kernel]:
        """Kernels that XLA's multi-output fusion makes a second result of another, with that one.

        They write a value into a stack, or reduce it, as the other makes or reads it.
        """
        plans = self.plan.walk()
        return {kernel: host for plan in plans for kernel, host in merges(plan, self.in_hbm)}

    @cached_property
    def _merged_by_host(self) -> dict[Kernel, list[Kernel]]:
        by_host = defaultdict(list)
        for kernel, host in self.merged_updates.items():
            by_host[host].append(kernel)
        return dict(by_host)

    def work(self, kernel: Kernel) -> Work:
        """The kernel's own work, that of the kernels merged into it, and its changes of layout."""
        if kernel in self._work:
            return self._work[kernel]

        def is_read_from_hbm(tensor: Tensor) -> bool:
            is_at_hand = tensor is kernel.root.outputs[0] or tensor in kernel.inputs
            return self.in_hbm(tensor) and not is_at_hand

        work = work_of(kernel, self.chip, self.in_hbm)
        for other in self._merged_by_host.get(kernel, ()):
            extra = work_of(other, self.chip, is_read_from_hbm)
            work = replace(
                work,
                vector_ops=work.vector_ops + extra.vector_ops,
                hbm_bytes=work.hbm_bytes + extra.hbm_bytes,
            )
        moved_bytes = 2 * copied_bytes(kernel, self._fixed_layouts)  # read, and written
        self._work[kernel] = replace(
            work,
            vector_ops=self._exposed_vector_ops(kernel, work.vector_ops),
            hbm_bytes=work.hbm_bytes + moved_bytes,
            exposed_bytes=work.exposed_bytes + moved_bytes,
        )
        return self._work[kernel]

    def _exposed_vector_ops(self, kernel: Kernel, arithmetic_ops: float) -> float:
        """A body written by hand keeps values in registers, and overlaps them with its matmuls."""
        if any(HAND_SCHEDULED in op.attributes for op in kernel.ops):
            return arithmetic_ops * VECTOR_SERIAL_SHARE
        return arithmetic_ops + self._vmem_bytes(kernel) * VMEM_OPS_PER_BYTE

    def _vmem_bytes(self, kernel: Kernel) -> float:
        """What a kernel of the vector unit alone loads and stores, of values that rest in VMEM."""
        root = kernel.root
        if kernel.matmul is not None or root.kind in UPDATES | {"custom_call"}:
            return 0
        values = (tensor for tensor in (*kernel.inputs, *root.outputs) if not self.in_hbm(tensor))
        return sum(tensor.size_bytes * kernel.shares[tensor] for tensor in values)


def _in_one_memory(op: Op) -> Iterator[tuple[Tensor, ...]]:
    """The groups of `op`'s values that must all lie on the host, or all on the device."""
    if op.kind == "while":
        condition, body = op.blocks
        carried = (op.inputs, op.outputs, condition.arguments, body.arguments, body.results)
        yield from zip(*carried, strict=True)
    elif op.kind == "dynamic_update_slice":
        yield (*op.inputs[:2], *op.outputs)
    elif op.kind == "optimization_barrier":
        yield from zip(op.inputs, op.outputs, strict=True)
