"""A program as kernels, with where each value lies: in HBM, in VMEM or in host memory."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from byways.cluster.calibration import VMEM_SHARE
from byways.cluster.chips import Chip
from byways.programs.cost.fusion import Kernel, Plan, fuse
from byways.programs.cost.ir import Op, Program, Tensor
from byways.programs.cost.kinds import FUSIBLE, INDEXING, MATMULS
from byways.programs.cost.memory import Memory, program_memory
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
        return tensor in self._ports or tensor.size_bytes > self.chip.vmem_bytes * VMEM_SHARE

    @cached_property
    def _ports(self) -> frozenset[Tensor]:
        ports = {*self.plan.block.arguments, *self.plan.block.results}
        for op in self.plan.block.ops:  # what a loop only reads is still the program's argument
            if op.kind == "while":
                pairs = zip(op.inputs, op.blocks[1].arguments, strict=True)
                ports |= {inner for outer, inner in pairs if outer in ports}
        return frozenset(ports)

    @cached_property
    def merged_updates(self) -> dict[Kernel, Kernel]:
        """Kernels that only write a value into a stack, each with the producer that it joins.

        XLA's multi-output fusion makes the update a second result of that producer.
        """
        merged = {}
        for plan in self.plan.walk():
            producers: dict[Tensor, int] = {}  # of values in HBM, as positions in the plan
            for index, kernel in enumerate(plan.kernels):
                root = kernel.root
                if not root.outputs or not self.in_hbm(root.outputs[0]):
                    continue
                earlier = [producers[tensor] for tensor in kernel.inputs if tensor in producers]
                if earlier and _only_updates(kernel):
                    merged[kernel] = plan.kernels[max(earlier)]
                elif root.kind in FUSIBLE | MATMULS and not kernel.is_view:
                    producers[root.outputs[0]] = index
        return merged

    @cached_property
    def _updates_by_producer(self) -> dict[Kernel, list[Kernel]]:
        updates = defaultdict(list)
        for update, producer in self.merged_updates.items():
            updates[producer].append(update)
        return dict(updates)

    def work(self, kernel: Kernel) -> Work:
        """The kernel's own work, and that of the updates merged into it."""
        if kernel in self._work:
            return self._work[kernel]

        def is_read_from_hbm(tensor: Tensor) -> bool:
            return self.in_hbm(tensor) and tensor is not kernel.root.outputs[0]

        work = work_of(kernel, self.chip, self.in_hbm)
        for update in self._updates_by_producer.get(kernel, ()):
            extra = work_of(update, self.chip, is_read_from_hbm)
            work = replace(
                work,
                vector_ops=work.vector_ops + extra.vector_ops,
                hbm_bytes=work.hbm_bytes + extra.hbm_bytes,
            )
        self._work[kernel] = work
        return work


def _only_updates(kernel: Kernel) -> bool:
    is_update = kernel.root.kind == "dynamic_update_slice"
    return is_update and all(op.kind in FUSIBLE for op in kernel.ops[:-1])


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
