"""This module tracks streaks for faults that must last before they count.

A streak is the number of observed steps in a row for which a condition has held in a series. It is kept with the step
at which it began and the value at that step.
"""

import numpy as np

from trainmon.detect.rule import Baselines, Flags

# A streak takes the first columns of a rule's baseline. The rule's own columns begin at WIDTH.
LENGTH, SINCE, FIRST, WIDTH = range(4)


def extend(state: np.ndarray, holds: np.ndarray, step: int, values: np.ndarray, follows_gap: bool) -> None:
    """Lengthen the streaks of the rows where `holds` is true, and end the others. `state` is changed in place.

    `follows_gap` says that the step before could not show the condition. A streak then only waits, since steps at a
    fixed interval may all be of one sort, in a loop that takes turns.
    """
    begins = holds & (state[:, LENGTH] == 0)
    state[begins, SINCE], state[begins, FIRST] = step, values[begins]
    state[:, LENGTH] = (state[:, LENGTH] + (begins | (not follows_gap))) * holds


def flags_of(
    rows: np.ndarray, state: np.ndarray, chosen: np.ndarray, stat: int, expected: np.ndarray | float, cause: str | None
) -> Flags:
    """Flag the rows that the mask `chosen` selects from `rows`, each dated from the start of its streak."""
    expected = np.broadcast_to(expected, rows.shape)[chosen]
    since, first_values = state[chosen, SINCE], state[chosen, FIRST]
    return Flags(rows[chosen], np.full(len(expected), stat), expected, cause, since, first_values)


def is_under_way(baselines: Baselines) -> bool:
    """Return whether some series is in a streak."""
    return bool(baselines.table[:, LENGTH].any())
