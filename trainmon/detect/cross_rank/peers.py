"""This module computes medians over peers, which are ranks that hold the same quantity, for many groups at once."""

import numpy as np


def run_medians(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return, for each value, the median of its group. Groups are contiguous and begin at the indices `starts`."""
    counts = np.diff(starts, append=len(values))
    run = np.repeat(np.arange(len(starts)), counts)
    ordered = values[np.lexsort((values, run))]
    return ((ordered[starts + (counts - 1) // 2] + ordered[starts + counts // 2]) / 2)[run]


def of_peers(values: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each value, the usual value and the robust standard deviation of its group.

    Groups begin at `starts`. The usual value is the median, or the other value in a group of two. The standard
    deviation is `1.4826 * median(abs(value - median))`, or 0 in a group of fewer than four.
    """
    counts = np.diff(starts, append=len(values))
    size = np.repeat(counts, counts)
    usual = run_medians(values, starts)
    spread = np.where(size >= 4, 1.4826 * run_medians(np.abs(values - usual), starts), 0)
    return np.where(size == 2, 2 * usual - values, usual), spread
