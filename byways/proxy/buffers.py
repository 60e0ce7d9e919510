"""Bytes on their way to or from one client, which travel beside its stream of requests."""

import threading

from byways.proxy.errors import RequestError


class HostBuffers:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._uploads: dict[int, bytearray | RequestError] = {}
        self._closed = False
        self.downloads: dict[int, memoryview] = {}

    def store_upload(self, handle: int, data: bytearray | RequestError) -> None:
        with self._changed:
            self._uploads[handle] = data
            self._changed.notify_all()

    def take_upload(self, handle: int) -> bytearray:
        """Waits, because a request may overtake its bytes. The client's leaving ends the wait."""
        with self._changed:
            self._changed.wait_for(lambda: handle in self._uploads or self._closed)
            if handle not in self._uploads:
                raise RequestError("CANCELLED", "The client left during an upload.")
            if isinstance(data := self._uploads.pop(handle), RequestError):
                raise data
            return data

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
