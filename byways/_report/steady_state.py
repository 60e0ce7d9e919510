"""Tells the steps of a steady state from the rest. Each array has an entry for each step."""

from typing import Literal

import numpy as np

from byways._report.activity import Flags, Times

Unsteady = Literal["failed", "start-up", "outage", "save", "other programs", "wind-down", "one-off"]

_START_UP_STEPS = 10  # at most, after each start
_WIND_DOWN_STEPS = 10  # at most
_SETTLED = 1.05  # a step is within this factor of the later ones once start-up is over
_ONE_OFF = 3  # times the next longest step
_ENOUGH_FOR_ONE_OFF = 8  # steps


def settling(seconds: Times, is_plain: Flags, resumed: Flags) -> Flags:
    """The steps after each start that are unlike any in the second half of their stretch."""
    settling = np.zeros(len(seconds), bool)
    for stretch in np.split(np.arange(len(seconds)), np.flatnonzero(resumed)[1:]):
        plain = stretch[is_plain[stretch]]
        early = plain[: min(len(plain) // 2, _START_UP_STEPS)]
        if len(early):
            later = seconds[plain[len(plain) // 2 :]]
            is_longer = seconds[early] > later.max() * _SETTLED
            is_shorter = seconds[early] < later.min() / _SETTLED
            settling[early[early <= early[is_longer | is_shorter].max(initial=-1)]] = True
    return settling


def winding_down(has_run: Flags, is_plain: Flags) -> Flags:
    """The last steps, if each lacks a program that all others ran. `has_run` has a row for each.

    A loop that starts some of a step's work ahead of time has none left to start at its end.
    """
    flags = np.zeros(len(is_plain), bool)
    plain = np.flatnonzero(is_plain)
    for row in has_run[:, plain]:
        having = int(row.sum())
        lacking = len(plain) - having
        if row[:having].all() and lacking <= min(having, _WIND_DOWN_STEPS):
            flags[plain[having:]] = True
    return flags


def one_off(seconds: Times, is_plain: Flags) -> Flags:
    """A stall that never recurs. A loader's that does is part of the steady state."""
    flags = np.zeros(len(seconds), bool)
    plain = np.flatnonzero(is_plain)
    if len(plain) >= _ENOUGH_FOR_ONE_OFF:
        second, longest = plain[np.argsort(seconds[plain])[-2:]]
        flags[longest] = seconds[longest] > _ONE_OFF * seconds[second]
    return flags


def nearest_to_steady(reasons: dict[Unsteady, Flags]) -> Flags:
    """Leaves out the steps of each reason in turn, unless that would leave none."""
    measured = ~reasons["failed"]
    for flags in reasons.values():
        if (measured & ~flags).any():
            measured = measured & ~flags
    return measured


def first_reasons(reasons: dict[Unsteady, Flags]) -> list[Unsteady | None]:
    first: list[Unsteady | None] = [None] * len(reasons["failed"])
    for reason, flags in reversed(reasons.items()):
        for index in np.flatnonzero(flags).tolist():
            first[index] = reason
    return first
