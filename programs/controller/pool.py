"""Lends a fleet's slices to tenants: all that one asks for or none, in order of arrival."""

from dataclasses import asdict, dataclass, replace

from byways.cluster.errors import ConfigError
from byways.cluster.topology import counted


@dataclass(frozen=True)
class Ask:
    """What a tenant wants. Unless `exclusive`, it may share slices, in proportion to `weight`."""

    name: str
    slices: int
    exclusive: bool = False
    weight: float = 1


@dataclass(frozen=True)
class TenantRequest:
    """What a client says that it wants, as it connects. None leaves a field to the service."""

    name: str | None = None
    slices: int | None = None
    exclusive: bool | None = None
    weight: float | None = None

    def over(self, default: Ask) -> Ask:
        given = {key: value for key, value in asdict(self).items() if value is not None}
        return replace(default, **given)


@dataclass(frozen=True)
class Lease:
    """The fleet's slices that a tenant has. It sees them numbered from 0, in this order."""

    ask: Ask
    slices: tuple[int, ...]


def check_ask(ask: Ask, pool_slices: int) -> None:
    if not 1 <= ask.slices <= pool_slices:
        raise ConfigError(
            f"{ask.name} asks for {counted(ask.slices, 'slice')}, and the pool has {pool_slices} "
            f"in all; valid are 1 to {pool_slices}"
        )
    if not 1e-3 <= ask.weight <= 1e3:
        raise ConfigError(f"the weight is {ask.weight}; valid are 0.001 to 1000")


class Pool:
    """Keeps the leases and the queue for them. Each change returns the tenants that it lets in."""

    def __init__(self, slices: int) -> None:
        self._slices = slices
        self.leases: dict[int, Lease] = {}
        self.queue: dict[int, Ask] = {}

    def ask(self, tenant: int, ask: Ask) -> list[int]:
        check_ask(ask, self._slices)
        self.queue[tenant] = ask
        return self._admit()

    def leave(self, tenant: int) -> list[int]:
        self.leases.pop(tenant, None)
        self.queue.pop(tenant, None)
        return self._admit()

    def _admit(self) -> list[int]:
        """Nobody overtakes, or small requests would starve a large one."""
        admitted = []
        for tenant, ask in list(self.queue.items()):
            usable = []
            for index in range(self._slices):
                users = [lease.ask for lease in self.leases.values() if index in lease.slices]
                if not users or not any(user.exclusive for user in (ask, *users)):
                    usable.append((sum(user.weight for user in users), index))
            if len(usable) < ask.slices:
                break
            chosen = sorted(index for _, index in sorted(usable)[: ask.slices])
            self.leases[tenant] = Lease(self.queue.pop(tenant), tuple(chosen))
            admitted.append(tenant)
        return admitted
