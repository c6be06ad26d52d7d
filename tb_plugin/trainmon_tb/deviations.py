"""This module measures how far values deviate from their own history, or from the values of the other ranks."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

BAND_WINDOW, BAND_LEAST, BAND_SPREADS = 30, 5, 4
# Scores are clipped to this many doublings, because a value that falls to zero has no finite log ratio.
MOST = 20


def _magnitudes(values: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Return the absolute values, with NaN where a value is missing or non-finite, so that such values sort last."""
    return np.where(present & np.isfinite(values), np.abs(values), np.float32(np.nan))


def quantile(ordered: np.ndarray, share: float) -> np.ndarray:
    """Return the quantile `share` along the last axis of the sorted array `ordered`, ignoring its trailing NaNs."""
    count = (~np.isnan(ordered)).sum(-1, keepdims=True)
    return np.take_along_axis(ordered, (share * np.maximum(count - 1, 0) + 0.5).astype(int), -1)[..., 0]


def _doublings(sizes: np.ndarray, usual: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.where(sizes == usual, 0, np.log2(sizes / usual)).clip(-MOST, MOST)


def from_history(values: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Return log2(|value| / usual) for a rank x layer x step array, where `usual` comes from the previous 27 steps.

    `usual` is the magnitudes' median of three, nested three deep, which is far cheaper than their true median.
    """
    sizes = usual = _magnitudes(values, present)
    if (is_gap := np.isnan(sizes)).any():
        steps = np.arange(sizes.shape[-1], dtype=np.int32)
        latest = np.maximum.accumulate(np.where(is_gap, is_gap.argmin(-1)[..., None].astype(np.int32), steps), axis=-1)
        usual = np.take_along_axis(sizes, latest, -1)
    usual = np.pad(usual, ((0, 0), (0, 0), (27, 0)), "edge")[..., :-1]
    for gap in (1, 3, 9):
        one, two, three = usual[..., : -2 * gap], usual[..., gap:-gap], usual[..., 2 * gap :]
        usual = np.maximum(np.minimum(one, two), np.minimum(np.maximum(one, two), three))
    return _doublings(sizes, usual)


def from_peers(values: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Return log2(|value| / median of the other ranks' magnitudes), or NaN where no other rank has a finite value."""
    sizes = _magnitudes(values, present)
    ordered, others = np.sort(sizes, axis=0), (~np.isnan(sizes)).sum(0, keepdims=True) - 1
    middle = np.maximum(others - 1, 0) // 2
    low, high = (np.take_along_axis(ordered, np.minimum(place, len(sizes) - 1), 0) for place in (middle, middle + 1))
    return _doublings(sizes, np.where(others > 0, np.where(sizes > low, low, high), np.float32(np.nan)))


def band(values: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Return the low and high ends of the range that earlier values predict, at the indices `at` of a series.

    Non-finite values count as gaps. The ends are NaN until `BAND_LEAST` finite values have come before.
    """
    known = np.flatnonzero(np.isfinite(values))
    is_positive, count = bool((values[known] > 0).all()), np.searchsorted(known, at)
    history = np.concatenate([np.full(BAND_WINDOW, np.nan), np.log(values[known]) if is_positive else values[known]])
    windows = sliding_window_view(history, BAND_WINDOW)[count]
    # For normal noise, median(|x[i] - x[i - 1]|) = 0.95 * std, and a slow trend hardly changes that median.
    reach = BAND_SPREADS * quantile(np.sort(np.abs(np.diff(windows))), 0.5) / 0.95
    ends = quantile(np.sort(windows[:, -BAND_LEAST:]), 0.5) + np.array([[-1], [1]]) * reach
    with np.errstate(over="ignore"):
        return np.where(count < BAND_LEAST, np.nan, np.exp(ends) if is_positive else ends)
