"""What real TPUs would refuse to compile, beyond what a program's own operations show."""

from collections import Counter

from byways.cluster.topology import Devices, Fleet
from byways.cluster.units import size_text
from byways.programs.cost.capacity import buffer_text, verdict
from byways.programs.cost.memory import Memory
from byways.programs.cost.refusals import Refusal


def check_hbm(memory: Memory, fleet: Fleet) -> Refusal | None:
    """The TPU compiler refuses a program whose arguments, results and temporaries overflow."""
    capacity_bytes = fleet.chip.usable_hbm_bytes
    if verdict(memory.peak_bytes, memory.temporary_bytes, capacity_bytes) != "overflows":
        return None
    largest = memory.largest_temporaries
    message = (
        "XLA:TPU compile permanent error. Ran out of memory in memory space hbm. Used about "
        f"{size_text(memory.peak_bytes)} of {size_text(capacity_bytes)} hbm"
    )
    return Refusal(
        rule="hbm",
        status="RESOURCE_EXHAUSTED",
        message="\n".join([message, *map(buffer_text, largest)]),
        source=largest[0].source if largest else "",
    )


def check_subslice(devices: Devices, fleet: Fleet, source: str) -> Refusal | None:
    """Pathways runs a program within one host, or on a block of whole hosts.

    Users have published its refusal of a 4x1x1 mesh on hosts of 2x2x1.
    """
    devices_per_host = fleet.devices // fleet.hosts
    taken = Counter(map(fleet.host_of, devices))
    for index in fleet.slices_of(devices):
        counts = [count for host, count in taken.items() if host // fleet.shape.hosts == index]
        if len(counts) > 1 and max(counts) < devices_per_host:
            message = (
                f"not a valid subslice: the mesh spans {len(counts)} hosts of slice {index}, and "
                f"takes at most {max(counts)} of each one's {devices_per_host} devices; use whole "
                "hosts, or stay within one"
            )
            return Refusal(
                rule="subslice", status="INVALID_ARGUMENT", message=message, source=source
            )
    return None
