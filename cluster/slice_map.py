"""The map from the virtual slices that clients see to the physical slices behind them."""

from collections import deque


class SliceMap:
    """Says which physical slice backs each virtual one, and keeps the spares.

    Virtual slice i starts on physical slice i, and the spares are numbered after those.
    """

    def __init__(self, slices: int, spares: int) -> None:
        self._physical = list(range(slices))
        self._unused = range(slices, slices + spares)
        self._repaired: deque[int] = deque()

    @property
    def has_spare(self) -> bool:
        return bool(self._unused or self._repaired)

    def physical(self, virtual: int) -> int:
        return self._physical[virtual]

    def move_to_spare(self, virtual: int) -> int:
        """Returns the physical slice that was left, which is no spare until it is `restock`ed."""
        left = self._physical[virtual]
        if self._unused:
            self._physical[virtual] = self._unused[0]
            self._unused = self._unused[1:]
        else:
            self._physical[virtual] = self._repaired.popleft()
        return left

    def restock(self, physical: int) -> None:
        self._repaired.append(physical)
