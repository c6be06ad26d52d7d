"""This kernel computes statistics with torch ops, for any device and real dtype.

It never synchronizes, and widens nothing past float32. A tensor is read in chunks, so that temporaries stay small and
counts stay exact in float32. Each chunk leaves a line of partial results on its device, which the host combines.
"""

from collections.abc import Iterator

import numpy as np
import torch

from trainmon.schema import records
from trainmon.stats.views import sample_plan

CHUNK = 1 << 20
# For `count` elements, before division by `scale`, mean = (pivot + offset) * unit and
# variance = (squares - offset**2) * unit**2. The checksum is even + odd * 65536.
PARTIAL_COLUMNS = (
    *("count", "low", "high", "unit", "pivot", "offset", "squares"),
    *("small", "nans", "infs", "scale", "even", "odd"),
)
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.is_contiguous() or tensor.numel() <= CHUNK:
        yield from tensor.reshape(-1).split(CHUNK)
    elif len(tensor) == 1:
        yield from _chunks(tensor[0])
    else:
        for piece in tensor.split(max(1, CHUNK // tensor[0].numel())):
            yield from _chunks(piece)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` as float32, unless it is float64."""
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def _checksum_halves(chunk: torch.Tensor, first: int) -> list[torch.Tensor]:
    width = chunk.element_size()
    words = chunk.contiguous().view(_WORDS[width]).int()
    words = words & 0xFFFF if width == 2 else words ^ ((words >> 16) & 0xFFFF)
    start = 2 * first * max(1, width // 4) + 1
    weights = torch.arange(len(words), dtype=torch.int32, device=chunk.device) * 2 + ((start + 2**31) % 2**32 - 2**31)
    total = (words * weights).sum(dtype=torch.int32)
    return [total & 0xFFFF, (total >> 16) & 0xFFFF]


def measure(tensor: torch.Tensor, eps: float, scale: torch.Tensor | None, digest: bool) -> torch.Tensor:
    """Return one line of partial results per chunk of `tensor`, which must be strided and not empty."""
    rows, first = [], 0
    for chunk in _chunks(tensor):
        values = widened(chunk)
        divisor = values.new_ones(()) if scale is None else scale.reshape(()).to(values, non_blocking=True)
        low, high = values.min(), values.max()
        limits = torch.finfo(values.dtype)
        # The unit is a power of two, so that dividing by it is exact and squares stay in range.
        unit = torch.maximum(-low, high).clamp(limits.tiny, limits.max / 4).log2().floor().exp2()
        centred = values / unit
        pivot = centred.mean()
        centred -= pivot
        partials = [
            values.new_full((), len(values)),
            low,
            high,
            unit,
            pivot,
            centred.mean(),
            centred.square().mean(),
            (values.abs() < eps * divisor).sum(),
            values.isnan().sum(),
            values.isinf().sum(),
            divisor,
            *(_checksum_halves(chunk, first) if digest else [values.new_zeros(())] * 2),
        ]
        rows.append(torch.stack([part.to(values.dtype) for part in partials]))
        first += len(values)
    return torch.stack(rows)


def combine(partials: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Combine partial results on the host into one row per tensor. Tensor i's lines begin at `starts[i]`."""
    count, low, high, unit, pivot, offset, squares, small, nans, infs, scale, even, odd = partials.astype(float).T
    values = np.zeros((len(partials), len(records.STATS)))
    with np.errstate(all="ignore"):
        mean = np.where(nans + infs > 0, low + high, (pivot + offset) * unit)
        mean = np.where(low == high, low, mean)
        std = np.where((low == high) & (infs == 0), 0, np.sqrt(np.maximum(squares - offset**2, 0)) * unit)
        norm = np.where(nans > 0, np.nan, np.hypot(mean, std) * np.sqrt(count))
        norm = np.where((infs > 0) & (nans == 0), np.inf, norm)
        scaled = np.array([low, high, mean, norm, std]) / scale
        values[:, : records.CHECKSUM] = np.array([*scaled, small / count, nans, infs, count]).T
    pooled, _ = records.pool_stats(values, np.ones(values.shape, bool), starts)
    pooled[:, records.CHECKSUM] = np.add.reduceat(even + odd * 65536, starts) % 2**32
    return pooled[:, : records.MEASURED]


def sample(tensor: torch.Tensor) -> torch.Tensor:
    hop, size = sample_plan(tensor.numel())
    positions = torch.arange(size, device=tensor.device) * hop % tensor.numel()
    return widened(tensor.reshape(-1)[positions])


def measure_change(before: torch.Tensor, after: torch.Tensor, eps: float) -> torch.Tensor:
    """Return the partial results of `(after - before) / norm(before)`, with a count of 0 if `before` is all zeros."""
    peak = before.abs().max().clamp(min=torch.finfo(before.dtype).tiny)
    norm = (before / peak).norm() * peak
    partials = measure(after - before, eps, norm, False)
    partials[:, 0] *= norm != 0
    return partials
