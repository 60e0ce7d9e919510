"""A program as kernels, with where each value lies."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from byways.cluster.chips import Chip
from byways.programs.cost.fusion import Kernel, Plan, fuse
from byways.programs.cost.ir import Program, Tensor
from byways.programs.cost.kinds import FUSIBLE, MATMULS
from byways.programs.cost.memory import Memory, program_memory
from byways.programs.cost.offload import tensors_on_host
from byways.programs.cost.simplify import simplify
from byways.programs.cost.work import Work, work_of

VMEM_SHARE = 0.25  # assumed: the most of VMEM that one value may keep between kernels


@dataclass(frozen=True)
class Fused:
    """What a program's price depends on besides a chip's rates. Making it is the slow part."""

    program: Program
    chip: Chip
    _work: dict[Kernel, Work] = field(default_factory=dict)

    @cached_property
    def plan(self) -> Plan:
        return fuse(simplify(self.program.body))

    @cached_property
    def on_host(self) -> frozenset[Tensor]:
        return tensors_on_host(self.program, self.plan.block)

    @cached_property
    def memory(self) -> Memory:
        return program_memory(self.program, self.plan, self.in_hbm)

    @cached_property
    def _ports(self) -> frozenset[Tensor]:
        ports = {*self.plan.block.arguments, *self.plan.block.results}
        for op in self.plan.block.ops:  # what a loop only reads is still the program's argument
            if op.kind == "while":
                pairs = zip(op.inputs, op.blocks[1].arguments, strict=True)
                ports |= {inner for outer, inner in pairs if outer in ports}
        return frozenset(ports)

    def in_hbm(self, tensor: Tensor) -> bool:
        small = tensor.size_bytes <= self.chip.vmem_bytes * VMEM_SHARE
        return tensor not in self.on_host and (tensor in self._ports or not small)

    @cached_property
    def riders(self) -> dict[Kernel, Kernel]:
        """Kernels that only stack a value, each with the one that writes it as a second result."""
        found, plans = {}, [self.plan]
        for plan in plans:
            makers: dict[Tensor, tuple[int, Kernel]] = {}
            for index, kernel in enumerate(plan.kernels):
                plans += kernel.plans
                root, made = kernel.root, [makers[t] for t in kernel.inputs if t in makers]
                stacks = root.kind == "dynamic_update_slice" and self.in_hbm(root.outputs[0])
                if stacks and made and all(op.kind in FUSIBLE for op in kernel.ops[:-1]):
                    found[kernel] = max(made, key=lambda maker: maker[0])[1]
                elif (
                    root.kind in FUSIBLE | MATMULS
                    and not kernel.is_view
                    and self.in_hbm(root.outputs[0])
                ):
                    makers[root.outputs[0]] = index, kernel
        return found

    def work(self, kernel: Kernel) -> Work:
        if kernel not in self._work:
            work, result = work_of(kernel, self.chip, self.in_hbm), kernel.root.outputs[:1]
            for rider in (rider for rider, host in self.riders.items() if host is kernel):
                extra = work_of(rider, self.chip, lambda t: self.in_hbm(t) and t not in result)
                vector_ops, hbm_bytes = (
                    work.vector_ops + extra.vector_ops,
                    work.hbm_bytes + extra.hbm_bytes,
                )
                work = replace(work, vector_ops=vector_ops, hbm_bytes=hbm_bytes)
            self._work[kernel] = work
        return self._work[kernel]
