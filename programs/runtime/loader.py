"""Turns a program's source into something that a host can run."""

from functools import cached_property
from typing import TYPE_CHECKING

from byways.programs.runtime import instructions as do
from byways.programs.runtime.execution import Executable

if TYPE_CHECKING:
    from byways.programs.compiler.colocated import PythonHost
    from byways.programs.compiler.cpu_runtime import CpuDevices


class Loader:
    """Compiles programs for one host.

    Loading JAX takes seconds and 150 MiB, and many hosts only ever hold shards. So it is imported
    for the first program.
    """

    def __init__(self, process: int) -> None:
        self._process = process

    def load(self, source: do.Source) -> Executable:
        if isinstance(source, do.PythonSource):
            return self._python_host.load(source)
        return self._cpu_devices.load(source)

    def warm_up(self) -> None:
        from byways.programs.compiler import cpu_runtime  # noqa: F401

    @cached_property
    def _cpu_devices(self) -> "CpuDevices":
        from byways.programs.compiler.cpu_runtime import CpuDevices

        return CpuDevices()

    @cached_property
    def _python_host(self) -> "PythonHost":
        from byways.programs.compiler.colocated import PythonHost

        return PythonHost(self._process)
