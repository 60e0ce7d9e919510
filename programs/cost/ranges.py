"""How far a prediction may be off. `benchmarks/fit.py` takes the widths from left-out errors."""

import math
from dataclasses import astuple, dataclass

from byways.cluster.calibration import TIME_UNCERTAINTY
from byways.programs.cost.price import Price


@dataclass(frozen=True)
class TimeShares:
    """The parts of a price that are known about equally well. They add up to 1."""

    mxu: float
    memory: float
    network: float
    outside: float  # the measured ground


def time_shares(price: Price) -> TimeShares:
    outside = min(sum(seconds for _, seconds in price.seconds_outside) / price.seconds, 1)
    inside = (1 - outside) / price.seconds
    network_seconds = price.ici_seconds + price.dcn_seconds + price.host_seconds
    return TimeShares(
        mxu=price.mxu_seconds * inside,
        memory=price.memory_seconds * inside,
        network=network_seconds * inside,
        outside=outside,
    )


def log_width(price: Price) -> float:
    """The real time should lie within a factor of e to this power, either way."""
    shares = astuple(time_shares(price))
    return sum(map(math.prod, zip(shares, astuple(TIME_UNCERTAINTY), strict=True)))


def seconds_range(seconds: float, width: float) -> tuple[float, float]:
    return seconds * math.exp(-width), seconds * math.exp(width)


def outside_ground(price: Price) -> list[str]:
    """Names what no measurement covers, where that is 1% of the time or more."""
    shares = ((name, seconds / price.seconds) for name, seconds in price.seconds_outside)
    ordered = sorted(shares, key=lambda pair: -pair[1])
    return [f"{name} ({min(share, 1):.0%})" for name, share in ordered if share >= 0.01]
