"""Plugin programs: JSON requests that pathwaysutils compiles and runs like XLA programs."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass

from byways.cluster.errors import UnsupportedError
from byways.cluster.topology import Devices
from byways.programs.compiler import shardings
from byways.proxy.arrays import Array, Spec
from byways.proxy.persistence import Persistence, read_request

_MENDS = {
    "profileRequest": "the run's trace.json.gz holds the simulated timeline",
}


@dataclass(frozen=True)
class Reshard:
    """The request names the shardings of its results. Their shapes come with the arguments."""

    argument_devices: Devices
    devices: tuple[Devices, ...]
    result_shardings: list[bytes]
    memory_kinds: tuple[str, ...]
    donate: bool

    def result_specs(self, arguments: Sequence[Array]) -> list[Spec]:
        places = zip(self.devices, self.result_shardings, self.memory_kinds, strict=True)
        return [
            Spec(
                array.spec.dtype,
                shardings.tiling_of(sharding, array.spec.tiling.shape, len(devices)),
                devices,
                memory_kind,
            )
            for array, (devices, sharding, memory_kind) in zip(arguments, places, strict=True)
        ]


def read_plugin(data: bytes) -> Reshard | Persistence:
    [(kind, request)] = json.loads(data[data.index(b"{") :]).items()
    if kind.startswith("bulk_persistence_"):
        return read_request(request)
    if kind != "reshardRequest":
        mend = _MENDS.get(kind, "only resharding and persistence are")
        raise UnsupportedError(f"the Pathways plugin program {kind} is not supported; {mend}")
    targets = request["outSharding"]
    return Reshard(
        tuple(request["inSharding"][0]["devices"]["device_ids"]),
        tuple(tuple(target["devices"]["device_ids"]) for target in targets),
        [base64.b64decode(target["xla_hlo_sharding"]) for target in targets],
        tuple(target.get("memory_kind") or "device" for target in targets),
        request.get("donateInput", False),
    )
