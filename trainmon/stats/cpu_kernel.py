"""The Numba kernel: every statistic of a CPU tensor from one vectorised pass over its memory.

A tensor is read in blocks that fit the L1 cache. A block is summed in its own precision, which is what makes the
loop fast, and blocks are merged in float64. Sums run over `x * gain - pivot`: a power-of-two gain keeps squares
in range, and a pivot near the mean keeps the variance from cancelling. Both carry over from block to block; a
block that they do not suit is summed again while it is still in the cache.

Everything compiled is in this one file, because Numba's cache notices changes to this file only.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, njit, types
from numba.extending import intrinsic

FLOAT32, BFLOAT16, FLOAT16, FLOAT64, INT64, INT32, INT16, INT8, UINT8 = range(9)
ITEM_SIZES = (4, 2, 2, 8, 8, 4, 2, 1, 1)
BLOCK = 4096

# count, min, max, mean, std, small, nans, infs
Part = tuple[float, float, float, float, float, float, float, float]
EMPTY: Part = (0.0, math.inf, -math.inf, 0.0, 0.0, 0.0, 0.0, 0.0)


def _compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, error_model="numpy", **options)(function)
        except RuntimeError:  # no writable cache folder
            return njit(error_model="numpy", **options)(function)

    return decorate


@intrinsic
def _pointer(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), emit


@intrinsic
def _decode(typing_context: Any, stored: Any) -> Any:
    """A stored element as a float. Numba has no 16-bit floats: uint16 stands for bf16 and int16 for fp16."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if stored == types.uint16:
            word = ir.IntType(32)
            return builder.bitcast(builder.shl(builder.zext(args[0], word), word(16)), ir.FloatType())
        if stored == types.int16:
            return builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType())
        return args[0]

    return (types.float64 if stored == types.float64 else types.float32)(stored), emit


