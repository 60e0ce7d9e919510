"""Writes and reads `programs.jsonl.gz`, which has each compiled program's operations and memory.

Its first line gives the schema, and each other line is one `ProgramRecord`.
"""

import gzip
import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from pydantic import TypeAdapter

from byways._report.event_files import Spool
from byways._report.folder import find_result
from byways._report.ownership import PROGRAMS, PROGRAMS_OPENING
from byways.cluster.errors import ConfigError
from byways.programs.cost import explain, ranges
from byways.programs.cost.memory import Memory
from byways.programs.cost.price import Price
from byways.programs.cost.schedule import Schedule, Split

_SCHEMA = 1


@dataclass(frozen=True, kw_only=True)
class ProgramRecord:
    """What one run of a program costs one device. Events name it by `id`, in `program`."""

    id: str
    name: str
    split: Split
    seconds_range: tuple[float, float]
    flops: float
    model_flops: float  # without recomputation
    hbm_bytes: float  # read and written
    bottleneck: str
    assumed: tuple[str, ...]
    unpriced: tuple[str, ...]
    outside_measured_ground: tuple[str, ...]
    memory: Memory
    schedule: Schedule


_RECORD = TypeAdapter(ProgramRecord)


def program_record(name: str, price: Price) -> ProgramRecord:
    return ProgramRecord(
        id=price.program_id,
        name=name,
        split=price.split,
        seconds_range=ranges.seconds_range(price.seconds, ranges.log_width(price)),
        flops=price.flops,
        model_flops=price.model_flops,
        hbm_bytes=price.hbm_bytes,
        bottleneck=explain.bottleneck(price),
        assumed=price.assumed,
        unpriced=price.unpriced,
        outside_measured_ground=tuple(ranges.outside_ground(price)),
        memory=price.memory,
        schedule=price.schedule,
    )


class ProgramFile:
    """Writes a line for each program, once, however often it is compiled."""

    name = PROGRAMS

    def __init__(self) -> None:
        self.spool = Spool()
        self._file = gzip.open(self.spool, "wt", compresslevel=3)  # noqa: SIM115
        self._file.write(f"{PROGRAMS_OPENING}{_SCHEMA}}}\n")
        self._written: set[str] = set()

    def add(self, name: str, price: Price) -> None:
        if price.program_id and price.program_id not in self._written:
            self._written.add(price.program_id)
            fields = _RECORD.dump_python(program_record(name, price), warnings=False)
            self._file.write(json.dumps(fields) + "\n")

    def complete(self) -> None:
        self._file.close()


def read_programs(folder: Path) -> dict[str, ProgramRecord]:
    """A run's programs, by id. Folders from before there was such a file have none."""
    path = find_result(folder, PROGRAMS)
    if not path.exists():
        return {}
    try:
        with path.open("rb") as file:
            return parse_programs(file)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(
            f"{path} cannot be read: {reason}. Move it away to go on without operations"
        ) from None


def parse_programs(file: IO[bytes]) -> dict[str, ProgramRecord]:
    with gzip.open(file, "rt") as lines:
        if lines.readline() != f"{PROGRAMS_OPENING}{_SCHEMA}}}\n":
            raise ValueError(f"it is not a list of programs in schema {_SCHEMA}")
        records = (_RECORD.validate_python(json.loads(line)) for line in lines)
        return {record.id: record for record in records}
