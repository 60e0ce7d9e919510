"""Abstract meshes, and the devices of a fleet that they stand for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from byways.cluster.chips import Chip
from byways.cluster.errors import ConfigError
from byways.cluster.topology import Devices, Fleet, SliceShape, counted

# JAX's meshes hold only names and sizes. The slices go to the first axes that they divide, unless
# a last axis of size 1, with a name such as "slices=1x2", says otherwise.
_SPLIT_PREFIX = "slices="


def resolve_axes(
    fleet: Fleet, ici: Mapping[str, int], dcn: Mapping[str, int]
) -> tuple[dict[str, int], dict[str, int]]:
    """Checks the sizes against the fleet, and gives an axis of size -1 what the others leave."""
    within = f"{fleet.shape.name} has {counted(fleet.shape.devices, 'device')}"
    return (
        _resolved("ici", ici, fleet.shape.devices, within),
        _resolved("dcn", dcn, fleet.slices, f"the fleet has {counted(fleet.slices, 'slice')}"),
    )


def _resolved(level: str, axes: Mapping[str, int], total: int, fact: str) -> dict[str, int]:
    for name, size in axes.items():
        is_whole = isinstance(size, int | np.integer) and not isinstance(size, bool)
        if not is_whole or (size < 1 and size != -1):
            raise ConfigError(
                f"{level}[{name!r}] is {size!r}; valid are whole numbers from 1, and -1"
            )
    free = [name for name, size in axes.items() if size == -1]
    if len(free) > 1:
        raise ConfigError(f"{level} has -1 for {' and '.join(free)}; only one axis may have it")
    given = math.prod(size for size in axes.values() if size > 0)
    if total % given == 0 and (free or given == total):
        return {name: total // given if size == -1 else int(size) for name, size in axes.items()}
    valid = _nearest_valid(axes or {"fsdp" if level == "ici" else "dp": 1}, total)
    raise ConfigError(
        f"the {level} axes {dict(axes)} multiply to {given}, but {fact}; valid is {level}={valid}"
    )


def _nearest_valid(axes: Mapping[str, int], total: int) -> dict[str, int]:
    """Sizes that multiply to `total`. The axis of size -1, or else the largest, takes the rest."""
    flexible = max(axes, key=lambda name: math.inf if axes[name] == -1 else axes[name])
    valid = dict(axes)
    left = total
    for name, size in axes.items():
        if name != flexible:
            valid[name] = math.gcd(size, left)
            left //= valid[name]
    valid[flexible] = left
    return valid


def make_mesh(fleet: Fleet, ici: Mapping[str, int], dcn: Mapping[str, int]) -> AbstractMesh:
    ici, dcn = resolve_axes(fleet, ici, dcn)
    names = [*(name for name in dcn if name not in ici), *ici]
    sizes = [ici.get(name, 1) * dcn.get(name, 1) for name in names]
    across = [dcn.get(name, 1) for name in names]
    if across != _default_split(sizes, fleet.slices):
        names.append(_SPLIT_PREFIX + "x".join(map(str, across)))
        sizes.append(1)
    return AbstractMesh(tuple(sizes), tuple(names), (AxisType.Auto,) * len(names))


def mesh_devices(fleet: Fleet, axes: Mapping[str, int]) -> Devices:
    """The devices in the order that `mesh_utils.create_hybrid_device_mesh` would give."""
    sizes = list(axes.values())
    if math.prod(sizes) != fleet.devices:
        ici = {"fsdp": fleet.shape.devices}
        example = f"byways.abstract_mesh({fleet.shape.name!r}, {fleet.slices}, ici={ici}"
        raise ConfigError(
            f"the program's mesh {dict(axes)} has {counted(math.prod(sizes), 'device')}, but the "
            f"fleet is {fleet.describe()}; valid is {example}, dcn={{'dp': {fleet.slices}}})"
        )
    across = _default_split(sizes, fleet.slices)
    last = str(next(reversed(list(axes)), ""))
    if last.startswith(_SPLIT_PREFIX):
        across = [*map(int, last.removeprefix(_SPLIT_PREFIX).split("x")), 1]
    if math.prod(across) != fleet.slices:
        raise ConfigError(
            f"the mesh was made for {counted(math.prod(across), 'slice')}, but the fleet has "
            f"{fleet.slices}; pass the same tpu and slices as to abstract_mesh"
        )
    within = tuple(size // parts for size, parts in zip(sizes, across, strict=True))
    first_of_slice = np.arange(fleet.slices).reshape(across) * fleet.shape.devices
    offsets = np.kron(first_of_slice, np.ones(within, int))
    devices = offsets + np.tile(_slice_order(fleet.shape, within), across)
    return tuple(devices.ravel().tolist())


def _default_split(sizes: list[int], slices: int) -> list[int]:
    """How many slices each axis spans, if they go to the first axes that they divide."""
    across = []
    for size in sizes:
        across.append(math.gcd(size, slices))
        slices //= across[-1]
    return across


@dataclass(frozen=True)
class _Device:
    """As much of a device as `mesh_utils` looks at."""

    id: int
    coords: tuple[int, ...]
    core_on_chip: int
    device_kind: str
    platform: str = "tpu"
    process_index: int = 0


@lru_cache(maxsize=64)
def _slice_order(shape: SliceShape, sizes: tuple[int, ...]) -> "np.ndarray":
    chip = shape.chip
    ids = np.arange(shape.devices)
    if not chip.torus_rank or shape.devices == 1:
        return ids.reshape(sizes)
    coords = Fleet(shape, 1).coords_of(ids).tolist()
    devices = [
        _Device(
            id=device,
            coords=tuple(place),
            core_on_chip=device % chip.devices,
            device_kind=chip.device_kind,
        )
        for device, place in enumerate(coords)
    ]
    mesh = mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    return np.reshape([device.id for device in mesh.flat], sizes)


def chip_alone(chip: Chip) -> AbstractMesh:
    """A mesh with no axes. Under it, a Pallas kernel can ask which chip it is traced for."""
    device = AbstractDevice(
        device_kind=chip.device_kind, num_cores=chip.cores // chip.devices, platform="tpu"
    )
    return AbstractMesh((), (), abstract_device=device)
