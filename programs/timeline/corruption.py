"""Silent data corruption: chooses the bit that a `corrupt` fault flips, and reports it."""

import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import simpy

from byways.cluster.config.schema import Config
from byways.cluster.faults import Fault
from byways.programs.dtypes import STRING, bits
from byways.programs.graph import ArraySpec, Job
from byways.programs.timeline.events import Event, nanoseconds


@dataclass(frozen=True)
class BitFlip:
    """One bit among a program's results."""

    result: int
    position: int  # of the shard, in the result's list of devices
    element: int  # of the shard, in row-major order
    bit: int


class Corruption:
    """Holds each `corrupt` fault that has struck, until a program is dispatched to its chip.

    Hosts compute values as soon as programs are dispatched, ahead of simulated time. So a fault
    cannot reach a program that was dispatched before it struck.
    """

    def __init__(
        self, env: simpy.Environment, config: Config, record: Callable[[Event], None]
    ) -> None:
        self._env = env
        self._fleet = config.hardware
        self._seed = config.seed
        self._record = record
        self._faults: list[Fault] = []
        self._flips_by_chip: Counter[int] = Counter()

    @property
    def is_waiting(self) -> bool:
        return bool(self._faults)

    def add(self, fault: Fault) -> None:
        """A fault that strikes an idle chip again, as with `mtbf=`, still flips one bit."""
        others = [f for f in self._faults if (f.text, f.slice) != (fault.text, fault.slice)]
        self._faults = [*others, fault]

    def take(self, job: Job, results: Sequence[ArraySpec], *, is_real: bool) -> list[BitFlip]:
        """The bits to flip in a program just dispatched. With no `for=`, a fault flips one."""
        flips = []
        for fault in list(self._faults):
            is_once = fault.for_seconds == math.inf
            if not is_once and nanoseconds(fault.end_seconds) <= self._env.now:
                self._faults.remove(fault)
            elif flip := self._choose(fault, results):
                flips.append(flip)
                self._note(fault, job, flip, results[flip.result], is_real=is_real)
                if is_once:
                    self._faults.remove(fault)
        return flips

    def _choose(self, fault: Fault, results: Sequence[ArraySpec]) -> BitFlip | None:
        """Each element that the chip made is as likely. None if it made none with such a bit."""
        chip = (fault.slice or 0) * self._fleet.shape.chips + (fault.chip or 0)
        shards = [
            (index, position)
            for index, spec in enumerate(results)
            if _value_bits(spec.dtype) > (fault.bit or 0)
            for position, device in enumerate(spec.devices)
            if self._fleet.chip_of(device) == chip
        ]
        sizes = np.array([math.prod(results[index].tiling.shard_shape) for index, _ in shards])
        if not sizes.any():
            return None
        random = np.random.default_rng([self._seed, chip, self._flips_by_chip[chip]])
        self._flips_by_chip[chip] += 1
        chosen = random.choice(len(shards), p=sizes / sizes.sum())
        result, position = shards[chosen]
        element = int(random.integers(sizes[chosen]))
        bit = fault.bit
        if bit is None:
            bit = int(random.integers(_value_bits(results[result].dtype)))
        return BitFlip(result=result, position=position, element=element, bit=bit)

    def _note(
        self, fault: Fault, job: Job, flip: BitFlip, spec: ArraySpec, *, is_real: bool
    ) -> None:
        index = _index_in_array(flip, spec)
        device = spec.devices[flip.position]
        detail = (
            f"bit {flip.bit} of element {index} in result {flip.result} of {job.name}, "
            f"{spec.dtype}{list(spec.tiling.shape)}, on device {device}"
        )
        labels: dict[str, object] = {"fault": fault.text, "ends": True}
        if is_real:
            labels["detail"] = f"flipped {detail}"
            labels["flipped"] = {
                "program": job.name,
                "result": flip.result,
                "device": device,
                "index": index,
                "bit": flip.bit,
            }
        else:
            labels["detail"] = f"no value changed, since --shapes-only does not compute {detail}"
        event = Event(
            kind="fault",
            name="corrupt",
            start_ns=int(self._env.now),
            end_ns=int(self._env.now),
            slices=(fault.slice or 0,),
            labels=json.dumps(labels),
        )
        self._record(event)


def _index_in_array(flip: BitFlip, spec: ArraySpec) -> list[int]:
    in_shard = np.unravel_index(flip.element, spec.tiling.shard_shape)
    box = spec.tiling.box(flip.position)
    return [int(side.start + offset) for side, offset in zip(box, in_shard, strict=True)]


def _value_bits(dtype: str) -> int:
    """The bits that make an element's value."""
    if dtype == STRING:
        return 0
    return 1 if dtype == "bool" else bits(dtype)
