"""For faults that must last before they count: how long a condition has held in each series, and how it began."""

import numpy as np

from trainmon.detect.rule import Flags

# The first columns of such a rule's baseline. Its own begin at WIDTH.
LENGTH, SINCE, FIRST, WIDTH = range(4)


def extend(state: np.ndarray, holds: np.ndarray, step: int, values: np.ndarray) -> None:
    """Lengthen, in place, the streaks of the rows where it holds, and end the others."""
    begins = holds & (state[:, LENGTH] == 0)
    state[begins, SINCE], state[begins, FIRST] = step, values[begins]
    state[:, LENGTH] = (state[:, LENGTH] + 1) * holds


def flags_of(
    rows: np.ndarray, state: np.ndarray, chosen: np.ndarray, stat: int, expected: np.ndarray | float, cause: str | None
) -> Flags:
    """Flags the `chosen` among `rows`, each from the start of its streak."""
    expected = np.broadcast_to(expected, rows.shape)[chosen]
    return Flags(
        rows[chosen], np.full(len(expected), stat), expected, cause, state[chosen, SINCE], state[chosen, FIRST]
    )
