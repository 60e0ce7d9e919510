"""Builds a program's `Schedule` from the stages that its price was added up from."""

import bisect
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from byways.programs.cost.collectives import moved_bytes
from byways.programs.cost.fused import Fused
from byways.programs.cost.fusion import Kernel
from byways.programs.cost.ir import Op, Tensor
from byways.programs.cost.kinds import (
    ELEMENTWISE,
    INDEXING,
    OFFLOADS,
    REDUCTIONS,
    SORTS,
    UPDATES,
)
from byways.programs.cost.overlap import Stage, Waits
from byways.programs.cost.schedule import (
    Bound,
    Operation,
    Schedule,
    Split,
    is_recomputed,
    weighted_sum,
)

MOST_OPERATIONS = 5000  # in a schedule; a longer one is condensed

_LISTED_SHAPES = 4
_OUTER_JIT = re.compile(r"^p?jit\([^/]*(/|$)")
_NUMBER = re.compile(r"\d+")


def compute_operation(fused: Fused, kernel: Kernel, seconds: float) -> Operation:
    """`seconds` is the kernel's time after prefetching."""
    work = fused.work(kernel)
    main = _main_op(kernel)
    mxu_seconds = work.mxu_seconds(fused.chip)
    return Operation(
        kind=main.name,
        category=_category(main),
        bound=work.bound(fused.chip),
        scope=_scope(main),
        source=main.source,
        shapes=_shapes(main.inputs if kernel.matmul else kernel.inputs, kernel.root.outputs),
        seconds=seconds,
        split=Split(mxu_seconds=mxu_seconds, memory_seconds=seconds - mxu_seconds),
        flops=work.flops,
        model_flops=0 if is_recomputed(main.scope) else work.flops,
        hbm_bytes=work.hbm_bytes,
    )


def transfer_operation(op: Op, stages: Sequence[Stage], exposed: Waits) -> Operation:
    """`exposed` is what one run of it costs the core."""
    seconds: dict[Bound, float] = defaultdict(float)
    for stage in stages:
        if stage.medium is not None:
            seconds["dcn" if stage.medium == "dcn_latency" else stage.medium] += stage.seconds
    return Operation(
        kind=op.kind,
        category="offload" if op.kind in OFFLOADS else "collective",
        lane="transfer",
        bound=max(seconds, key=seconds.__getitem__),
        scope=_scope(op),
        source=op.source,
        shapes=_shapes(op.inputs, op.outputs),
        seconds=sum(seconds.values()),
        split=Split(
            ici_seconds=exposed.get("ici", 0),
            dcn_seconds=exposed.get("dcn", 0) + exposed.get("dcn_latency", 0),
            host_seconds=exposed.get("host", 0),
        ),
        link_bytes=moved_bytes(op),
    )


def control_operations(op: Op, body: Sequence[Operation], trips: float) -> list[Operation]:
    """A loop or a branch around `body`, or nothing if that takes no time."""
    if not body or not trips:
        return []
    split = weighted_sum((inner.split, trips) for inner in body)
    operation = Operation(
        kind="while" if op.kind == "while" else "conditional",
        category="control flow",
        bound=max(body, key=lambda inner: inner.exposed_seconds).bound,
        scope=_scope(op),
        source=op.source,
        seconds=split.seconds,
        split=split,
        trips=trips,
        body=tuple(body),
    )
    return [operation]


def in_played_order(played: Iterable[tuple[Operation, float]]) -> list[Operation]:
    """Takes operations in the order in which they ended, each with that time.

    Until `finished`, a transfer's `start_seconds` counts from the core's wait for it. It keeps its
    distance from the kernel that it started beside, so in a loop it may start a trip early.
    """
    played = list(played)
    places = []  # where each starts to cost the core, now that waits are those of the mean trip
    core_starts: list[float] = []  # as played
    core_places: list[float] = []
    clock = 0.0
    for operation, end in played:
        places.append(clock)
        if operation.lane == "core":
            core_starts.append(end - operation.seconds)
            core_places.append(clock)
        clock += operation.exposed_seconds
    ordered = []
    for (operation, end), place in zip(played, places, strict=True):
        if operation.lane == "transfer":
            start = end - operation.seconds
            if core_starts:
                beside = max(bisect.bisect_right(core_starts, start) - 1, 0)
                start += core_places[beside] - core_starts[beside]
            operation = replace(operation, start_seconds=min(start - place, 0))
        ordered.append(operation)
    return ordered


