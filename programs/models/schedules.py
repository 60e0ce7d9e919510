"""Pipeline schedules, as data. Importing this loads no JAX.

The model is cut into chunks, and chunk c runs on stage c modulo the number of stages.
"""

from collections import deque
from typing import Literal, NamedTuple

from byways.cluster.errors import ConfigError


class Task(NamedTuple):
    direction: Literal["forward", "backward"]
    chunk: int
    microbatch: int


Schedule = list[list[Task]]  # each stage's tasks, in order


def gpipe(stages: int, microbatches: int) -> Schedule:
    """All forward passes, then all backward ones (arXiv 1811.06965)."""
    return [_alternate(stage, stages, microbatches, 1, microbatches) for stage in range(stages)]


def one_f_one_b(stages: int, microbatches: int) -> Schedule:
    """The same bubble, but a stage holds at most `stages` microbatches (arXiv 2104.04473)."""
    return [_alternate(s, stages, microbatches, 1, stages - s - 1) for s in range(stages)]


def interleaved(stages: int, microbatches: int, chunks_each: int = 2) -> Schedule:
    """1F1B with several chunks on each stage, which divides the bubble by that number."""
    if microbatches % stages:
        raise ConfigError(
            f"interleaving needs a multiple of the {stages} stages as microbatches, and there are "
            f"{microbatches}; valid is {-(-microbatches // stages) * stages}"
        )
    lead = (chunks_each - 1) * stages
    return [
        _alternate(stage, stages, microbatches, chunks_each, lead + 2 * (stages - stage - 1))
        for stage in range(stages)
    ]


SCHEDULES = {"gpipe": gpipe, "1f1b": one_f_one_b, "interleaved": interleaved}


def _alternate(stage: int, stages: int, microbatches: int, each: int, warm_up: int) -> list[Task]:
    """After `warm_up` forward passes, forward and backward ones take turns."""
    forward, backward = deque[Task](), deque[Task]()
    for first in range(0, microbatches, stages):
        for turn in range(each):
            for microbatch in range(first, min(first + stages, microbatches)):
                forward.append(Task("forward", turn * stages + stage, microbatch))
                backward.append(Task("backward", (each - 1 - turn) * stages + stage, microbatch))
    tasks = [forward.popleft() for _ in range(min(warm_up, len(forward)))]
    while forward:
        tasks += [forward.popleft(), backward.popleft()]
    return tasks + list(backward)


def chunk_count(schedule: Schedule) -> int:
    return 1 + max(task.chunk for task in schedule[-1])


def dispatch_order(schedule: Schedule) -> list[Task]:
    """One order for a single controller, in which each task follows the one that it needs."""
    queues, last = list(map(deque, schedule)), chunk_count(schedule) - 1
    order: dict[Task, None] = {}

    def is_ready(task: Task) -> bool:
        if task.direction == "forward":
            return task.chunk == 0 or task._replace(chunk=task.chunk - 1) in order
        after = task._replace(chunk=task.chunk + 1)
        return (task._replace(direction="forward") if task.chunk == last else after) in order

    while any(queues):
        if not (ready := [queue.popleft() for queue in queues if queue and is_ready(queue[0])]):
            stuck = [queue[0] for queue in queues if queue]
            raise ConfigError(f"this schedule deadlocks; its stages wait at {stuck}")
        order |= dict.fromkeys(ready)
    return list(order)
