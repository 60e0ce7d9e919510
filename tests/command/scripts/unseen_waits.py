"""Threads that block, or spin, where Byways cannot see."""

import os
import queue
import socket
import subprocess
import sys
import threading
import time
from multiprocessing.pool import ThreadPool

import jax
import numpy as np
from jax.experimental import io_callback

threading.Thread(target=os.read, args=[os.pipe()[0], 1], daemon=True).start()
time.sleep(3600)
print("slept")

sender, receiver = socket.socketpair()
threading.Thread(target=lambda: (time.sleep(1), sender.send(b"received"))).start()
print(receiver.recv(8).decode())

watchdog = threading.Timer(60, print, ["barked"])
watchdog.start()
subprocess.run([sys.executable, "-c", "import time; time.sleep(1)"], check=True)
watchdog.cancel()

items = queue.Queue()
threading.Thread(target=lambda: (time.sleep(0.5), items.put(np.float32(7)))).start()
print(jax.jit(lambda: io_callback(lambda: items.get(), jax.ShapeDtypeStruct((), "f4")))())

with ThreadPool(1) as pool:
    pool.map(lambda seconds: time.sleep(seconds), [0.01, 0.01])
    pool.map(float, [jax.numpy.ones(())])

done = []
threading.Timer(0.1, done.append, [1]).start()
while not done:
    pass
print("spun")

start_wall_seconds = time.monotonic()
threading.Event().wait(0.3)
print(time.monotonic() - start_wall_seconds >= 0.3)
