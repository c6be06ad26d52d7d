"""This kernel computes statistics with torch ops, for any device and real dtype.

It never synchronizes, and widens nothing past float32. Tensors are packed into the lines of a matrix, so that one set
of ops serves a whole chunk. Each line leaves partial results on its device, which the host combines.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from trainmon.schema import records
from trainmon.stats import streams
from trainmon.stats.views import SAMPLE_SIZE, sample_plan

CHUNK = 1 << 20
# For `count` elements, before division by `scale`, mean = (pivot + offset) * unit and
# variance = (squares - offset**2) * unit**2. The checksum is even + odd * 65536.
PARTIAL_COLUMNS = (
    *("count", "low", "high", "unit", "pivot", "offset", "squares"),
    *("small", "nans", "infs", "scale", "even", "odd"),
)
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


class _Piece(NamedTuple):
    """A `_Piece` holds the elements from position `first` on of the tensor with the index `owner`."""

    elements: torch.Tensor
    owner: int
    first: int


def chunk_size(device: torch.device) -> int:
    """Return how many elements one op takes. An accelerator's launches are dear, and float32 counts up to 2^24."""
    return CHUNK if device.type == "cpu" else 16 * CHUNK


def chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the elements of a strided tensor as flat chunks, without copying more than one chunk at a time."""
    size = chunk_size(tensor.device)
    if tensor.numel() <= size:
        yield tensor if tensor.ndim == 1 else tensor.reshape(-1)
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(size)
    elif len(tensor) == 1:
        yield from chunks(tensor[0])
    else:
        for piece in tensor.split(max(1, size // tensor[0].numel())):
            yield from chunks(piece)


def _pieces(tensors: Sequence[torch.Tensor]) -> Iterator[_Piece]:
    for owner, tensor in enumerate(tensors):
        first = 0
        for chunk in chunks(tensor):
            yield _Piece(chunk, owner, first)
            first += chunk.numel()


def _packs(pieces: Iterable[_Piece], most: int) -> Iterator[list[_Piece]]:
    """Group consecutive pieces up to `most` elements."""
    pack: list[_Piece] = []
    total = 0
    for piece in pieces:
        if (total := total + piece.elements.numel()) > most and pack:
            yield pack
            pack, total = [], piece.elements.numel()
        pack.append(piece)
    yield pack


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` as float32, unless it is float64."""
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def _upload(numbers: np.ndarray, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `numbers` on the device, and their source, which must live until the copy is done."""
    source = torch.from_numpy(numbers)
    return source.to(device, non_blocking=True), source


@lru_cache(maxsize=512)
def _line_table(
    spans: tuple[tuple[int, int], ...], width: int, device: torch.device, _stream: object
) -> tuple[torch.Tensor, torch.Tensor]:
    """Cut each (first, count) of `spans` into lines, and return each line's own first position and count."""
    lines = [(first + done, min(width, count - done)) for first, count in spans for done in range(0, count, width)]
    return _upload(np.array(lines, np.int64).astype(np.int32), device)


def _firsts_and_counts(spans: Iterable[tuple[int, int]], width: int, device: torch.device) -> Sequence[torch.Tensor]:
    return _line_table(tuple(spans), width, device, streams.current(device))[0].split(1, dim=1)


def _padding(lines: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    return torch.arange(lines.shape[1], dtype=torch.int32, device=lines.device) >= counts


def _checksum_halves(lines: torch.Tensor, firsts: torch.Tensor) -> list[torch.Tensor]:
    width = lines.element_size()
    words = lines.flatten().contiguous().view(_WORDS[width]).view(len(lines), -1).int()
    words = words & 0xFFFF if width == 2 else words ^ ((words >> 16) & 0xFFFF)
    odd = torch.arange(1, 2 * words.shape[1], 2, dtype=torch.int32, device=lines.device)
    total = (words * odd.add(firsts, alpha=2 * max(1, width // 4))).sum(1, True, dtype=torch.int32)
    return [total & 0xFFFF, (total >> 16) & 0xFFFF]


def _measure_lines(
    values: torch.Tensor,
    counts: torch.Tensor | None,
    eps: float,
    divisor: torch.Tensor | None,
    halves: Sequence[torch.Tensor] = (),
) -> torch.Tensor:
    """Return the partial results of each line, of which `counts` elements count and the rest are zeros."""
    padding = None if counts is None else _padding(values, counts)
    filled = values if padding is None else torch.where(padding, values[:, :1], values)
    low, high = filled.amin(1, True), filled.amax(1, True)
    del filled
    size = torch.full_like(low, values.shape[1]) if counts is None else counts.to(values.dtype)
    divisor = torch.ones_like(low) if divisor is None else divisor.to(values.dtype).expand_as(low)
    limits = torch.finfo(values.dtype)
    # The unit is a power of two, so that dividing by it is exact and squares stay in range.
    unit = torch.maximum(-low, high).clamp(limits.tiny, limits.max / 4).log2().floor().exp2()
    centred = values / unit
    pivot = centred.sum(1, True) / size
    centred -= pivot
    if padding is not None:
        centred.masked_fill_(padding, 0)
    moments = [centred.sum(1, True) / size, centred.square_().sum(1, True) / size]
    sizes = torch.abs(values, out=centred)
    is_small = sizes < eps * divisor
    marks = is_small if padding is None else is_small.masked_fill_(padding, False), sizes.isnan(), sizes == np.inf
    tallies = [mark.sum(1, True, dtype=values.dtype) for mark in marks]
    checksum = [half.to(values.dtype) for half in halves] or [torch.zeros_like(low)] * 2
    return torch.cat([size, low, high, unit, pivot, *moments, *tallies, divisor, *checksum], 1)


def measure(
    tensors: Sequence[torch.Tensor], eps: float, scale: torch.Tensor | None, digest: bool
) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Yield lines of partial results, with the index of each line's tensor.

    The tensors must be strided, not empty, and of one device and dtype.
    """
    device = tensors[0].device
    divisor = None if scale is None else streams.on_device(scale, device).reshape(())
    for pack in _packs(_pieces(tensors), chunk_size(device)):
        sizes, counts = [piece.elements.numel() for piece in pack], None
        if len(pack) == 1:
            lines, owners = pack[0].elements[None], [pack[0].owner]
            firsts = lines.new_full((), (pack[0].first + 2**31) % 2**32 - 2**31, dtype=torch.int32) if digest else None
        else:
            # At this width a piece takes a few lines on average, and the padding adds at most half.
            width = 1 << (sum(sizes) // len(sizes) // 4).bit_length()
            zeros = pack[0].elements.new_zeros(width)
            pads = {rest: zeros[:rest] for rest in {-size % width for size in sizes}}
            parts = [(piece.elements, pads[-size % width]) for piece, size in zip(pack, sizes, strict=True)]
            lines = torch.cat([part for pair in parts for part in pair if part.numel()]).view(-1, width)
            owners = np.repeat([piece.owner for piece in pack], -(-np.array(sizes) // width)).tolist()
            firsts, counts = _firsts_and_counts(zip((piece.first for piece in pack), sizes, strict=True), width, device)
            counts = counts if pads.keys() - {0} else None
        halves = _checksum_halves(lines, firsts) if digest and firsts is not None else ()
        yield owners, _measure_lines(widened(lines), counts, eps, divisor, halves)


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


@lru_cache(maxsize=512)
def _sample_places(sizes: tuple[int, ...], device: torch.device, _stream: object) -> tuple[torch.Tensor, torch.Tensor]:
    hops, counts = np.array([sample_plan(size)[0] for size in sizes])[:, None], np.array(sizes)[:, None]
    return _upload(np.arange(SAMPLE_SIZE) * hops % counts + counts.cumsum(0) - counts, device)


def sample(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return a line with the sample of each tensor. The line of a small tensor repeats its elements."""
    device, samples = tensors[0].device, []
    for pack in _packs((_Piece(tensor.reshape(-1), 0, 0) for tensor in tensors), CHUNK):
        flat = [piece.elements for piece in pack]
        places, _ = _sample_places(tuple(map(len, flat)), device, streams.current(device))
        samples.append((torch.cat(flat) if len(flat) > 1 else flat[0])[places])
    return widened(torch.cat(samples))


def measure_change(before: torch.Tensor, tensors: Sequence[torch.Tensor], eps: float) -> torch.Tensor:
    """Return the partial results of `(sample - before) / norm(before)`, with a count of 0 where `before` is zeros."""
    spans = ((0, min(SAMPLE_SIZE, tensor.numel())) for tensor in tensors)
    _, counts = _firsts_and_counts(spans, SAMPLE_SIZE, before.device)
    padding = _padding(before, counts)
    change, before = (sample(tensors) - before).masked_fill_(padding, 0), before.masked_fill(padding, 0)
    peak = before.abs().amax(1, True).clamp(min=torch.finfo(before.dtype).tiny)
    norm = (before / peak).norm(dim=1, keepdim=True) * peak
    partials = _measure_lines(change, counts, eps, norm)
    partials[:, :1] *= norm != 0
    return partials
