"""A program's operations as one device runs them, as plain data. They add up to its price."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

Bound = Literal["mxu", "vector", "memory", "ici", "dcn", "host"]
Phase = Literal["forward", "backward", "recomputed"]

_REMAT = "rematted_computation"  # JAX's name scope for what `jax.checkpoint` computes again
_TRANSFORMS = re.compile(r"((?:jvp|transpose|vmap)\()*")
_JAX_SCOPE = re.compile(
    rf"|p?jit\(.*\)|while|body|cond|branch_\d+_fun|checkpoint|{_REMAT}|closed_call|shard_map"
)


@dataclass(frozen=True, slots=True)
class Split:
    """The core's time, in the five parts that `Price` has. They do not overlap."""

    mxu_seconds: float = 0
    memory_seconds: float = 0  # waiting for HBM or the vector unit
    ici_seconds: float = 0
    dcn_seconds: float = 0
    host_seconds: float = 0  # the launch, and waiting for PCIe

    @property
    def seconds(self) -> float:
        compute_seconds = self.mxu_seconds + self.memory_seconds
        return compute_seconds + self.ici_seconds + self.dcn_seconds + self.host_seconds


def weighted_sum(terms: Iterable[tuple[Split, float]]) -> Split:
    terms = list(terms)
    return Split(
        mxu_seconds=sum(split.mxu_seconds * times for split, times in terms),
        memory_seconds=sum(split.memory_seconds * times for split, times in terms),
        ici_seconds=sum(split.ici_seconds * times for split, times in terms),
        dcn_seconds=sum(split.dcn_seconds * times for split, times in terms),
        host_seconds=sum(split.host_seconds * times for split, times in terms),
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class Operation:
    """A kernel, a transfer, a loop or a branch. Its amounts are for one run on one device.

    A transfer runs beside the core, and stands in the order at the place where the core waits for
    it. A loop's `body` is its mean trip, and a branch's `trips` are its share of the turns.
    """

    name: str = ""  # unique in its program
    kind: str
    category: str
    lane: Literal["core", "transfer"] = "core"
    bound: Bound
    scope: str = ""  # JAX's name stack, within the program
    source: str = ""
    shapes: str = ""
    start_seconds: float = 0  # of its first run, from the program's start
    seconds: float  # with any part that compute hides
    split: Split  # what it costs the core
    count: float = 1  # its runs in one run of the program
    flops: float = 0
    model_flops: float = 0  # without recomputation
    hbm_bytes: float = 0
    link_bytes: float = 0  # the larger of a transfer's input and output
    trips: float = 1
    body: tuple["Operation", ...] = ()

    @property
    def exposed_seconds(self) -> float:
        return self.split.seconds

    @property
    def module_path(self) -> tuple[str, ...]:
        return module_path(self.scope)

    @property
    def phase(self) -> Phase:
        if is_recomputed(self.scope):
            return "recomputed"
        return "backward" if "transpose(" in self.scope else "forward"


@dataclass(frozen=True)
class Schedule:
    """A program's operations, in the core's order.

    A very long one is condensed: it has no loops, and like operations are one, with their count.
    """

    operations: tuple[Operation, ...] = ()
    is_condensed: bool = False

    def leaves(self) -> Iterator[Operation]:
        """The kernels and transfers. Each one's `split` times its `count` adds up to the price."""
        return _leaves(self.operations)


def _leaves(operations: Iterable[Operation]) -> Iterator[Operation]:
    for operation in operations:
        if operation.body:
            yield from _leaves(operation.body)
        else:
            yield operation


def is_recomputed(scope: str) -> bool:
    return _REMAT in scope


@lru_cache(maxsize=4096)
def module_path(scope: str) -> tuple[str, ...]:
    """The names that the user gave, without those of JAX's transformations and control flow."""
    names: list[str] = []
    unclosed = 0  # a name that holds a slash closes its transformations in a later part
    for part in scope.split("/"):
        transforms = _TRANSFORMS.match(part)
        name = part[transforms.end() :] if transforms else part
        unclosed += part.count("(") - name.count("(")
        while unclosed and name.count(")") > name.count("(") and name.endswith(")"):
            name = name[:-1]
            unclosed -= 1
        if part.startswith("jvp(") and names[:1] == [name]:
            names = []  # in a checkpoint's gradient, JAX gives the enclosing scopes a second time
        if not _JAX_SCOPE.fullmatch(name):
            names.append(name)
    return tuple(names)
