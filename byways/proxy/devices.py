"""Describes the fleet to a client that has just connected."""

from byways.cluster.topology import Fleet
from byways.proxy.protocol import Message
from byways.proxy.wire import write_attributes

MEMORY_KINDS = ("device", "pinned_host", "unpinned_host")


def describe_fleet(fleet: Fleet, slices: tuple[int, ...], response: Message) -> None:
    """Fills in an `InitResponse`. The client addresses all of `slices`, and numbers them from 0."""
    response.platform_name = "tpu"  # so that JAX lowers programs as it does for the hardware
    response.platform_version = "Pathways (emulated by Byways)"
    response.runtime_type = "pathways"
    each = fleet.shape.devices
    devices = {d: i for i, own in enumerate(slices) for d in range(own * each, (own + 1) * each)}
    response.primary_device_ids.extend(devices)
    response.addressable_device_ids.extend([*devices, *(fleet.devices + d for d in devices)])
    for on_cpu in (False, True):
        for device, slice_index in devices.items():
            _describe_device(fleet, device, slice_index, on_cpu, response)


def _describe_device(
    fleet: Fleet, device: int, slice_index: int, on_cpu: bool, response: Message
) -> None:
    """Each TPU device has a CPU device beside it, for colocated Python."""
    number, kinds = device + on_cpu * fleet.devices, MEMORY_KINDS[:1] if on_cpu else MEMORY_KINDS
    coords, core = fleet.coords_of(device).tolist(), device % fleet.chip.devices
    text = (
        f"device({number},{'CPU' if on_cpu else 'TPU'}_DEVICE,"
        f"coords=[{','.join(map(str, [*coords, core]))}],"
        f"vtask={fleet.host_of(device) % fleet.shape.hosts},slice={slice_index},"
        f"default_mem=device,mem_spaces={len(kinds)})"
    )
    memories = range(number * len(MEMORY_KINDS), number * len(MEMORY_KINDS) + len(kinds))
    message = response.all_devices.add(
        id=number,
        local_device_id=number,
        local_hardware_id=number,
        platform_name="cpu" if on_cpu else "tpu",
        device_kind="cpu" if on_cpu else fleet.chip.device_kind,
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
    for kind_id, (memory, kind) in enumerate(zip(memories, kinds, strict=True)):
        name = f"memory({memory},{kind},device={number})"
        response.memories.add(
            id=memory,
            memory_space_kind=kind,
            kind_id=kind_id,
            device_ids=[number],
            debug_string=name,
            to_string=name,
        )
