"""Medians over the ranks that have the same thing, for many things at once."""

import numpy as np


def run_medians(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For each value, the median of its run. Runs begin at `starts`."""
    counts = np.diff(starts, append=len(values))
    run = np.repeat(np.arange(len(starts)), counts)
    ordered = values[np.lexsort((values, run))]
    return ((ordered[starts + (counts - 1) // 2] + ordered[starts + counts // 2]) / 2)[run]


def of_peers(values: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What is usual in each value's run, and how far the run spreads. In a pair, the usual one is the other."""
    counts = np.diff(starts, append=len(values))
    size = np.repeat(counts, counts)
    usual = run_medians(values, starts)
    spread = np.where(size >= 4, 1.4826 * run_medians(np.abs(values - usual), starts), 0)
    return np.where(size == 2, 2 * usual - values, usual), spread
