"""The `byways` command, which also saves the train step as an embedded controller receives it.

    python saving_launcher.py FILE run --embedded ...

The StableHLO goes to FILE.mlirbc and its devices to FILE.devices.json, before it is priced.
"""

import json
import sys
from pathlib import Path

from byways._cli import main
from byways.programs.protocol import xla_executable

analyse = xla_executable.analyse
stem = sys.argv.pop(1)


def save_and_analyse(settings, code, devices, *args, **kwargs):
    if b"jit_train_step" in code:
        Path(f"{stem}.mlirbc").write_bytes(code)
        Path(f"{stem}.devices.json").write_text(json.dumps(devices))
    return analyse(settings, code, devices, *args, **kwargs)


xla_executable.analyse = save_and_analyse
main()
