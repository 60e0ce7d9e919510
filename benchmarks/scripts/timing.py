"""How Byways and its baselines are both timed."""

import statistics
import time

ROUND_TRIPS = 500
COPIES = 31  # up to a dozen are ten times slower, as they touch new pages of the object store


def median_seconds(work, runs, prepare=tuple):
    """After one run to warm up. `prepare` makes each run's arguments, and is not timed."""

    def once():
        arguments, start = prepare(), time.monotonic()
        work(*arguments)
        return time.monotonic() - start

    return statistics.median([once() for _ in range(runs + 1)][1:])
