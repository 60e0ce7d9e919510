"""What a TPU would refuse to compile, or would compute less precisely than a CPU."""

from dataclasses import dataclass

from byways.cluster.chips import Chip
from byways.programs.cost.ir import Program


@dataclass(frozen=True)
class Refusal:
    """One reason why a program would fail on the hardware."""

    rule: str
    status: str  # the name of the status code that the hardware gives
    message: str
    source: str  # the user's line


def find_refusals(program: Program, chip: Chip) -> tuple[Refusal, ...]:
    return ()


def rounded_matmul_sources(program: Program) -> tuple[str, ...]:
    return ()
