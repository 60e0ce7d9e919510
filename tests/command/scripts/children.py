"""Starts children in every usual way, and prints what each could do."""

import multiprocessing
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import byways

PLATFORM = "import jax; print(jax.default_backend(), jax.numpy.ones(3).sum())"
double = jax.jit(lambda x: 2 * x)


def report_platform():
    print("started afresh:", jax.default_backend(), jnp.ones(3).sum(), flush=True)


def run(method, target):
    child = multiprocessing.get_context(method).Process(target=target)
    child.start()
    child.join(120)
    assert child.exitcode == 0


def use_everything():
    np.testing.assert_array_equal(read_before, 2)  # its value is in the child's own memory
    for name, action in ACTIONS.items():
        try:
            action()
        except byways.BywaysError as error:
            assert "spawn" in str(error)  # noqa: PT017
        else:
            print("not refused:", name, flush=True)
    doomed.clear()


if __name__ == "__main__":
    run("fork", report_platform)  # before JAX has connected
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "d"), jax.P("d"))
    ones = np.ones(4, np.float32)
    whole, cut, read_before = double(ones), double(jax.device_put(ones, rows)), double(ones)
    np.asarray(read_before)
    compiled = double.lower(whole).compile()
    doomed = [compiled(whole) for _ in range(100)]
    ACTIONS = {
        "read": lambda: np.asarray(whole),
        "read shards": lambda: jax.device_get(cut),
        "shards": lambda: cut.addressable_shards,
        "wait": lambda: jax.block_until_ready([whole, cut]),
        "jit": lambda: double(whole),
        "compiled": lambda: compiled(whole),
        "eager": lambda: jnp.zeros(5),
        "upload": lambda: jax.device_put(ones, rows),
        "copy": lambda: jax.device_put(whole, jax.devices()[1]),
    }
    start = byways.now()
    run("fork", use_everything)
    if (pid := os.fork()) == 0:
        sys.exit(3)  # through Python's whole shutdown
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3
    run("spawn", report_platform)
    subprocess.run([sys.executable, "-c", PLATFORM], env=os.environ.copy(), check=True)
    assert byways.now() == start
    print("parent:", jax.default_backend(), doomed[-1].sum(), double(cut).sum())
