"""Plugin programs: JSON requests that a client compiles and runs like XLA programs."""

import base64
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from byways.cluster.errors import UnsupportedError
from byways.programs.compiler import shardings
from byways.programs.graph import ArraySpec
from byways.programs.protocol import persistence, side_channel
from byways.programs.protocol.executable import Executable, Launch
from byways.programs.protocol.handles import Handles


class Reshard(Executable):
    """pathwaysutils' reshard. It names its results' shardings; shapes come with the arguments."""

    def __init__(self, request: Mapping[str, Any]) -> None:
        targets = request["outSharding"]
        self.device_ids = tuple(request["inSharding"][0]["devices"]["device_ids"])
        self.result_shardings = [base64.b64decode(each["xla_hlo_sharding"]) for each in targets]
        self.result_memory_kinds = [each.get("memory_kind") or "device" for each in targets]
        self._result_devices = [tuple(each["devices"]["device_ids"]) for each in targets]
        self._donates = request.get("donateInput", False)

    async def launch(
        self, handles: Handles, arguments: Sequence[int], kept: Collection[int]
    ) -> Launch:
        sources = [handles[handle] for handle in arguments]
        targets = []
        for index, devices in enumerate(self._result_devices):
            source = sources[index].spec
            sharding = self.result_shardings[index]
            target = ArraySpec(
                dtype=source.dtype,
                tiling=shardings.tiling_of(sharding, source.tiling.shape, len(devices)),
                devices=devices,
                memory_kind=self.result_memory_kinds[index],
            )
            targets.append(handles.own_spec(target))
        results = handles.client.transfer(sources, targets, reshard=True)
        donated = set(range(len(sources))).difference(kept) if self._donates else ()
        return Launch(results, donated=donated)


class NameArrays(Executable):
    """Byways' own plugin, since only JAX knows an array's handle.

    It adds its arguments to the group that the client has opened for `wait_any`.
    """

    def __init__(self, request: Mapping[str, Any]) -> None:
        self.device_ids = tuple(request["device_ids"])

    async def launch(
        self, handles: Handles, arguments: Sequence[int], kept: Collection[int]
    ) -> Launch:
        handles.named_groups[-1] += handles.intact(arguments)
        return Launch()


_KINDS: Mapping[str, Callable[[Mapping[str, Any]], Executable]] = {
    "reshardRequest": Reshard,
    "bulk_persistence_write_request": persistence.Write,
    "bulk_persistence_read_request": persistence.Read,
    "persistenceWriteRequest": lambda request: persistence.Write({"write_requests": [request]}),
    "persistenceReadRequest": lambda request: persistence.Read({"read_requests": [request]}),
    side_channel.NAMING_PLUGIN: NameArrays,
}
_WORKAROUNDS = {"profileRequest": "the run's trace.json.gz holds the simulated timeline"}


def read_plugin(data: bytes) -> Executable:
    [(kind, request)] = json.loads(data[data.index(b"{") :]).items()
    if kind not in _KINDS:
        workaround = _WORKAROUNDS.get(kind, "only resharding and persistence are")
        raise UnsupportedError(f"the Pathways plugin program {kind} is not supported; {workaround}")
    return _KINDS[kind](request)
