"""Runs the user's script as Python would, with the fleet as its backend."""

import json
import os
import runpy
import signal
import sys
import threading
from dataclasses import dataclass
from types import TracebackType

from byways._client import adaptations
from byways._client.connection import Connection


@dataclass(frozen=True)
class Launch:
    """What the launcher passes, as JSON. It holds the other end of the pipe `lifeline`."""

    target: str
    tpu: str
    slices: int
    wish_json: str | None
    program: str
    is_module: bool
    wall_clock: bool
    lifeline: int | None


def main() -> None:
    launch = Launch(**json.loads(sys.argv[1]))
    sys.argv[:] = [launch.program, *sys.argv[2:]]
    if launch.lifeline is not None:
        os.set_inheritable(launch.lifeline, False)
        threading.Thread(target=_die_with_launcher, args=[launch.lifeline], daemon=True).start()
    adaptations.adapt_jax(Connection(launch.target, launch.tpu, launch.slices, launch.wish_json))
    adaptations.adapt_libraries()
    if not launch.wall_clock:
        adaptations.adapt_clocks(launch.program.split(".")[0] if launch.is_module else "__main__")
    sys.excepthook = _print_without_own_frames
    if launch.is_module:
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(launch.program)  # type: ignore[attr-defined]
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(launch.program)))
        _run_file(os.path.abspath(launch.program))


def _run_file(path: str) -> None:
    """Unlike `runpy.run_path`, this leaves the script as `__main__` for its threads and atexit."""
    namespace = vars(sys.modules["__main__"])
    namespace["__file__"] = path
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, namespace)


def _die_with_launcher(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.kill(os.getpid(), signal.SIGKILL)


def _print_without_own_frames(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    own = ("<string>", "<frozen runpy>", __file__)
    while trace is not None and trace.tb_frame.f_code.co_filename in own:
        trace = trace.tb_next
    sys.__excepthook__(kind, error.with_traceback(trace), trace)
