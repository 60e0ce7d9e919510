"""What a block saves by doing things at the same time."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace

from byways.programs.cost.fusion import Plan
from byways.programs.cost.ir import Tensor
from byways.programs.cost.schedule import CORE, Task, play


@dataclass(frozen=True)
class Step:
    """A kernel passes through one or more queues in turn."""

    queue: Hashable | None
    seconds: float = 0
    medium: str = ""
    prefetch_seconds: float = 0  # what it saves if its small reads are made ahead of time
    spare_seconds: float = 0  # for which it leaves HBM idle


def prefetch(steps: list[list[Step]], trips: int, limit_seconds: float) -> float:
    """Shortens kernels whose reads fit in earlier kernels' spare HBM time. Returns the saving."""
    credit = total = 0.0
    for final in (False, True)[trips == 1 :]:  # in a loop, the previous trip leaves credit too
        for parts in steps:
            step = parts[0]
            saved = min(credit, step.prefetch_seconds)
            credit = min(max(credit + step.spare_seconds - 2 * saved, 0), limit_seconds)
            if final and saved:
                total += saved
                left = step.prefetch_seconds - saved
                parts[0] = replace(step, seconds=step.seconds - saved, prefetch_seconds=left)
    return total


def waits_of(
    plan: Plan, steps: list[list[Step]], trips: int, limit_seconds: float
) -> dict[str, float]:
    """The core's idle seconds by medium. A loop's transfers overlap the neighbouring trips."""
    waits: dict[str, float] = defaultdict(float)
    # Each trip after the third costs what the third adds.
    for played, times in [(trips, 1)] if trips <= 3 else [(3, trips - 2), (2, 3 - trips)]:
        for medium, seconds in play(_tasks(plan, steps, played), limit_seconds).items():
            waits[medium] += seconds * times
    # What one medium seems to win is only a wait that the extra trip blamed on another.
    net, lost = sum(waits.values()), sum(max(seconds, 0) for seconds in waits.values())
    return {m: max(seconds, 0) * max(net, 0) / lost for m, seconds in waits.items() if lost}


def _tasks(plan: Plan, steps: list[list[Step]], trips: int) -> list[Task]:
    block, tasks = plan.block, list[Task]()
    pairs = list(zip(plan.kernels, steps, strict=True))
    sent: set[Tensor] = set()
    for kernel, parts in reversed(pairs):
        if parts[0].queue != CORE and (parts[0].queue or not sent.isdisjoint(kernel.root.outputs)):
            sent.update(kernel.inputs)
    makers: dict[Tensor, int] = {}
    for _ in range(trips):
        for kernel, parts in pairs:
            after = tuple({makers[tensor] for tensor in kernel.inputs if tensor in makers})
            urgent = len(parts) > 1 or not sent.isdisjoint(kernel.root.outputs)
            for step in parts:
                first = urgent and step.queue == CORE
                tasks.append(
                    Task(step.queue, step.seconds, after, step.medium, step.prefetch_seconds, first)
                )
                after = (len(tasks) - 1,)
            makers.update(dict.fromkeys(kernel.root.outputs, len(tasks) - 1))
        carried = zip(block.arguments, block.results, strict=False)
        makers = {argument: makers[result] for argument, result in carried if result in makers}
    return tasks
