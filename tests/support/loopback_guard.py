"""The environment of every process that a test starts."""

import os
import sys
from pathlib import Path

SUPPORT = Path(__file__).parent


def guarded_environment(log):
    """Picks this checkout and this Python. `sitecustomize` notes in `log` what left loopback."""
    return os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join([str(SUPPORT), str(SUPPORT.parents[1])]),
        "OFF_LOOPBACK_LOG": str(log),
    }
