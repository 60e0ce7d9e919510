"""Expected goodput under random failures, for a job that restarts from its last checkpoint."""

import math
from dataclasses import dataclass

from byways.cluster.config.schema import NetworkConfig, RecoveryConfig
from byways.cluster.network.links import BYTES_PER_SECOND_PER_GBPS

_STORED_BYTES_PER_PARAMETER = 12  # f32 weights and two moments


@dataclass(frozen=True)
class Reliability:
    """How often a job fails, and what its saves and restarts cost."""

    mtbf_seconds: float
    save_seconds: float
    restart_seconds: float  # until training resumes, with the restore

    def goodput(self, interval_seconds: float) -> float:
        """Failures are a Poisson process that also strikes saves and restarts."""
        exposure = (interval_seconds + self.save_seconds) / self.mtbf_seconds
        kept = math.exp(-self.restart_seconds / self.mtbf_seconds - exposure)
        return interval_seconds * kept / (self.mtbf_seconds * -math.expm1(-exposure))

    def best_interval_seconds(self) -> float:
        """The interval between checkpoints at which `goodput` peaks."""
        from scipy.optimize import brentq  # slow to load, and only a plan needs it

        save = self.save_seconds / self.mtbf_seconds

        def slope_sign(interval: float) -> float:  # in units of the MTBF, as `save` is
            return -math.expm1(-interval - save) - interval

        return float(brentq(slope_sign, 0, 1, xtol=1e-18, maxiter=500)) * self.mtbf_seconds


def reliability_of(
    parameters: int,
    hosts: int,
    failures_per_host_day: float,
    network: NetworkConfig,
    recovery: RecoveryConfig,
) -> Reliability:
    storage_bytes_per_second = network.storage_gbps * BYTES_PER_SECOND_PER_GBPS
    save_seconds = _STORED_BYTES_PER_PARAMETER * parameters / storage_bytes_per_second
    return Reliability(
        mtbf_seconds=86400 / (hosts * failures_per_host_day),
        save_seconds=save_seconds,
        restart_seconds=recovery.provision_seconds + recovery.restart_seconds + save_seconds,
    )
