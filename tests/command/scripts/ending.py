"""Records one value, and then ends as its argument says."""

import sys
import time
from datetime import datetime

import jax.numpy as jnp

import byways

x = jnp.arange(4.0)
byways.record("total", x.sum())
byways.sleep(0)  # waits for the controller, which then has the value
print("recorded", flush=True)
if sys.argv[1] == "raise":
    raise KeyError("the script's own")
if sys.argv[1] == "exit":
    start, dated = time.perf_counter(), datetime.now()
    time.sleep(7200)
    print(f"slept {time.perf_counter() - start:.0f} with {sys.argv[2:]} as {__name__}")
    print((datetime.now() - dated).seconds)
    sys.exit(7)
while True:
    float((x + 1).sum())
