"""How Byways and its baselines are both timed."""

import statistics
import time

ROUND_TRIPS = 500
COPIES = 31  # up to a dozen are ten times slower, as they touch new pages of the object store


def wall_seconds():
    """A clock that Byways leaves real, and that all processes share."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)


def median_seconds(work, runs, prepare=tuple):
    """After one run to warm up. `prepare` makes each run's arguments, and is not timed."""

    def once():
        arguments, start = prepare(), wall_seconds()
        work(*arguments)
        return wall_seconds() - start

    return statistics.median([once() for _ in range(runs + 1)][1:])
