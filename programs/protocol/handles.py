"""What one client names by handles: its arrays, and the bytes that travel beside its requests."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Sequence

from byways.programs.controller.client import Client
from byways.programs.controller.errors import RequestError
from byways.programs.controller.values import Array
from byways.programs.graph import ArraySpec
from byways.programs.protocol import devices, wire
from byways.programs.protocol.messages import Message

# What a request's handler returns. The response is sent at once, or when this has been awaited.
Pending = Awaitable[object] | None

_DELETED = RequestError("FAILED_PRECONDITION", "Array has been deleted or donated.")


class Handles:
    """Maps a client's handles to its arrays.

    The client does not read most answers, so a request that fails leaves its error here, in place
    of each result.
    """

    def __init__(self, client: Client) -> None:
        self.client = client
        self._values = client.fleet.values
        self._arrays: dict[int, Array | RequestError] = {}
        self._numbers = itertools.count(2**62)  # the client counts up from 1 in the same space
        self.buffers = HostBuffers()
        self.named_groups: list[list[Array]] = []  # for `wait_any`

    def __getitem__(self, handle: int) -> Array:
        array = self._arrays.get(handle, _DELETED)
        if isinstance(array, RequestError):
            raise RequestError(array.status, array.message)
        return array

    def __contains__(self, handle: int) -> bool:
        return handle in self._arrays

    def new(self) -> int:
        return next(self._numbers)

    def for_results(self, given: Iterable[int], count: int) -> list[int]:
        """The client names nearly all results, and leaves the rest to the server."""
        handles = list(filter(None, given)) or [self.new() for _ in range(count)]
        if len(set(handles)) != count or any(handle in self for handle in handles):
            raise ValueError(f"expected {count} handles that are not in use")
        return handles

    def bind(self, handles: Sequence[int], arrays: Sequence[Array]) -> None:
        for handle, array in zip(handles, arrays, strict=True):
            self._arrays[handle] = array
            self._values.retain(array)

    def poison(self, handles: Iterable[int], error: RequestError) -> None:
        for handle in handles:
            self._arrays.setdefault(handle, error)

    def intact(self, handles: Iterable[int]) -> list[Array]:
        """Leaves out the arrays that could not be made."""
        return [array for array in map(self._arrays.get, handles) if isinstance(array, Array)]

    def delete(self, handles: Iterable[int]) -> None:
        deleted = [self._arrays.pop(handle, None) for handle in handles]
        self._values.release(array for array in deleted if isinstance(array, Array))

    def read_spec(self, message: Message) -> ArraySpec:
        return self.own_spec(wire.read_spec(message))

    def own_spec(self, spec_of_client: ArraySpec) -> ArraySpec:
        spec = devices.from_client(self.client.fleet.config.hardware, spec_of_client)
        self.client.check_own(spec.devices)
        return spec


class HostBuffers:
    """Bytes on their way to or from one client."""

    def __init__(self) -> None:
        self._uploads: dict[int, asyncio.Future[bytes | bytearray | RequestError]] = defaultdict(
            asyncio.Future
        )
        self.downloads: dict[int, memoryview] = {}  # by handle, until the client deletes them

    def store_upload(self, handle: int, data: bytes | bytearray | RequestError) -> None:
        if not self._uploads[handle].done():
            self._uploads[handle].set_result(data)

    async def take_uploads(self, handles: Sequence[int]) -> list[bytes | bytearray]:
        """Waits, because a request may overtake its bytes. It takes all, even if one has failed."""
        uploads = [await self._uploads[handle] for handle in handles]
        for handle in handles:
            self._uploads.pop(handle, None)
        for upload in uploads:
            if isinstance(upload, RequestError):
                raise upload
        return [upload for upload in uploads if not isinstance(upload, RequestError)]
