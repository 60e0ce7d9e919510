"""How long the steps of a Pallas kernel take on a chip."""

import math
from dataclasses import dataclass

import numpy as np

from byways.cluster.calibration_pallas import CORE_TUNINGS, CoreTuning
from byways.cluster.chips import SUBLANES, Chip
from byways.programs.cost.pallas import BlockMatmul, VectorWork
from byways.programs.cost.pallas_steps import Steps


@dataclass(frozen=True)
class Pipeline:
    """A kernel's steps, in each of which the body runs while other blocks are copied."""

    steps: Steps

    @property
    def flops(self) -> float:
        flops = [sum(matmul.flops for matmul in work.matmuls) for work in self.steps.regions]
        return float(self.steps.region_runs @ np.array(flops, dtype=float))

    @property
    def hbm_bytes(self) -> float:
        return float(self.steps.counts @ self.steps.copied_bytes) + self.steps.exposed_bytes

    @property
    def matmul_dtype(self) -> str:
        matmuls = [matmul for work in self.steps.regions for matmul in work.matmuls]
        return max(matmuls, key=lambda matmul: matmul.flops).dtype if matmuls else "bfloat16"

    def padded_flops(self, chip: Chip) -> float:
        """What the device's MXUs could have done while they were in use."""
        flops = [sum(_padded_flops(m, chip) for m in work.matmuls) for work in self.steps.regions]
        share = self._cores(chip) / (chip.cores // chip.devices)
        return float(self.steps.region_runs @ np.array(flops, dtype=float)) / share

    def seconds(self, chip: Chip) -> float:
        steps = self.steps
        tuning = _tuning(chip)
        cores = self._cores(chip)
        region_seconds = np.array([_region_seconds(work, chip) for work in steps.regions])
        body_seconds = steps.runs @ region_seconds + steps.copies * tuning.copy_seconds
        body_seconds += tuning.step_seconds
        copy_seconds = steps.copied_bytes / chip.device_hbm_bytes_per_second
        step_seconds = np.maximum(body_seconds / cores, copy_seconds)
        exposed_seconds = steps.exposed_bytes / chip.device_hbm_bytes_per_second
        return float(steps.counts @ step_seconds) + exposed_seconds

    def _cores(self, chip: Chip) -> int:
        """The two cores of a megacore chip share a kernel only along a parallel axis."""
        return max(min(chip.cores // chip.devices, self.steps.parallel_steps), 1)


def _tuning(chip: Chip) -> CoreTuning:
    return CORE_TUNINGS.get(chip.name, CoreTuning())


def _padded_flops(matmul: BlockMatmul, chip: Chip) -> float:
    """The right side is held in the MXU a tile at a time, and the left side's rows pass by."""
    size = chip.mxu_size
    tiles = matmul.batch * math.ceil(matmul.depth / size) * math.ceil(matmul.columns / size)
    rows = max(math.ceil(matmul.rows / SUBLANES) * SUBLANES, _tuning(chip).weight_rows)
    return 2.0 * size**2 * tiles * rows * matmul.passes


def _region_seconds(work: VectorWork, chip: Chip) -> float:
    """On one core. Its units overlap only within a stretch of code that has no branch."""
    tuning = _tuning(chip)
    mxu_seconds = sum(
        _padded_flops(matmul, chip) / chip.matmul_flops_per_second(matmul.dtype)
        for matmul in work.matmuls
    )
    mxu_seconds *= chip.cores / chip.devices / chip.tuning.mxu_efficiency
    vector_seconds = (
        work.arithmetic * tuning.arithmetic_seconds
        + work.transcendentals * tuning.transcendental_seconds
        + work.loads * tuning.load_seconds
        + work.stores * tuning.store_seconds
        + work.shuffles * tuning.shuffle_seconds
    )
    return max(mxu_seconds, vector_seconds) + tuning.serial_share * min(mxu_seconds, vector_seconds)
