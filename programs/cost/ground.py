"""Names the work that no measurement covers. A prediction's range widens with its share."""

from byways.cluster.chips import Chip
from byways.programs.cost.fusion import Kernel
from byways.programs.cost.kinds import COLLECTIVES, OFFLOADS
from byways.programs.cost.work import is_modelled
from byways.programs.dtypes import bits

# The data has none of these, or has them only as a small part of a whole step.
_UNMEASURED = {
    "cholesky": "linear algebra",
    "triangular_solve": "linear algebra",
    "fft": "FFTs",
    "sort": "sorts",
    "top_k": "sorts",
    "scatter": "scatters",
    "select_and_scatter": "pooling gradients",
    "rng_bit_generator": "the chip's random numbers",
    "collective_broadcast": "collective broadcasts",
    "collective_permute": "collective permutes",
    "halo": "exchanges of shards' edges",
    "ragged_all_to_all": "ragged all-to-alls",
}
_CHIPS_WITH_CONVOLUTIONS = ("v6e",)


def outside_ground(kernel: Kernel, chip: Chip) -> str | None:
    """What about `kernel` lies outside the measured ground, if anything does."""
    root = kernel.root
    if not chip.torus_rank:
        return f"the chip {chip.name}"
    if root.kind in _UNMEASURED:
        return _UNMEASURED[root.kind]
    if root.kind in COLLECTIVES | OFFLOADS:
        return None
    if root.kind == "custom_call" and "kernel" not in root.attributes:
        return root.name
    if not is_modelled(root):
        return root.name
    if (matmul := kernel.matmul) is None:
        return None
    if matmul.kind == "convolution" and chip.name not in _CHIPS_WITH_CONVOLUTIONS:
        return f"convolutions on {chip.name}"
    dtype = max((operand.dtype for operand in matmul.inputs[:2]), key=bits)
    if not 8 <= bits(dtype) <= 32 or matmul.attributes["f32_passes"] > 1:
        return f"matmuls of {dtype} at this precision"
    return None
