"""What `compiled.as_text()` shows. With no TPU compiler there is no HLO, so it is Shardy's module.

People search that text for collectives, host memory and kernels' metadata as HLO writes them. A
header gives those.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from byways.programs.compiler import modules
from byways.programs.compiler.reader import read_program
from byways.programs.cost.ir import Port, Tensor
from byways.programs.cost.kinds import COLLECTIVES
from byways.programs.cost.simplify import simplify

_HOST_MEMORY = "S(5)"
_HLO_NAMES = {"halo": "collective-permute", "to_host": f"copy-start to {_HOST_MEMORY}"}


def program_text(code: bytes) -> str:
    with modules.open_module(code) as module:
        program = read_program(module)
        kernels = list(_kernel_metadata(module))
        body = str(module)
    signature = f"({_layouts(program.arguments)})->({_layouts(program.results)})"
    lines = ["Partitioned by Shardy. On one device:", f"entry_computation_layout={{{signature}}}"]
    for op in simplify(program.body).walk():
        if op.kind in COLLECTIVES or op.kind in _HLO_NAMES:
            name = _HLO_NAMES.get(op.kind, op.kind.replace("_", "-"))
            lines.append(f"{_shape(op.outputs[0])} {name}({_shape(op.inputs[0])}) {op.source}")
    return "".join(f"// {line}\n" for line in lines + kernels) + body


def _kernel_metadata(module: Any) -> Iterator[str]:
    for op in modules.all_operations(module.operation):
        if "mhlo.frontend_attributes" not in op.attributes:
            continue
        frontend = op.attributes["mhlo.frontend_attributes"]
        if "kernel_metadata" in frontend:
            metadata = "".join(frontend["kernel_metadata"].value.splitlines())
            yield f"custom-call kernel_metadata={metadata}"


def _shape(tensor: Tensor) -> str:
    return f"{tensor.dtype}[{','.join(map(str, tensor.shape))}]"


def _layouts(ports: Iterable[Port]) -> str:
    def layout(port: Port) -> str:
        order = ",".join(map(str, port.minor_to_major))
        return f"{{{order}}}" if port.on_device else f"{{{order}:{_HOST_MEMORY}}}"

    return ", ".join(_shape(port.tensor) + layout(port) for port in ports)
