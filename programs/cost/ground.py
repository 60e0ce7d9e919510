"""Names the work that no measurement covers."""

from byways.cluster.chips import Chip
from byways.programs.cost.fusion import Kernel


def outside_ground(kernel: Kernel, chip: Chip) -> str | None:
    """What about `kernel` lies outside the measured ground, if anything does."""
    return None
