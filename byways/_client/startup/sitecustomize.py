"""Runs first in each Python that a shell launcher starts, and puts the JAX programs on the fleet.

A program whose own source imports JAX joins at once. Any other joins if it comes to import JAX, and
until then is plain Python. So this file is quick to load: it needs only the standard library, of
any interpreter. `byways/_client/command.py` puts its folder on PYTHONPATH.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import time
from importlib.machinery import ModuleSpec, PathFinder

_CLOCKS = ("time", "time_ns", "perf_counter", "perf_counter_ns", "sleep")
_FOLDER = os.path.dirname(__file__)
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(_FOLDER))


def _main() -> None:
    """The script's own children find neither this file nor the launcher's folder."""
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    _run_hidden_sitecustomize()
    folder = os.environ.get("BYWAYS_COMMAND_FOLDER")
    if folder is None:
        return
    python = _Python(folder)
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        python.note("cpu")
        return
    python.note("started")
    if python.has_byways():  # any other may be a tool such as `poetry run`, which starts the script
        del os.environ["BYWAYS_COMMAND_FOLDER"]
        os.environ["JAX_PLATFORMS"] = "cpu"
        if _imports_jax(_main_source()):
            python.join()
            return
        python.watch_clocks()
    sys.meta_path.insert(0, python)


def _run_hidden_sitecustomize() -> None:
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


class _Python:
    """This process, until it joins. As a finder of modules, it finds none and waits for JAX."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._pid = os.getpid()
        self._module = _main_module()
        self._clocks: list[_EarlyClock] = []
        self._has_joined = False
        self._is_launchers = os.environ.get("BYWAYS_PYTHON_PREFIX") == sys.prefix

    def has_byways(self) -> bool:
        is_recent = sys.version_info[:2] >= (3, 11)
        return self._is_launchers or (is_recent and importlib.util.find_spec("byways") is not None)

    def note(self, what: str) -> None:
        with open(os.path.join(self._folder, what), "a"):
            pass

    def watch_clocks(self) -> None:
        self._clocks = [_EarlyClock(name) for name in _CLOCKS]
        for clock in self._clocks:
            setattr(time, clock.__name__, clock)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """A search alone, as for whether JAX is installed, is no import."""
        if self._has_joined or os.getpid() != self._pid:
            return None
        if name == "jax._src":  # another finder, or a lazy loader, has begun to load JAX
            _refuse(
                "JAX was loaded in a way that Byways cannot follow; `import jax` in the main file"
            )
        if name not in ("jax", "byways"):
            return None
        if sys._getframe(2).f_globals.get("__name__") == "importlib.util":
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        """Python makes an empty one."""

    def exec_module(self, module: object) -> None:
        """Joins outside the search, which holds Python's lock on all imports."""
        name = module.__name__  # type: ignore[attr-defined]
        del sys.modules[name]
        self.join()
        importlib.import_module(name)

    def join(self) -> None:
        self._has_joined = True
        for clock in self._clocks:
            setattr(time, clock.__name__, clock.real)
        try:
            if self._is_launchers and "byways" not in sys.modules:
                _import_launchers_byways()
            from byways._client import command
        except (ImportError, SyntaxError) as error:
            _refuse(
                f"{sys.executable} cannot import Byways ({error}), so its JAX would miss the "
                "fleet; install Byways there, or have the launcher start plain `python`"
            )
        command.join(self._folder, self._module)
        self._replace_early_clocks()

    def _replace_early_clocks(self) -> None:
        """Where `from time import time` has bound them."""
        if not self._clocks:
            return
        for module in list(sys.modules.values()):
            names = vars(module) if type(module) is type(sys) else {}  # a lazy one would load
            for name, value in list(names.items()):
                if type(value) is _EarlyClock:
                    names[name] = getattr(time, value.__name__)
        places = [clock.first_use for clock in self._clocks if clock.first_use]
        if places and not hasattr(time.time, "__self__"):  # which under --wall-clock is built in
            sys.stderr.write(
                f"byways: warning: {places[0]} used the real clock, since JAX was not yet "
                "imported, so an interval from there is wrong; add `import jax` to the main file\n"
            )


class _EarlyClock:
    """Stands for a function of `time` until JAX is imported, and notes the user's first call."""

    def __init__(self, name: str) -> None:
        self.__name__ = name
        self.__module__ = "time"
        self.real = getattr(time, name)
        self.first_use: str | None = None

    def __call__(self, *args: object) -> object:
        caller = sys._getframe().f_back
        if caller is not None and self.first_use is None:
            file = caller.f_code.co_filename
            is_installed = file.startswith((sys.prefix, sys.base_prefix, "<frozen"))
            if not is_installed:
                self.first_use = f"{file}:{caller.f_lineno}"
        return self.real(*args)

    def __reduce__(self) -> str:
        return self.__name__


def _refuse(reason: str) -> None:
    """An exception could be caught, and the program go on with CPUs."""
    sys.stderr.write(f"byways: error: {reason}\n")
    sys.stderr.flush()
    os._exit(2)


def _import_launchers_byways() -> None:
    """The launcher may have replaced the PYTHONPATH that led to it."""
    spec = PathFinder.find_spec("byways", [os.path.dirname(_PACKAGE_FOLDER)])
    if spec is not None and spec.loader is not None:
        sys.modules["byways"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["byways"])


def _main_module() -> str | None:
    if sys.argv[0] != "-m" or not hasattr(sys, "orig_argv"):
        return None
    word = sys.orig_argv[-len(sys.argv)]
    return word.partition("m")[2] if word.startswith("-") else word  # as in -umpackage


def _main_source() -> bytes:
    """Empty if reading it would take it from Python, as from a pipe."""
    if sys.argv[0] == "-c":
        return os.fsencode(sys.orig_argv[-len(sys.argv)])
    files = [sys.argv[0]]
    module = _main_module()
    if module is not None:
        stems = [os.path.join(entry, *module.split(".")) for entry in ("", *sys.path)]
        files = [stem + ending for stem in stems for ending in (".py", "/__main__.py")]
    for path in files:
        if os.path.isfile(path) and os.access(path, os.R_OK):
            with open(path, "rb") as file:
                return file.read()
    return b""


def _imports_jax(source: bytes) -> bool:
    if b"jax" not in source:
        return False
    import ast

    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # which Python is about to report
        return False
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    return any(name.partition(".")[0] == "jax" for name in names)


if __name__ == "sitecustomize":
    _main()
