"""Finds the steps of a script that marks none, in the order of its programs.

The main program is the one that the script spends its time repeating. It may run many times in a
step, as it does for microbatches. So a step is one turn of the loop in the data flow: the programs
that both take the main program's results and feed it again, as an optimizer's update does. An
evaluation or a save feeds nothing back, so it is no part of the loop however regular it is.
"""

import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from byways._report.activity import Flags, Indices, Marks, Runs

REGULAR_SHARE = 0.8  # of the steps; what happens in fewer is occasional
_NOTABLE_SHARE = 0.1  # of the costliest program's time
_LONGEST_PATTERN = 256  # gaps between a program's runs, before they repeat
_NOT_TRAINING = re.compile(r"(?<![a-z])(eval|valid|init|warm)", re.IGNORECASE)
_TRAINING = re.compile(r"train(?!er|ing_state|_state)", re.IGNORECASE)


def find_pattern(
    runs: Runs, producers: Mapping[str, set[str]], usable: Flags
) -> tuple[Marks, Flags]:
    """Marks for the steps among the `usable` runs, and which runs are the steps' own."""
    indices = np.flatnonzero(usable)
    main = _main_program(runs, usable)
    names = runs.name[indices]
    loop = [runs.names.index(name) for name in _loop(runs.names[main], producers)]
    last_mains = _last_main_runs(names, main, loop)
    is_regular = _regular(names, last_mains, main)
    indices = indices[is_regular]
    last_mains = np.cumsum(is_regular)[last_mains] - 1
    firsts, lasts = _cut(names[is_regular], last_mains, main)

    is_own = np.zeros(len(runs), bool)
    is_own[indices[firsts[0] : lasts[-1] + 1]] = True
    intervals = np.column_stack(
        [runs.dispatch_ns[indices[firsts]], runs.dispatch_ns[indices[lasts]]]
    )
    return Marks(intervals, numbers=[None] * len(lasts), failed=np.zeros(len(lasts), bool)), is_own


def _main_program(runs: Runs, usable: Flags) -> int:
    """The costliest program, but before that one that trains, repeats or multiplies matrices."""

    def total(weights: np.ndarray) -> np.ndarray:
        return np.bincount(runs.name[usable], weights[usable], len(runs.names))

    device_ns = total(runs.device_ns())
    counts = total(np.ones(len(runs)))
    multiplies = total(runs.column("flops")) > 0
    is_other = np.array([bool(_NOT_TRAINING.search(name)) for name in runs.names])
    repeats = counts > 1
    may_be_main = ~is_other & (repeats | multiplies)
    is_notable = device_ns >= _NOTABLE_SHARE * device_ns[may_be_main].max(initial=0)
    chosen = counts > 0
    for preferred in (
        ~is_other,
        repeats & multiplies & np.array([bool(_TRAINING.search(name)) for name in runs.names]),
        multiplies & is_notable,
        repeats & is_notable,
    ):
        if (chosen & preferred).any():
            chosen &= preferred
    return int(np.where(chosen, device_ns, -1).argmax())


def _loop(main: str, producers: Mapping[str, set[str]]) -> list[str]:
    """The other programs on a cycle through `main`. A whole training step is its own cycle."""
    if _TRAINING.search(main) and main in producers.get(main, ()):
        return []
    consumers: dict[str, set[str]] = defaultdict(set)
    for name, sources in producers.items():
        for source in sources:
            consumers[source].add(name)
    return sorted((_reachable(main, producers) & _reachable(main, consumers)) - {main})


def _reachable(start: str, edges: Mapping[str, set[str]]) -> set[str]:
    found = {start}
    waiting = [start]
    while waiting:
        new = edges.get(waiting.pop(), set()) - found
        found |= new
        waiting.extend(new)
    return found


def _last_main_runs(names: Indices, main: int, loop: list[int]) -> Indices:
    """The position of each step's last run of `main`. The loop's slowest rhythm sets the steps."""
    mains = np.flatnonzero(names == main)
    longest = 1
    ends = np.arange(1, len(mains) + 1)  # counted in runs of `main`
    for name in loop:
        beats = np.unique(np.searchsorted(mains, np.flatnonzero(names == name)))
        period = _period(beats, len(mains))
        if period > longest:
            longest = period
            ends = _step_ends(beats, period, len(mains))
    return mains[ends - 1]


def _period(beats: Indices, mains: int) -> int:
    """After how many of the `mains` runs the `beats` repeat. It is 1 if they never do."""
    if len(beats) < 2 or beats[-1] - beats[0] < mains / 3:  # it belongs to the start or the end
        return 1
    middle = (len(beats) - 1) // 2
    nearby = beats[max(middle - _LONGEST_PATTERN, 0) : middle + _LONGEST_PATTERN]
    periods = np.unique(np.abs(nearby - beats[middle]))
    is_beat = np.zeros(mains + 1, bool)
    is_beat[beats] = True

    def match(period: int) -> float:
        later = beats[beats + period <= beats[-1]] + period
        return float(is_beat[later].mean()) if len(later) else 0

    possible = [period for period in periods.tolist() if 0 < period <= mains / 2]
    best = max(possible, key=match, default=1)
    return int(best) if match(best) > 0.5 else 1


def _step_ends(beats: Indices, period: int, mains: int) -> Indices:
    """Where a step has one beat, the steps follow the beats, since a fault may shift them."""
    within_period = np.searchsorted(beats, beats + period) - np.arange(len(beats))
    if np.median(within_period) <= 1:
        ends = beats[beats > 0]
    else:  # several beats a step, as when each stage of a pipeline has its update
        ends = np.arange(period, mains + 1, period)
    if mains - ends[-1] >= period:  # the beat opens each step, as a rollout does
        ends = np.append(ends, mains)
    return ends


def _regular(names: Indices, last_mains: Indices, main: int) -> Flags:
    """Whether each run is of a program that most steps have."""
    between = len(last_mains) - 1
    step = np.searchsorted(last_mains, np.arange(len(names)))
    is_inner = (step > 0) & (step <= between)
    pairs = np.unique(names[is_inner] * len(last_mains) + step[is_inner])
    steps_with = np.bincount(pairs // len(last_mains), minlength=names.max() + 1)
    is_regular = steps_with >= max(REGULAR_SHARE * between, 1)
    is_regular[main] = True
    return np.asarray(is_regular[names])


def _cut(names: Indices, last_mains: Indices, main: int) -> tuple[Indices, Indices]:
    """Each step's first and last position. What follows the last step's main run follows each's."""
    mains = np.flatnonzero(names == main)
    if len(last_mains) == 1:
        return mains[:1], last_mains
    after_last = names[last_mains[-1] + 1 :]
    after_previous = names[last_mains[-2] + 1 :][: len(after_last)]
    trailing = np.cumprod((after_last == after_previous) & (after_last != main)).sum()
    next_mains = np.append(mains, len(names))[np.searchsorted(mains, last_mains, "right")]
    lasts = np.minimum(last_mains + trailing, next_mains - 1)
    first = np.clip(2 * lasts[0] - lasts[1] + 1, 0, mains[0])
    return np.append(first, lasts[:-1] + 1), lasts
