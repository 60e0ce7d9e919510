"""The same work as timed.py, on plain Ray actors, under the same private Ray."""

import subprocess
import sys
import time

from timing import COPIES, ROUND_TRIPS, median_seconds

from byways._launcher.ray_runtime import connected_ray
from byways.cluster.config.schema import Config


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
    return time.monotonic()


with connected_ray(Config(), None):
    import ray

    Actor = ray.remote(num_cpus=0)(Worker)
    for name in sys.argv[1:]:
        print(globals()[name](), file=sys.__stdout__, flush=True)
