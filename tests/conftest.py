import os
import tempfile
from importlib.metadata import version

import hypothesis
import pytest

# Set before JAX loads. The CPU devices give the reference values.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "48"
os.environ["PJRT_NPROC"] = "96"
# The programs are tiny, so compiling them takes far longer than running them. With later versions,
# the first flag makes the fleet and the reference round differently.
if version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ["TPU_SKIP_MDS_QUERY"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.pop("RAY_ADDRESS", None)
if "PYTEST_XDIST_WORKER" not in os.environ:  # the workers share it
    _CACHE = tempfile.TemporaryDirectory(prefix="byways-cache-")
    os.environ["XDG_CACHE_HOME"] = _CACHE.name

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a cluster or a fleet go to one worker, first. The rest go file by file."""

    def group(item):
        shares_cluster = {"cluster"} & {*item.fixturenames}
        return "cluster" if shares_cluster else "fleet" if "fleet" in item.fixturenames else "own"

    items.sort(key=group)
    for item in items:
        name = item.path.stem if group(item) == "own" else group(item)
        item.add_marker(pytest.mark.xdist_group(name))
