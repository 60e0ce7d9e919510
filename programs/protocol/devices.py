"""The devices as a client sees them: each TPU device, and a CPU device beside it.

The client numbers the CPU devices after the TPUs. To the controller they are a kind of memory.
"""

from dataclasses import replace

from byways.cluster.topology import Devices, Fleet
from byways.programs.graph import ON_CPU, ArraySpec
from byways.programs.protocol.messages import Message
from byways.programs.protocol.wire import write_attributes

MEMORY_KINDS = ("device", "pinned_host", "unpinned_host")


def is_on_cpu(fleet: Fleet, ids: Devices) -> bool:
    return bool(ids) and ids[0] >= fleet.devices


def cpu_ids(fleet: Fleet, devices: Devices) -> Devices:
    return tuple(device + fleet.devices for device in devices)


def tpus_beside(fleet: Fleet, ids: Devices) -> Devices:
    return tuple(number - fleet.devices for number in ids)


def from_client(fleet: Fleet, spec: ArraySpec) -> ArraySpec:
    if not is_on_cpu(fleet, spec.devices):
        return spec
    return replace(
        spec, devices=tpus_beside(fleet, spec.devices), memory_kind=ON_CPU + spec.memory_kind
    )


def for_client(fleet: Fleet, spec: ArraySpec) -> ArraySpec:
    if not spec.is_on_cpu:
        return spec
    memory_kind = spec.memory_kind.removeprefix(ON_CPU)
    return replace(spec, devices=cpu_ids(fleet, spec.devices), memory_kind=memory_kind)


def devices_of(fleet: Fleet, slices: tuple[int, ...]) -> Devices:
    each = fleet.shape.devices
    return tuple(index * each + offset for index in slices for offset in range(each))


def describe_fleet(fleet: Fleet, slices: tuple[int, ...], response: Message) -> None:
    """Fills in an `InitResponse`. The client addresses all of `slices`, and numbers them from 0."""
    response.platform_name = "tpu"  # so that JAX lowers programs as it does for the hardware
    response.platform_version = "Pathways (emulated by Byways)"
    response.runtime_type = "pathways"
    write_attributes(response.client_attributes, {"serialize_with_sdy": True})
    devices = devices_of(fleet, slices)
    ids = (*devices, *cpu_ids(fleet, devices))
    response.primary_device_ids.extend(devices)
    response.addressable_device_ids.extend(ids)
    for number in ids:
        slice_index = slices.index(fleet.slice_of(number % fleet.devices))
        _describe_device(fleet, number, slice_index, response)


def _describe_device(fleet: Fleet, number: int, slice_index: int, response: Message) -> None:
    device = number % fleet.devices
    platform = "tpu" if number == device else "cpu"
    coords = fleet.coords_of(device).tolist()
    core = device % fleet.chip.devices
    text = (
        f"device({number},{platform.upper()}_DEVICE,"
        f"coords=[{','.join(map(str, [*coords, core]))}],"
        f"logical_task={fleet.host_of(device) % fleet.shape.hosts},slice={slice_index},"
        f"default_mem=device,mem_spaces={len(MEMORY_KINDS)})"
    )
    memories = range(number * len(MEMORY_KINDS), number * len(MEMORY_KINDS) + len(MEMORY_KINDS))
    message = response.all_devices.add(
        id=number,
        local_device_id=number,
        local_hardware_id=number,
        platform_name=platform,
        device_kind=fleet.chip.device_kind if platform == "tpu" else "cpu",
        default_memory_id=memories[0],
        memory_ids=memories,
        debug_string=text,
        to_string=text,
    )
    attributes = {
        "slice_index": slice_index,
        "coords": coords,
        "core_on_chip": core,
        "num_cores": fleet.chip.cores // fleet.chip.devices,
        "colocation_id": device,
    }
    write_attributes(message.attributes, attributes)
    for kind_id, (memory, kind) in enumerate(zip(memories, MEMORY_KINDS, strict=True)):
        name = f"memory({memory},{kind},device={number})"
        response.memories.add(
            id=memory,
            memory_space_kind=kind,
            kind_id=kind_id,
            device_ids=[number],
            debug_string=name,
            to_string=name,
        )
