"""Prints what colocated Python sees of the processes that it runs in."""

import os

import jax
import numpy as np
from jax.experimental.colocated_python import colocated_cpu_devices, colocated_python


@colocated_python
def describe(x):
    row = np.array([[os.getpid(), os.path.exists(os.path.expanduser("~/own-file"))]], np.int32)
    rows = [jax.device_put(row, shard.device) for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays((len(x), 2), x.sharding, rows)


cpus = jax.sharding.Mesh(np.array(colocated_cpu_devices(jax.devices())), "d")
x = jax.device_put(np.arange(cpus.size), jax.NamedSharding(cpus, jax.P("d")))
processes, at_home = np.asarray(describe(x)).T
print("devices in each process:", np.unique(processes, return_counts=True)[1].tolist())
print("apart from the script:", os.getpid() not in processes)
print("at home:", at_home.all())
