"""What the controller and a script's process say to each other about host callbacks.

Open-source JAX's proxy client cannot run callbacks, so they have a gRPC stream of their own.
Scripts import this module, so it loads nothing heavy.
"""

import json
from dataclasses import asdict, dataclass

METHOD = "/byways.Fleet/Callbacks"
CHANNEL_HEADER = "byways-channel"
TABLE_OPTION = "byways_callbacks"  # a compile option, so that the program's own code stays the same


@dataclass(frozen=True)
class CallbackSite:
    """One callback in a program's code."""

    devices: int  # that each call it; more than one under `shard_map`
    is_charged: bool  # False for those of the Pallas interpreter, which a TPU would not make


@dataclass(frozen=True)
class CallbackTable:
    """Names the functions that the script keeps for one program."""

    channel: str  # the secret with which the script has opened its stream
    number: int
    sites: tuple[CallbackSite, ...]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "CallbackTable":
        fields = json.loads(text)
        sites = tuple(CallbackSite(**site) for site in fields["sites"])
        return cls(channel=fields["channel"], number=fields["number"], sites=sites)


@dataclass(frozen=True)
class Call:
    """Asks for a function's results. With no `index`, it says that the table is no longer used."""

    number: int
    table: int
    index: int | None
    arguments: bytes  # pickled


@dataclass(frozen=True)
class Reply:
    """A call's pickled results, or the traceback of its error."""

    number: int
    results: bytes = b""
    error: str | None = None
