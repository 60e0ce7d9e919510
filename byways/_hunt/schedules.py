"""A schedule is a few faults, each aimed at a moment of the run that the earlier ones led to."""

from collections.abc import Sequence
from dataclasses import dataclass

from byways._hunt.moments import Moment, Site, Situation
from byways.cluster.config.fault_checks import checked_fault
from byways.cluster.config.schema import Config
from byways.cluster.errors import ConfigError
from byways.cluster.faults import FABRIC_KINDS, SLICE_KINDS

USUAL_OUTAGE_SECONDS = 30

# The first is the simplest. `preempt` loses the slice only if it gets too little notice.
_LOSING_KINDS = ("slice-down", "host-down", "host-stall", "preempt", "cube-down")
_KEYS = {
    "preempt": "slice={slice} notice=0s",
    "straggler": "slice={slice} factor=10",
    "hot-chip": "slice={slice} chip={chip} factor=10",
    "corrupt": "slice={slice} chip={chip}",
    "ici-link-down": "slice={slice} chip=0 axis=x",
    "dcn-slow": "slice={slice} factor=10",
    "nic-down": "slice={slice} host=0",
    "link-down": "leaf=0 spine=0",
    "link-flap": "leaf=0 spine=0 period=1s",
    "link-lossy": "leaf=0 loss=1%",
    "link-slow": "leaf=0 factor=10",
    "switch-reboot": "leaf=0",
    "switch-drop": "leaf=0",
}


@dataclass(frozen=True, slots=True)
class Strike:
    """One fault of a schedule."""

    kind: str
    slice: int
    moment: Moment
    outage_seconds: float = USUAL_OUTAGE_SECONDS
    chip: int = 0
    trigger: str | None = None  # in place of the moment's time

    def text(self, config: Config) -> str:
        """As `--fault` takes it."""
        keys = _KEYS.get(self.kind, "slice={slice}").format(slice=self.slice, chip=self.chip)
        trigger = self.trigger or f"at={seconds_text(self.moment.time_ns)}s"
        if self.kind == "corrupt":  # it flips one bit, and so has no length
            return f"{self.kind} {keys} {trigger}"
        seconds = self.outage_seconds
        if self.kind == "host-stall":  # the slice is given up only after that
            seconds += config.recovery.stall_timeout_seconds
        return f"{self.kind} {keys} {trigger} for={seconds:g}s"


Schedule = tuple[Strike, ...]


def seconds_text(time_ns: int) -> str:
    return f"{time_ns // 10**9}.{time_ns % 10**9:09}".rstrip("0").rstrip(".")


def situation_of(schedule: Schedule) -> Situation:
    """The one that its last fault was aimed at."""
    if len(schedule) > 1 and schedule[-1].moment == schedule[-2].moment:
        return Situation.TWO_AT_ONCE
    return schedule[-1].moment.situation


def choose_kinds(typed: str | None, config: Config) -> Sequence[str]:
    """Reads `--kinds`. By default, they are those that can lose one of this fleet's slices."""

    any_moment = Moment(0, Situation.STEP, Site(Situation.STEP, "compute"))

    def check(kind: str) -> None:
        checked_fault(Strike(kind=kind, slice=0, moment=any_moment).text(config), config)

    if typed is None:
        try:
            check("cube-down")
        except ConfigError:
            return _LOSING_KINDS[:-1]
        return _LOSING_KINDS
    known = [*dict.fromkeys([*_LOSING_KINDS, *SLICE_KINDS, *FABRIC_KINDS])]
    kinds = [word.strip().lower().replace("_", "-") for word in typed.split(",")]
    for kind in kinds:
        if kind not in known:
            raise ConfigError(f"--kinds: there is no kind {kind!r}; valid are {', '.join(known)}")
        try:
            check(kind)
        except ConfigError as error:
            raise ConfigError(f"--kinds {kind} does not suit this fleet: {error}") from None
    return [kind for kind in known if kind in kinds]
