"""Plays a block's kernels and transfers against each other, to see what compute hides."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

CORE = "core"


@dataclass(frozen=True, slots=True)
class Task:
    """A task with no queue takes no time, and only passes on what it waits for."""

    queue: Hashable | None  # CORE, or some links
    seconds: float
    after: tuple[int, ...]  # earlier tasks
    medium: str = ""  # what a wait for this task is blamed on
    prefetch_seconds: float = 0  # how much sooner it ends if the core was idle that long before it
    urgent: bool = False  # a transfer waits for it


def play(tasks: Sequence[Task], prefetch_limit_seconds: float) -> dict[str, float]:
    """Returns the core's idle seconds by medium, less what prefetching wins back.

    Each queue runs one task at a time: the first in program order that is ready.
    """
    users: list[list[int]] = [[] for _ in tasks]
    for index, task in enumerate(tasks):
        for earlier in task.after:
            users[earlier].append(index)
    missing = [len(task.after) for task in tasks]
    ready: dict[Hashable, list[tuple[bool, int]]] = defaultdict(list)
    running = [(0.0, i) for i, task in enumerate(tasks) if not task.after and task.queue is None]
    for index, task in enumerate(tasks):
        if not task.after and task.queue is not None:
            heapq.heappush(ready[task.queue], (not task.urgent, index))
    busy: set[Hashable] = set()
    waits: dict[str, float] = defaultdict(float)
    now = credit = 0.0  # `credit` is idle time that no prefetch has used yet
    blamed = ""
    while True:
        if not (running and running[0][0] <= now):
            for queue, waiting in ready.items():
                if waiting and queue not in busy:
                    busy.add(queue)
                    task = tasks[index := heapq.heappop(waiting)[1]]
                    saved = min(credit, task.prefetch_seconds)
                    credit, waits[blamed] = credit - saved, waits[blamed] - saved
                    heapq.heappush(running, (now + task.seconds - saved, index))
        if not running:
            return waits
        end, index = heapq.heappop(running)
        if CORE not in busy and end > now:
            blamed = tasks[index].medium
            waits[blamed] += end - now
            credit = min(credit + end - now, prefetch_limit_seconds)
        now = end
        busy.discard(tasks[index].queue)
        for user in users[index]:
            missing[user] -= 1
            if missing[user]:
                continue
            if (queue := tasks[user].queue) is None:
                heapq.heappush(running, (now, user))
            else:
                heapq.heappush(ready[queue], (not tasks[user].urgent, user))
