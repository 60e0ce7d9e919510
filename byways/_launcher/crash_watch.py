"""Saves the results when native code, such as XLA's compiler, crashes an embedded fleet.

The thread that crashed is held for a few seconds, in which another thread writes what has been
recorded. If that one cannot run, as when the crash holds the GIL, the crash takes its course.
"""

import ctypes
import faulthandler
import os
import signal
import threading
from collections.abc import Callable

_FATAL_SIGNALS = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGSEGV)


def on_crash(save: Callable[[str], None]) -> None:
    """`save` is told the kind of crash, and then the process ends. This needs glibc."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "sysv_signal"):
        return
    # As a handler, `sleep` takes the signal's number, 6 to 11, for seconds. `sysv_signal` installs
    # it for one use, and `faulthandler` calls it after writing to the pipe.
    for number in _FATAL_SIGNALS:
        libc.sysv_signal(number, libc.sleep)
    reader, writer = os.pipe()
    faulthandler.enable(writer, all_threads=False)

    def watch() -> None:
        with open(reader, errors="replace") as report:
            kind = report.readline().strip().removeprefix("Fatal Python error: ")
            try:
                save(kind)
            finally:
                os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
