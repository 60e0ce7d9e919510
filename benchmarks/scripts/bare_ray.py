"""The same work as timed.py, on plain actors of a stock Ray with no dashboard.

speed.py gives it the environment that keeps Ray on loopback.
"""

import logging
import subprocess
import sys

import ray
from timing import COPIES, ROUND_TRIPS, median_seconds, wall_seconds


class Worker:
    def add(self):
        self.count = getattr(self, "count", 0) + 1

    def give(self):
        import numpy as np

        self.data = self.data if hasattr(self, "data") else np.ones(2**27, np.uint16)
        return self.data

    def take(self, data):
        return int(data[-1])

    def jit(self):
        import jax

        return float(jax.jit(lambda x: x + 1)(1.0))


def chain():
    worker = Actor.remote()
    return median_seconds(lambda: ray.get([worker.add.remote() for _ in range(3000)][-1]), 3) / 3000


def round_trip():
    worker = Actor.remote()
    return median_seconds(lambda: ray.get(worker.add.remote()), ROUND_TRIPS)


def copy():
    sender, receiver = Actor.remote(), Actor.remote()
    return median_seconds(lambda: ray.get(receiver.take.remote(sender.give.remote())), COPIES)


def first():
    """A controller, a network, a slice, a host that runs JAX, and a script that imports it."""
    host, *others = (Actor.remote() for _ in range(4))
    script = subprocess.Popen([sys.executable, "-c", "import jax.numpy"])
    ray.get([host.jit.remote(), *(other.add.remote() for other in others)])
    script.wait()
    return wall_seconds()


ray.init("local", include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
Actor = ray.remote(num_cpus=0)(Worker)
for name in sys.argv[1:]:
    print(globals()[name](), flush=True)
