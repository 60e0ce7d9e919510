"""100,000 computations over 200 connections to `byways serve`, and every process's memory."""

import gc
import os
import subprocess

import psutil
from harness import BYWAYS

CONNECTIONS, EACH = 200, 500


def memory_mb(server):
    actors = (p for p in server.children(recursive=True) if p.cmdline()[0].startswith("ray::"))
    named = {f"{p.cmdline()[0][5:].partition('.')[0]} {p.pid}": p for p in actors}
    named = {name: p for name, p in named.items() if name.startswith(("Co", "Ho", "Ne", "Sl"))}
    return {
        name: p.memory_full_info().uss / 1e6 for name, p in {"Launcher": server, **named}.items()
    }


def one_connection():
    import jax
    import numpy as np

    step, (near, far) = jax.jit(lambda x: x + 1), jax.devices()
    x = jax.device_put(np.zeros(1024, np.int32), near)
    for i in range(EACH):
        x = step(jax.device_put(x, far) if i == EACH // 2 else x)
    assert np.asarray(x)[0] == EACH


def main():
    command = [*BYWAYS, "serve", "--port", "0", "--tpu", "v5e-1", "--slices", "2"]
    server = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    try:
        os.environ.update(server.stdout.readline().split()[1].split("=") for _ in range(3))
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
        import jax.extend.backend
        import pathwaysutils

        pathwaysutils.initialize()
        samples = {}
        for number in range(1, 1 + CONNECTIONS):
            one_connection()
            jax.extend.backend.clear_backends()
            gc.collect()
            if number % (CONNECTIONS // 4) == 0:
                samples[number] = memory_mb(server)
        print("| Private MB after connection |", " | ".join(map(str, samples)), "|")
        for name in samples[CONNECTIONS]:
            print(f"| {name} |", " | ".join(f"{s[name]:.1f}" for s in samples.values()), "|")
        subprocess.run([*BYWAYS, "status"], check=True)
    finally:
        server.terminate()
        server.wait(60)


if __name__ == "__main__":
    main()