def _extreme(name: str) -> Any:
    """A min or max that may assume no NaN, so that it vectorises. A NaN shows in the sums, which may not."""

    @intrinsic
    def choose(typing_context: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            kind = args[0].type
            function = builder.module.declare_intrinsic(name, [kind], ir.FunctionType(kind, [kind, kind]))
            return builder.call(function, args, fastmath=("nnan", "nsz"))

        return left(left, left), emit

    return choose


_lower = _extreme("llvm.minnum")
_higher = _extreme("llvm.maxnum")


@_compiled(fastmath={"reassoc", "contract", "nsz"})
def _sums(block: Any, limit: Any, gain: Any, pivot: Any) -> tuple[float, float, float, float, float]:
    low = high = _decode(block[0])
    total = squares = type(gain)(0)
    small = np.int32(0)
    for index in range(block.size):
        value = _decode(block[index])
        low = _lower(low, value)
        high = _higher(high, value)
        small = np.int32(small + np.int32(abs(value) < limit))
        shifted = value * gain - pivot
        total += shifted
        squares += shifted * shifted
    return np.float64(low), np.float64(high), np.float64(total), np.float64(squares), np.float64(small)


@_compiled()
def _count_non_finite(block: Any) -> tuple[int, int, int]:
    nans = above = below = 0
    for index in range(block.size):
        value = _decode(block[index])
        nans += value != value
        above += value == math.inf
        below += value == -math.inf
    return nans, above, below


@_compiled()
def _summarise(block: Any, limit: Any, gain: float, pivot: float, reach: int) -> tuple[Part, float, float]:
    """One block's part, and the gain and pivot to try on the next. `reach` is the largest safe exponent."""
    real = type(limit)
    count = float(block.size)
    low, high, total, squares, small = _sums(block, limit, real(gain), real(pivot))
    if not math.isfinite(squares):
        nans, above, below = _count_non_finite(block)
        if nans:
            return (count, math.nan, math.nan, 0.0, 0.0, small, float(nans), float(above + below)), gain, pivot
        if above + below:
            return (count, low, high, 0.0, 0.0, small, 0.0, float(above + below)), gain, pivot
    if low == high:
        return (count, low, high, low, 0.0, small, 0.0, 0.0), gain, pivot

    peak = max(-low, high)
    if not 2.0**-24 < peak * gain < 2.0**40 or abs(pivot) > peak * gain:
        gain = math.ldexp(1.0, max(-reach, min(reach, -math.frexp(peak)[1])))
        pivot = 0.0
        _, _, total, squares, _ = _sums(block, limit, real(gain), real(pivot))
    for _ in range(2):
        if total * total <= 0.75 * count * squares:
            break
        pivot = np.float64(real(pivot + total / count))
        _, _, total, squares, _ = _sums(block, limit, real(gain), real(pivot))
    offset = total / count
    std = math.sqrt(max(squares / count - offset * offset, 0.0)) / gain
    return (count, low, high, (pivot + offset) / gain, std, small, 0.0, 0.0), gain, pivot


@_compiled()
def _merge(left: Part, right: Part) -> Part:
    if left[0] == 0:
        return right
    count = left[0] + right[0]
    share = right[0] / count
    half_gap = 0.5 * right[3] - 0.5 * left[3]
    unit = max(left[4], right[4], abs(half_gap))
    std = 0.0
    if unit > 0:
        within = (1 - share) * (left[4] / unit) ** 2 + share * (right[4] / unit) ** 2
        std = unit * math.sqrt(within + 4 * share * (1 - share) * (half_gap / unit) ** 2)
    mean = left[3] + share * half_gap + share * half_gap
    low, high = min(left[1], right[1]), max(left[2], right[2])
    return count, low, high, mean, std, left[5] + right[5], left[6] + right[6], left[7] + right[7]


@_compiled()
def _element(address: int, index: int, code: int) -> float:
    at = _pointer(address + index * ITEM_SIZES[code])
    if code == FLOAT32:
        return np.float64(carray(at, 1, np.float32)[0])
    if code == BFLOAT16:
        return np.float64(_decode(carray(at, 1, np.uint16)[0]))
    if code == FLOAT16:
        return np.float64(_decode(carray(at, 1, np.int16)[0]))
    if code == FLOAT64:
        return carray(at, 1, np.float64)[0]
    if code == INT64:
        return np.float64(carray(at, 1, np.int64)[0])
    if code == INT32:
        return np.float64(carray(at, 1, np.int32)[0])
    if code == INT16:
        return np.float64(carray(at, 1, np.int16)[0])
    if code == INT8:
        return np.float64(carray(at, 1, np.int8)[0])
    return np.float64(carray(at, 1, np.uint8)[0])


@_compiled()
def _block(address: int, size: int, code: int, limit: float, gain: float, pivot: float) -> Any:
    at = _pointer(address)
    if code == FLOAT64:
        return _summarise(carray(at, size, np.float64), limit, gain, pivot, 1020)
    if code > FLOAT64:
        widened = np.empty(size)
        for index in range(size):
            widened[index] = _element(address, index, code)
        return _summarise(widened, limit, gain, pivot, 1020)
    # Rounded up, so that comparing in float32 gives the answer that float64 would.
    narrow = np.float32(limit)
    if narrow < limit:
        narrow = np.nextafter(narrow, np.float32(math.inf))
    if code == FLOAT32:
        return _summarise(carray(at, size, np.float32), narrow, gain, pivot, 126)
    if code == BFLOAT16:
        return _summarise(carray(at, size, np.uint16), narrow, gain, pivot, 126)
    return _summarise(carray(at, size, np.int16), narrow, gain, pivot, 126)


@_compiled()
def _weigh_words(words: Any, first: int) -> Any:
    total = np.uint32(0)
    weight = np.uint32(2 * first + 1)
    for index in range(words.size):
        word = np.uint32(words[index])
        total = np.uint32(total + np.uint32(np.uint32(word ^ (word >> np.uint32(16))) * weight))
        weight = np.uint32(weight + np.uint32(2))
    return np.int64(total)


@_compiled()
def _block_checksum(address: int, first: int, size: int, code: int) -> int:
    at, width = _pointer(address), ITEM_SIZES[code]
    if width == 1:
        return _weigh_words(carray(at, size, np.uint8), first)
    if width == 2:
        return _weigh_words(carray(at, size, np.uint16), first)
    return _weigh_words(carray(at, size * width // 4, np.uint32), first * width // 4)


@_compiled()
def _store(part: Part, checksum: int, scale: float, row: Any) -> None:
    """Write a row in the order of `records.STATS`."""
    count, low, high, mean, std, small, nans, infs = part
    if nans:
        low = high = mean = norm = std = math.nan
    elif infs:
        mean, norm, std = low + high, math.inf, math.nan
    else:
        norm = math.hypot(mean, std) / scale * math.sqrt(count)
    row[0], row[1], row[2], row[3], row[4] = low / scale, high / scale, mean / scale, norm, std / scale
    row[5], row[6], row[7], row[8], row[9] = small / count, nans, infs, count, checksum & 0xFFFFFFFF


@_compiled()
def scan(address: int, count: int, code: int, eps: float, scale: float, digest: bool, table: Any, row: int) -> None:
    """Read `count` adjacent elements, divided by `scale`, into a row of the table."""
    whole, gain, pivot, checksum = EMPTY, 1.0, 0.0, 0
    for first in range(0, count, BLOCK):
        start, size = address + first * ITEM_SIZES[code], min(BLOCK, count - first)
        part, gain, pivot = _block(start, size, code, eps * scale, gain, pivot)
        whole = _merge(whole, part)
        if digest:
            checksum += _block_checksum(start, first, size, code)
    _store(whole, checksum, scale, table[row])


@_compiled(nogil=True)
def scan_many(jobs: Any, eps: float, scale: float, digest: bool, table: Any) -> None:
    """`scan` for each (address, count, code, row) in `jobs`."""
    for job in jobs:
        scan(job[0], job[1], job[2], eps, scale, digest, table, job[3])


@_compiled()
def _copy(source: Any, stride: int, target: Any) -> None:
    for index in range(target.size):
        target[index] = source[index * stride]


@_compiled()
def _gather(source: int, stride: int, target: int, size: int, width: int) -> None:
    span, read, write = (size - 1) * stride + 1, _pointer(source), _pointer(target)
    if stride == 1 or width == 1:
        whole = width if stride == 1 else 1
        _copy(carray(read, span * whole, np.uint8), stride, carray(write, size * whole, np.uint8))
    elif width == 2:
        _copy(carray(read, span, np.uint16), stride, carray(write, size, np.uint16))
    elif width == 4:
        _copy(carray(read, span, np.uint32), stride, carray(write, size, np.uint32))
    else:
        _copy(carray(read, span, np.uint64), stride, carray(write, size, np.uint64))


@_compiled()
def scan_strided(
    address: int, axes: Any, buffer: Any, code: int, eps: float, scale: float, digest: bool, table: Any, row: int
) -> None:
    """`scan` for elements with gaps, through a `buffer` of one block. `axes` holds (size, stride), innermost last."""
    width = ITEM_SIZES[code]
    start = np.int64(buffer.ctypes.data)
    length, stride = axes[-1, 0], axes[-1, 1]
    count = length
    for axis in range(len(axes) - 1):
        count *= axes[axis, 0]
    whole, gain, pivot, checksum = EMPTY, 1.0, 0.0, 0
    for first in range(0, count, BLOCK):
        size, filled = min(BLOCK, count - first), 0
        while filled < size:
            line, column = divmod(first + filled, length)
            offset = column * stride
            for axis in range(len(axes) - 2, -1, -1):
                line, position = divmod(line, axes[axis, 0])
                offset += position * axes[axis, 1]
            run = min(length - column, size - filled)
            _gather(address + offset * width, stride, start + filled * width, run, width)
            filled += run
        part, gain, pivot = _block(start, size, code, eps * scale, gain, pivot)
        whole = _merge(whole, part)
        if digest:
            checksum += _block_checksum(start, first, size, code)
    _store(whole, checksum, scale, table[row])


@_compiled()
def sample_many(jobs: Any, samples: Any) -> None:
    """Copy a fixed sample of each (address, count, code, hop, size) in `jobs`, one after another."""
    filled = 0
    for job in jobs:
        position = 0
        for _ in range(job[4]):
            samples[filled] = _element(job[0], position, job[2])
            filled += 1
            position += job[3]
            if position >= job[1]:
                position -= job[1]


@_compiled()
def scan_changes(before: Any, after: Any, sizes: Any, rows: Any, eps: float, table: Any) -> None:
    """Read `(after - before) / norm(before)` of each sample. A sample of zeros leaves a row of no elements."""
    after -= before
    first = 0
    for index in range(len(sizes)):
        size, row = sizes[index], rows[index]
        scan(np.int64(before.ctypes.data) + 8 * first, size, FLOAT64, eps, 1.0, False, table, row)
        norm = table[row, 3]
        if norm == 0:
            table[row, 8] = 0
        else:
            scan(np.int64(after.ctypes.data) + 8 * first, size, FLOAT64, eps, norm, False, table, row)
        first += size
