"""Reads where an operation came from: JAX's name for it, and the user's line."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from jaxlib.mlir import ir


@dataclass(frozen=True, slots=True)
class Origin:
    """Where an operation came from. Either part may be unknown, and so empty."""

    name: str = ""  # the name stack and then the primitive, as in `jit(f)/mlp/tanh`
    source: str = ""  # FILE:LINE

    @property
    def scope(self) -> str:
        return self.name.rpartition("/")[0]

    def within(self, call: "Origin") -> "Origin":
        """A function's names start afresh, since calls share it. JAX's own have no user's line."""
        name = f"{call.name}/{self.name}" if call.name else self.name
        return Origin(name=name, source=self.source or call.source)


def origin(location: Any) -> Origin:
    return Origin(name=_name(location), source=_source(location))


def move_within(function: Any, call: Any) -> None:
    """Gives a function's operations the origins that they have once it is inlined at `call`."""
    outer = origin(call.location)

    def move(op: Any) -> Any:
        name = Origin(name=_name(op.location)).within(outer).name
        op.location = ir.Location.name(name, ir.Location.callsite(op.location, [call.location]))
        is_shard_map = op.name == "sdy.manual_computation"  # whose own names start afresh too
        return ir.WalkResult.SKIP if is_shard_map else ir.WalkResult.ADVANCE

    function.operation.walk(move, ir.WalkOrder.PRE_ORDER)


def _name(location: Any) -> str:
    if isinstance(location, ir.NameLoc) and not location.name_str.endswith(":"):
        return str(location.name_str)  # one with a colon is the primitive alone, around the name
    return next(map(_name, _parts(location)), "")


def _source(location: Any) -> str:
    if isinstance(location, ir.FileLineColLoc):
        return f"{location.filename}:{location.start_line}"
    return next(filter(None, map(_source, _parts(location))), "")


def _parts(location: Any) -> Iterable[Any]:
    """The locations within one, innermost frame first."""
    if isinstance(location, ir.NameLoc):
        yield location.child_loc
    elif isinstance(location, ir.CallSiteLoc):
        yield location.callee
        yield location.caller
    elif isinstance(location, ir.FusedLoc):
        yield from location.locations
