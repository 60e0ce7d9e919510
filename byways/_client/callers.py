"""Tells the script's code, which lives in simulated time, from libraries, which keep real time."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from types import FrameType

# These wait for the fleet, on threads of their own or in loops that sleep.
_PATHWAYS_CLIENTS = ("pathwaysutils", "orbax.checkpoint.experimental.v1._src.training.pathways")
_NEVER_THE_SCRIPT = frozenset({"byways", "jax", "jaxlib", "orbax"})  # even from a checkout
# These import JAX, but their timeouts guard real work.
_INFRASTRUCTURE = frozenset(
    {"etils", "ray", "tensorflow", "torch", "xprof"}
    | {"ml_goodput_measurement", "cloud_accelerator_diagnostics", "google", "wandb", "datasets"}
)
_LOADERS = frozenset({"grain"})  # which run the script's code on threads of their own
# These only wait on behalf of whoever calls them.
_GO_BETWEENS = frozenset(
    {"threading", "queue", "concurrent.futures._base", "concurrent.futures.thread"}
    | {"tqdm.std", "tqdm.contrib.concurrent", "rich.progress"}
)
_THREADS_PACKAGE = "byways._client.threads."


class Callers:
    """Decides whether a frame is the script's.

    With a `main_package`, the script is all that is not installed, that package, and frameworks,
    which are the installed packages that import JAX. With none, it is Pathways' own clients alone.
    """

    def __init__(self, main_package: str | None) -> None:
        own = ("__main__", main_package, "byways.examples", "timeit") if main_package else ()
        self.includes_user = main_package is not None
        self._prefixes = tuple(f"{package}." for package in (*_PATHWAYS_CLIENTS, *own))
        self._frameworks = set(_LOADERS)
        self._modules_when_refused: dict[str, int] = {}  # by package

    def is_script(self, frame: FrameType) -> bool:
        module = module_of(frame)
        if f"{module}.".startswith(self._prefixes):
            return True
        if not self.includes_user:
            return False
        package = module.partition(".")[0]
        if package in _NEVER_THE_SCRIPT:
            return False
        is_installed = frame.f_code.co_filename.startswith(("<", *installed_folders()))
        return not is_installed or self._is_framework(package)

    def is_for_script(self, frame: FrameType | None) -> bool:
        """Looks past `threading` and the like. An executor's worker has no other frames."""
        while frame is not None:
            module = module_of(frame)
            if module not in _GO_BETWEENS and not module.startswith(_THREADS_PACKAGE):
                return self.is_script(frame)
            frame = frame.f_back
        return True

    def _is_framework(self, package: str) -> bool:
        if package in self._frameworks:
            return True
        if package in _INFRASTRUCTURE or package in sys.stdlib_module_names:
            return False
        if self._modules_when_refused.get(package) == len(sys.modules):
            return False
        if _imports_jax(package):
            self._frameworks.add(package)
            return True
        self._modules_when_refused[package] = len(sys.modules)
        return False


def runs_a_target(frame: FrameType) -> bool:
    """Whether it calls what a thread was given to do, as in `pool.submit(time.sleep, 1)`."""
    return frame.f_code.co_name == "run" and module_of(frame) in _GO_BETWEENS


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def stack_of(frame: FrameType | None) -> Iterator[FrameType]:
    """From the innermost frame outwards."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def _imports_jax(package: str) -> bool:
    """Reads the modules' own dictionaries, since a lazy module would load on any attribute."""
    modules = sys.modules.copy()
    if "jax" not in modules:
        return False
    names = {"jax": modules["jax"], "jnp": modules.get("jax.numpy", modules["jax"])}
    prefix = f"{package}."
    own = (module for name, module in modules.items() if name == package or name.startswith(prefix))
    namespaces = (
        object.__getattribute__(m, "__dict__") for m in own if issubclass(type(m), type(sys))
    )
    return any(space.get(name) is module for space in namespaces for name, module in names.items())


@cache
def installed_folders() -> tuple[str, ...]:
    """Of the standard library and of installed packages. Each ends in a separator."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(folder, "") for folder in folders)
