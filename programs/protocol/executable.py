"""What every kind of executable offers: XLA programs, colocated Python and plugin programs."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from byways.cluster.errors import UnsupportedError
from byways.cluster.topology import Devices
from byways.programs.controller.errors import RequestError
from byways.programs.controller.values import Array
from byways.programs.protocol.errors import write_status
from byways.programs.protocol.handles import Handles
from byways.programs.protocol.messages import Message

_NOT_XLA = "only a jitted program has a text and a cost; see the run's trace"


@dataclass(frozen=True)
class Launch:
    """One run of an executable, which has been dispatched."""

    results: Sequence[Array] = ()
    donated: Collection[int] = ()  # the positions of the arguments that it has consumed
    status: Callable[[], Awaitable[object]] | None = None  # default: a wait for the results


class Executable(ABC):
    """Something that a client has compiled, and can run."""

    name = "plugin"
    device_ids: Devices  # as the client numbers them
    result_shardings: Sequence[bytes] = ()  # each a serialized `OpSharding`
    result_memory_kinds: Sequence[str] = ()

    @abstractmethod
    async def launch(
        self, handles: Handles, arguments: Sequence[int], kept: Collection[int]
    ) -> Launch:
        """`arguments` are handles. Those at the positions in `kept` must not be donated."""

    def describe(self, metadata: Message) -> None:
        """Fills in a `LoadedExecutableMetadataResponse`, beyond the results' memory kinds."""
        for part in ("parameter_layouts", "output_layouts", "compiled_memory_stats"):
            error = RequestError("UNIMPLEMENTED", f"a plugin program has no {part}")
            write_status(getattr(metadata, f"{part}_error"), error)

    def cost_analysis(self) -> Mapping[str, float]:
        raise UnsupportedError(_NOT_XLA)

    def text(self) -> str:
        raise UnsupportedError(_NOT_XLA)

    def unload(self) -> None:  # noqa: B027
        """Frees whatever the hosts keep for it."""
