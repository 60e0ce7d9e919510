import os
import tempfile

import hypothesis
import pytest

# Set before JAX loads. The CPU devices give the reference values.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "48"
os.environ["PJRT_NPROC"] = "96"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # the programs are tiny
os.environ["TPU_SKIP_MDS_QUERY"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.pop("RAY_ADDRESS", None)
_CACHE = tempfile.TemporaryDirectory(prefix="byways-cache-")
os.environ["XDG_CACHE_HOME"] = _CACHE.name

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two workers, each with the one cluster that its tests share."""
    for item in items:
        item.add_marker(
            pytest.mark.xdist_group("command" if "command" in item.path.parts[-2] else "fleet")
        )
