"""The pytest plugin of jax_tests.py: it picks the sample, and records each test as it goes."""

import hashlib
import importlib
import json
import os
from collections import defaultdict
from pathlib import Path

SETTINGS = json.loads(os.environ["SAMPLE"])
LOG = Path(SETTINGS["log"])


def record(test, outcome, reason="", wall_seconds=0):
    fields = {"test": test, "outcome": outcome, "reason": reason, "wall_seconds": wall_seconds}
    with LOG.open("a") as log:
        log.write(json.dumps(fields) + "\n")


def pytest_configure(config):
    """JAX's wheel leaves out some helpers that its tests import. They come from the checkout."""
    for name in ("jax._src", "jax._src.pallas"):
        folder = Path(SETTINGS["checkout"], *name.split("."))
        importlib.import_module(name).__path__.append(str(folder))


def rank(item):
    return hashlib.sha256((SETTINGS["salt"] + item.nodeid).encode()).digest()


def pytest_collection_modifyitems(items):
    lines = LOG.read_text().splitlines() if LOG.exists() else []
    done = {json.loads(line)["test"] for line in lines}
    by_file = defaultdict(list)
    for item in items:
        by_file[item.path].append(item)
    chosen = {
        item for own in by_file.values() for item in sorted(own, key=rank)[: SETTINGS["each"]]
    }
    items[:] = [item for item in items if item in chosen and item.nodeid not in done]


def pytest_collectreport(report):
    if report.failed:
        record(report.nodeid, "failed", str(report.longrepr)[-500:])


def pytest_runtest_logstart(nodeid):
    record(nodeid, "crashed or hung")


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        crash = getattr(report.longrepr, "reprcrash", None)
        reason = crash.message if crash else str(report.longrepr or "")
        if "IFRT proxy server was terminated" in reason:
            os._exit(1)  # the fleet has died, so the test stays recorded as a crash
        record(report.nodeid, report.outcome, reason[:1500], round(report.duration, 2))
