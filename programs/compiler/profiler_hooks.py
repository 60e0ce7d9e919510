"""The private parts of JAX and pathwaysutils through which `jax.profiler` reaches the fleet.

JAX's own functions stay, with their checks and their files. Only the session under them changes.
"""

import shutil
import tempfile
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

_RUNS = "plugins/profile"


class Profiler(Protocol):
    """Takes the fleet's profiles."""

    def is_on_fleet(self) -> bool: ...

    def start(self) -> None: ...

    def stop(self) -> bytes:
        """Returns a serialized `XSpace`."""

    def local_folder(self, log_dir: str) -> str: ...

    def skip_server(self, port: int) -> None: ...


class _Session:
    """Stands in for jaxlib's `ProfilerSession`, which would profile the CPUs in wall time."""

    def __init__(self, profiler: Profiler, export: Callable[[bytes, str], None]) -> None:
        self._profiler = profiler
        self._export = export
        profiler.start()

    def stop(self) -> bytes:
        return self._profile

    def stop_and_export(self, log_dir: str) -> None:
        self._export(self._profile, self._profiler.local_folder(log_dir))

    def stop_and_get_profile_data(self) -> Any:
        import jax

        return jax.profiler.ProfileData.from_serialized_xspace(self._profile)

    @cached_property
    def _profile(self) -> bytes:
        """After a failed export, JAX stops the same session again."""
        return self._profiler.stop()


def _export(session_class: Any, session_id: str, profile: bytes, folder: str) -> None:
    """Before jax 0.12 only a session can write XProf's files, and it names them by the time."""
    from jaxlib import _profiler

    options = _profiler.ProfileOptions()
    options.host_tracer_level = 0
    options.python_tracer_level = 0
    session = session_class(options)
    session.stop()
    with tempfile.TemporaryDirectory() as draft:
        session.export(profile, draft)
        [run] = Path(draft, _RUNS).iterdir()
        shutil.copytree(run, Path(folder, _RUNS, session_id or run.name), dirs_exist_ok=True)


def install(profiler: Profiler) -> None:
    from jax._src import profiler as jax_profiler
    from jaxlib import _profiler

    real_session = _profiler.ProfilerSession

    def session(options: Any = None) -> _Session:
        session_id = options.session_id if options else ""
        return _Session(profiler, partial(_export, real_session, session_id))

    def start_server(port: int) -> object:
        profiler.skip_server(port)
        return object()

    _replace(profiler, _profiler, "ProfilerSession", session)
    _replace(profiler, _profiler, "start_server", start_server)
    perfetto = jax_profiler._write_perfetto_trace_file
    local = profiler.local_folder
    _replace(profiler, jax_profiler, perfetto.__name__, lambda path: perfetto(local(str(path))))
    if real_export := getattr(_profiler, "export_to_xprof", None):  # since jax 0.12

        def export_to_xprof(data: Any, log_dir: str, session_id: str = "") -> None:
            real_export(data, local(log_dir), session_id=session_id)

        _replace(profiler, _profiler, "export_to_xprof", export_to_xprof)


def bypass_pathways(profiler: Profiler, module: ModuleType) -> None:
    """`pathwaysutils.profiling` would ask Pathways' workers to write to a bucket, and then JAX."""

    def start_trace(log_dir: Any, *, max_num_hosts: int = 1, **options: Any) -> Any:
        return module._original_start_trace(log_dir, **options)

    def start_server(port: int, requires_backend: bool = True) -> None:
        profiler.skip_server(port)

    _replace(profiler, module, "start_trace", start_trace)
    _replace(profiler, module, "stop_trace", module._original_stop_trace)
    _replace(profiler, module, "start_server", start_server)
    _replace(profiler, module, "stop_server", lambda: None)


def _replace(profiler: Profiler, module: Any, name: str, on_fleet: Callable[..., Any]) -> None:
    """With no fleet, as in a forked child, the real function still runs."""
    real = getattr(module, name)

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (on_fleet if profiler.is_on_fleet() else real)(*args, **kwargs)

    setattr(module, name, choose)
