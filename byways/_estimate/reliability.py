"""Expected goodput under random failures, for a job that restarts from its last checkpoint."""

import math
from dataclasses import dataclass

from byways.cluster.config.schema import NetworkConfig, RecoveryConfig
from byways.cluster.network.links import BYTES_PER_SECOND_PER_GBPS

_STORED_BYTES_PER_PARAMETER = 12  # f32 weights and two moments


@dataclass(frozen=True)
class Reliability:
    mtbf_seconds: float
    save_seconds: float
    restart_seconds: float  # until training resumes, with the restore

    def goodput(self, interval_seconds: float) -> float:
        """Failures are a Poisson process that also strikes saves and restarts."""
        exposure = (interval_seconds + self.save_seconds) / self.mtbf_seconds
        kept = math.exp(-self.restart_seconds / self.mtbf_seconds - exposure)
        return interval_seconds * kept / (self.mtbf_seconds * -math.expm1(-exposure))

    def best_interval_seconds(self) -> float:
        """Bisects on the sign of the slope of `goodput`."""
        low, high = 0.0, 1.0  # in units of the MTBF
        for _ in range(60):
            middle = (low + high) / 2
            rising = middle < -math.expm1(-middle - self.save_seconds / self.mtbf_seconds)
            low, high = (middle, high) if rising else (low, middle)
        return high * self.mtbf_seconds


def reliability_of(
    parameters: int,
    hosts: int,
    failures_per_host_day: float,
    network: NetworkConfig,
    recovery: RecoveryConfig,
) -> Reliability:
    save_seconds = (
        _STORED_BYTES_PER_PARAMETER
        * parameters
        / (network.storage_gbps * BYTES_PER_SECOND_PER_GBPS)
    )
    restart_seconds = recovery.provision_seconds + recovery.restart_seconds + save_seconds
    return Reliability(86400 / (hosts * failures_per_host_day), save_seconds, restart_seconds)