def finished(body: Sequence[Operation], launch_seconds: float, skew_seconds: float) -> Schedule:
    """Adds what a program pays besides its body, and gives names, counts and start times."""
    launch = Split(host_seconds=launch_seconds)
    skew = Split(dcn_seconds=skew_seconds)
    operations = [_overhead("launch", "host", launch), *body]
    if skew_seconds:
        operations.append(_overhead("skew", "dcn", skew))
    namer = _Namer()
    schedule = Schedule(namer.place(operations, start_seconds=0, count=1))
    return condensed(schedule, MOST_OPERATIONS) if namer.named > MOST_OPERATIONS else schedule


def _overhead(kind: str, bound: Bound, split: Split) -> Operation:
    return Operation(kind=kind, category=kind, bound=bound, seconds=split.seconds, split=split)


class _Namer:
    """Numbers a program's operations, as it gives each its start and its count."""

    def __init__(self) -> None:
        self.named = 0

    def place(
        self, operations: Iterable[Operation], start_seconds: float, count: float
    ) -> tuple[Operation, ...]:
        placed = []
        for operation in operations:
            self.named += 1
            name = f"{operation.kind}.{self.named}"
            body = self.place(operation.body, start_seconds, count * operation.trips)
            own_start = start_seconds + operation.start_seconds
            placed.append(
                replace(operation, name=name, start_seconds=own_start, count=count, body=body)
            )
            start_seconds += operation.exposed_seconds
        return tuple(placed)


def condensed(schedule: Schedule, most_operations: int) -> Schedule:
    """Merges like operations, telling less and less apart until few enough are left."""
    blurs: list[Callable[[Operation], Operation]] = [
        lambda op: op,
        lambda op: replace(op, scope=_NUMBER.sub("*", op.scope)),  # as in layers_0, layers_1
        lambda op: replace(op, shapes=""),
        lambda op: replace(
            op, name=f"{op.category}.{op.bound}", kind=op.category, scope="", source=""
        ),
    ]
    operations = list(schedule.leaves())
    for blur in blurs:
        groups: dict[Hashable, list[Operation]] = defaultdict(list)
        for op in map(blur, operations):
            groups[op.kind, op.bound, op.scope, op.source, op.shapes].append(op)
        operations = list(map(_merged, groups.values()))
        if len(operations) <= most_operations:
            break
    return Schedule(tuple(_one_after_another(operations)), is_condensed=True)


def _merged(group: Sequence[Operation]) -> Operation:
    count = sum(op.count for op in group)
    shares = [(op, op.count / count) for op in group]
    return replace(
        group[0],
        count=count,
        seconds=sum(op.seconds * share for op, share in shares),
        split=weighted_sum((op.split, share) for op, share in shares),
        flops=sum(op.flops * share for op, share in shares),
        model_flops=sum(op.model_flops * share for op, share in shares),
        hbm_bytes=sum(op.hbm_bytes * share for op, share in shares),
        link_bytes=sum(op.link_bytes * share for op, share in shares),
    )


def _one_after_another(operations: Iterable[Operation]) -> Iterator[Operation]:
    """A transfer ends as the core's wait for it does."""
    clock = 0.0
    for op in operations:
        clock += op.exposed_seconds * op.count
        yield replace(op, start_seconds=clock - op.seconds * op.count)


def _main_op(kernel: Kernel) -> Op:
    """The operation that a kernel is known by: the last that does more than index or convert."""
    working = (op for op in reversed(kernel.ops) if op.kind not in INDEXING | {"convert"})
    return kernel.matmul or next(working, kernel.root)


def _category(op: Op) -> str:
    if op.name == "tpu_custom_call":
        return "pallas"
    if op.kind in ("dot_general", "ragged_dot"):
        return "matmul"
    if op.kind == "convolution":
        return "convolution"
    if op.kind in ELEMENTWISE:
        return "elementwise"
    if op.kind in REDUCTIONS:
        return "reduction"
    if op.kind in INDEXING | UPDATES | {"copy", "gather"}:
        return "data movement"
    return "sort" if op.name in SORTS else "other"


def _scope(op: Op) -> str:
    return _OUTER_JIT.sub("", op.scope)


def _shapes(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> str:
    def listed(tensors: Sequence[Tensor]) -> str:
        arrays = [tensor for tensor in tensors if tensor.shape] or tensors
        texts = [f"{t.dtype}[{','.join(map(str, t.shape))}]" for t in arrays[:_LISTED_SHAPES]]
        return ", ".join(texts) + (", ..." if len(arrays) > _LISTED_SHAPES else "")

    return f"{listed(inputs)} -> {listed(outputs)}".strip()
