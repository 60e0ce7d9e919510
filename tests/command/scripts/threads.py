"""Threads as scripts use them. Each part prints what it saw, in simulated seconds."""

import logging
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import jax
import jax.numpy as jnp
import numpy as np

step = jax.jit(lambda w, x: jnp.tanh(w @ w) + x.sum().astype(w.dtype))
w = jnp.ones((16384, 16384), jnp.bfloat16)
batch = np.ones(8, "f4")
step(w, batch).block_until_ready()


def timed(part):
    start = time.perf_counter()
    result = part()
    print(part.__name__, round(time.perf_counter() - start, 2), result)


def train(load_seconds):
    batches = queue.Queue(2)

    def load():
        for _ in range(10):
            time.sleep(load_seconds)
            batches.put(jax.device_put(batch))

    threading.Thread(target=load).start()
    for _ in range(10):
        step(w, batches.get()).block_until_ready()


@timed
def alone():
    for _ in range(10):
        step(w, batch).block_until_ready()


@timed
def slow_loader():
    train(0.5)


@timed
def quick_loader():
    train(0.02)


@timed
def executor():
    def work(seconds):
        time.sleep(seconds)
        return int(jnp.sum(batch * seconds))

    with ThreadPoolExecutor(2) as pool:
        pool.submit(time.sleep, 1000).result()
        return [done.result() for done in as_completed([pool.submit(work, s) for s in (3, 1, 1)])]


@timed
def watchdog():
    fed, barks = threading.Event(), []

    def watch():
        while fed.wait(60):
            fed.clear()
        barks.append(time.perf_counter())

    start = time.perf_counter()
    dog = threading.Thread(target=watch)
    dog.start()
    for seconds in (50, 50, 500):
        time.sleep(seconds)
        fed.set()
    return round(barks[0] - start), dog.is_alive()


@timed
def timeouts():
    items = queue.Queue()
    late = threading.Thread(target=lambda: (time.sleep(2500), items.put(1)))
    late.start()
    misses = 0
    while True:
        try:
            items.get(timeout=1000)
            return misses
        except queue.Empty:
            misses += 1


@timed
def held_locks():
    lock = threading.Lock()
    logging.basicConfig(level=logging.INFO)

    def hold():
        logging.info("%s", jnp.sum(batch))  # which waits for the fleet under the handler's lock
        with lock:
            time.sleep(1)

    holders = [threading.Thread(target=hold) for _ in range(3)]
    for holder in holders:
        holder.start()
    for holder in holders:
        holder.join()


@timed
def polling():
    done = []
    threading.Thread(target=lambda: (time.sleep(0.1), done.append(1))).start()
    while not done:
        time.sleep(0)


def beat():
    while True:
        time.sleep(1)


def outlive():
    while threading.main_thread().is_alive():
        time.sleep(10)
    print("outlived")


threading.Thread(target=beat, daemon=True).start()
threading.Thread(target=outlive).start()
time.sleep(1)
