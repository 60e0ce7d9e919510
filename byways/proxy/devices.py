"""Describes the fleet to a client that has just connected."""

from byways.cluster.topology import Fleet
from byways.proxy.protocol import Message
from byways.proxy.wire import write_attributes

MEMORY_KINDS = ("device", "pinned_host", "unpinned_host")


def describe_fleet(fleet: Fleet, response: Message) -> None:
    """Fills in an `InitResponse`. As on Pathways, the one client addresses every device."""
    response.platform_name = "tpu"  # so that JAX lowers programs as it does for the hardware
    response.platform_version = "Pathways (emulated by Byways)"
    response.runtime_type = "pathways"
    response.primary_device_ids.extend(range(fleet.devices))
    response.addressable_device_ids.extend(range(fleet.devices))
    for device in range(fleet.devices):
        _describe_device(fleet, device, response)


def _describe_device(fleet: Fleet, device: int, response: Message) -> None:
    coords, core = fleet.coords_of(device).tolist(), device % fleet.chip.devices
    text = (
        f"device({device},TPU_DEVICE,coords=[{','.join(map(str, [*coords, core]))}],"
        f"vtask={fleet.host_of(device) % fleet.shape.hosts},slice={fleet.slice_of(device)},"
        f"default_mem=device,mem_spaces={len(MEMORY_KINDS)})"
    )
    memories = range(device * len(MEMORY_KINDS), (device + 1) * len(MEMORY_KINDS))
    message = response.all_devices.add(
        id=device,
        local_device_id=device,
        local_hardware_id=device,
        platform_name="tpu",
        device_kind=fleet.chip.device_kind,
        default_memory_id=memories[0],
        memory_ids=memories,
        debug_string=text,
        to_string=text,
    )
    attributes = {
        "slice_index": fleet.slice_of(device),
        "coords": coords,
        "core_on_chip": core,
        "num_cores": fleet.chip.cores // fleet.chip.devices,
    }
    write_attributes(message.attributes, attributes)
    for kind_id, (memory, kind) in enumerate(zip(memories, MEMORY_KINDS, strict=True)):
        name = f"memory({memory},{kind},device={device})"
        response.memories.add(
            id=memory,
            memory_space_kind=kind,
            kind_id=kind_id,
            device_ids=[device],
            debug_string=name,
            to_string=name,
        )
