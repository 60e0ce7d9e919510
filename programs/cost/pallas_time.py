"""How long the steps of a Pallas kernel take on a chip."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from byways.cluster import calibration as constants
from byways.cluster.chips import SUBLANES, Chip
from byways.programs.cost.mxu import Matmul
from byways.programs.cost.pallas import VectorWork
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

    def mxu_seconds(self, chip: Chip) -> float:
        seconds = np.array([_mxu_seconds(work, chip) for work in self.steps.regions])
        return float(self.steps.region_runs @ seconds) / self._cores(chip)

    def seconds(self, chip: Chip) -> float:
        steps = self.steps
        region_seconds = np.array([_region_seconds(work, chip) for work in steps.regions])
        body_seconds = steps.runs @ region_seconds
        body_seconds += constants.STEP_SECONDS + steps.copies * constants.COPY_START_SECONDS
        step_seconds = _side_by_side(
            body_seconds / self._cores(chip),
            steps.copied_bytes / chip.device_hbm_bytes_per_second,
            serial_share=constants.COPY_SERIAL_SHARE,
        )
        exposed_seconds = steps.exposed_bytes / chip.device_hbm_bytes_per_second
        return float(steps.counts @ step_seconds) + exposed_seconds

    def _cores(self, chip: Chip) -> int:
        """The two cores of a megacore chip share a kernel only along a parallel axis."""
        return max(min(chip.cores // chip.devices, self.steps.parallel_steps), 1)


def _tuning(chip: Chip) -> constants.CoreTuning:
    return constants.CORE_TUNINGS.get(chip.name, constants.CoreTuning())


def _side_by_side(first_seconds: Any, second_seconds: Any, *, serial_share: float) -> Any:
    shorter_seconds = np.minimum(first_seconds, second_seconds)
    return np.maximum(first_seconds, second_seconds) + serial_share * shorter_seconds


def _padded_flops(matmul: Matmul, chip: Chip) -> float:
    """The right side is held in the MXU a tile at a time, and the left side's rows pass by."""
    size = chip.mxu_size
    tiles = matmul.batch * math.ceil(matmul.depth / size) * math.ceil(matmul.columns / size)
    rows = max(math.ceil(matmul.rows / SUBLANES) * SUBLANES, constants.WEIGHT_LOAD_SHARE * size)
    return 2.0 * size**2 * tiles * rows * matmul.passes


def _mxu_seconds(work: VectorWork, chip: Chip) -> float:
    """On one core."""
    at_peak_seconds = sum(
        _padded_flops(matmul, chip) / chip.matmul_flops_per_second(matmul.dtype)
        for matmul in work.matmuls
    )
    return at_peak_seconds * chip.cores / chip.devices / _tuning(chip).mxu_efficiency


def _region_seconds(work: VectorWork, chip: Chip) -> float:
    """On one core. Its units overlap only within a stretch of code that has no branch."""
    vector_seconds = _tuning(chip).register_seconds * (
        work.arithmetic * constants.ARITHMETIC_COST
        + work.transcendentals * constants.TRANSCENDENTAL_COST
        + work.loads * constants.LOAD_COST
        + work.stores * constants.STORE_COST
        + work.shuffles * constants.SHUFFLE_COST
    )
    share = constants.VECTOR_SERIAL_SHARE
    return float(_side_by_side(_mxu_seconds(work, chip), vector_seconds, serial_share=share))
