"""The Numba kernel computes every statistic of a CPU tensor in one vectorised pass over its memory.

A tensor is read in blocks that fit the cache. A block is summed in float32 (float64 for float64 and integer tensors),
which makes the loop fast, and blocks are merged in float64. Sums run over `x * gain - pivot`: a power-of-two gain keeps
squares in range, and a pivot near the mean keeps the variance from cancelling. Both carry over from block to block; a
block that they do not suit is summed again while it is still in the cache.

All compiled code is in this one file, because Numba's cache notices changes to this file only.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

FLOAT32, BFLOAT16, FLOAT16, FLOAT64, INT64, INT32, INT16, INT8, UINT8 = range(9)
ITEM_SIZES = (4, 2, 2, 8, 8, 4, 2, 1, 1)
# A lane adds up 256 elements of a block. With more, a one-sided rounding error could exceed 1e-5.
BLOCK = 8192
LANES, WAYS = 8, 4
PREFETCH_BYTES = 2048
_FUSED = ("contract",)
_WORD = ir.IntType(32)

# A partial result is (count, min, max, mean, std, small, nans, infs), where `small` counts |x| < limit.
Summary = tuple[float, float, float, float, float, float, float, float]
EMPTY: Summary = (0.0, math.inf, -math.inf, 0.0, 0.0, 0.0, 0.0, 0.0)


_PART = "UniTuple(f8, 8)"
_TABLE, _JOBS = "f8[:, ::1]", "i8[:, ::1]"

# This decorator serves functions that take several dtypes. They are not cached, because processes that store
# different signatures of one function at the same time can mix up its cache files.
_generic = njit(error_model="numpy")


def _compiled(arguments: str, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that compiles on import, for the types `arguments` only, so that nothing compiles mid-run."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return njit(f"({arguments},)", cache=True, error_model="numpy", **options)(function)
        except Exception:  # The cache may be unwritable or damaged.
            return njit(f"({arguments},)", error_model="numpy", **options)(function)

    return decorate


@intrinsic
def _pointer(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), emit


def _real_type(stored: Any) -> Any:
    return types.float64 if stored == types.float64 else types.float32


def _emit_decode(builder: Any, stored: Any, words: Any) -> Any:
    """Emit code that converts `words`, one element or a vector, from the type `stored` to floats.

    Numba has no 16-bit floats, so uint16 stands for bf16 and int16 for fp16.
    """

    def like(element: Any) -> Any:
        return ir.VectorType(element, words.type.count) if isinstance(words.type, ir.VectorType) else element

    if stored == types.uint16:
        wide = like(ir.IntType(32))
        return builder.bitcast(builder.shl(builder.zext(words, wide), wide(16)), like(ir.FloatType()))
    if stored == types.int16:
        return builder.fpext(builder.bitcast(words, like(ir.HalfType())), like(ir.FloatType()))
    return words


@intrinsic
def _decode(typing_context: Any, stored: Any) -> Any:
    return _real_type(stored)(stored), lambda context, builder, signature, args: _emit_decode(builder, stored, args[0])


class _Vectors:
    """`_Vectors` emits LLVM operations on `lanes` floats of one type at once."""

    def __init__(self, builder: Any, real: Any, lanes: int) -> None:
        self.builder = builder
        self.bits = 64 if real == ir.DoubleType() else 32
        self.reals, self.integers = ir.VectorType(real, lanes), ir.VectorType(ir.IntType(self.bits), lanes)

    def spread(self, value: Any) -> Any:
        first = self.builder.insert_element(self.reals(0), value, _WORD(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(_WORD, self.reals.count)(0))

    def magnitude(self, values: Any) -> Any:
        """Emit `abs(values)` as integers that order NaN last. Comparing integers leaves the float units to the sums."""
        words = self.builder.bitcast(values, self.integers)
        return self.builder.and_(words, self.integers(2 ** (self.bits - 1) - 1))

    def extreme(self, comparison: str, vectors: list[Any]) -> Any:
        """Emit the elementwise minimum or maximum of `vectors`. A NaN invalidates it, but shows in the sums."""
        builder = self.builder
        return reduce(lambda a, b: builder.select(builder.fcmp_ordered(comparison, a, b), a, b), vectors)

    def across(self, operation: str, *operands: Any) -> Any:
        name = f"vector.reduce.{operation}.v{self.reals.count}f{self.bits}"
        return self._call(name, self.reals.element, operands, ("reassoc",) if operation == "fadd" else ("nnan", "nsz"))

    def prefetch(self, pointer: Any) -> None:
        ahead = self.builder.gep(self.builder.bitcast(pointer, cgutils.voidptr_t), [_WORD(PREFETCH_BYTES)])
        self._call("prefetch.p0", ir.VoidType(), (ahead, _WORD(0), _WORD(3), _WORD(1)), ())

    def _call(self, name: str, result: Any, operands: tuple[Any, ...], flags: tuple[str, ...]) -> Any:
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}")
        return self.builder.call(function, operands, fastmath=flags)


def _emit_sums(builder: Any, array: Any, stored: Any, settings: list[Any], lanes: int, ways: int) -> list[Any]:
    """Emit the inner loop over `ways` vectors at a time, since LLVM does not vectorise a loop that has a prefetch."""
    vectors = _Vectors(builder, settings[0].type, lanes)
    limit, gain, pivot = map(vectors.spread, settings)
    reals, integers, size = vectors.reals, vectors.integers, array.nitems
    starts = reals(math.inf), reals(-math.inf), integers(0), *[reals(0)] * (1 + ways)
    low, high, small, total, *squares = (cgutils.alloca_once_value(builder, start) for start in starts)
    with cgutils.for_range_slice(builder, size.type(0), size, size.type(lanes * ways)) as (index, _):
        vector_type = ir.VectorType(array.data.type.pointee, lanes)
        at = builder.bitcast(builder.gep(array.data, [index]), vector_type.as_pointer())
        pointers = [builder.gep(at, [_WORD(way)]) for way in range(ways)]
        for pointer in pointers[:: 512 // (lanes * stored.bitwidth)]:  # Each cache line needs one prefetch.
            vectors.prefetch(pointer)
        found = [_emit_decode(builder, stored, builder.load(pointer, align=1)) for pointer in pointers]
        builder.store(vectors.extreme("<", [*found, builder.load(low)]), low)
        builder.store(vectors.extreme(">", [*found, builder.load(high)]), high)
        shifted = [builder.fsub(builder.fmul(values, gain, flags=_FUSED), pivot, flags=_FUSED) for values in found]
        builder.store(builder.fadd(builder.load(total), reduce(builder.fadd, shifted)), total)
        for values, moved, own in zip(found, shifted, squares, strict=True):
            is_small = builder.icmp_signed("<", vectors.magnitude(values), builder.bitcast(limit, integers))
            builder.store(builder.sub(builder.load(small), builder.sext(is_small, integers)), small)
            builder.store(builder.fadd(builder.load(own), builder.fmul(moved, moved, flags=_FUSED), flags=_FUSED), own)
    square_sum = reduce(builder.fadd, map(builder.load, squares))
    totals = builder.load(total), square_sum, builder.sitofp(builder.load(small), reals)
    ends = [vectors.across("fmin", builder.load(low)), vectors.across("fmax", builder.load(high))]
    return ends + [vectors.across("fadd", reals.element(0), vector) for vector in totals]


def _summing(lanes: int, ways: int) -> Any:
    @intrinsic
    def sums(typing_context: Any, block: Any, limit: Any, gain: Any, pivot: Any) -> Any:
        """Return the block's min, max, sum, sum of squares and count of small elements."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            array = context.make_array(block)(context, builder, args[0])
            found = _emit_sums(builder, array, block.dtype, list(args[1:]), lanes, ways)
            return context.make_tuple(builder, signature.return_type, found)

        return types.UniTuple(limit, 5)(block, limit, gain, pivot), emit

    return sums


_sum_vectors, _sum_singly = _summing(LANES, WAYS), _summing(1, 1)


@_generic
def _sums(block: Any, limit: Any, gain: Any, pivot: Any) -> tuple[float, float, float, float, float]:
    body, real = block.size - block.size % (LANES * WAYS), type(limit)
    if gain == 1 and pivot == 0:  # A constant gain of 1 and pivot of 0 compile to nothing.
        main = _sum_vectors(block[:body], limit, real(1), real(0))
    else:
        main = _sum_vectors(block[:body], limit, gain, pivot)
    rest = _sum_singly(block[body:], limit, gain, pivot)
    low, high = np.float64(min(main[0], rest[0])), np.float64(max(main[1], rest[1]))
    return low, high, np.float64(main[2]) + rest[2], np.float64(main[3]) + rest[3], np.float64(main[4]) + rest[4]


@_generic
def _count_non_finite(block: Any) -> tuple[int, int, int]:
    nans = above = below = 0
    for index in range(block.size):
        value = _decode(block[index])
        nans += value != value
        above += value == math.inf
        below += value == -math.inf
    return nans, above, below


@_generic
def _summarise(block: Any, limit: Any, gain: float, pivot: float) -> tuple[Summary, float, float]:
    """Return the partial result of one block, and the gain and pivot to try on the next block."""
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
    if not 2.0**-40 < peak * gain < 2.0**40 or abs(pivot) > peak * gain:
        reach = np.finfo(real).maxexp - 2  # This bound keeps the gain a normal number.
        gain = math.ldexp(1.0, max(-reach, min(reach, -math.frexp(peak)[1])))
        pivot = 0.0
        _, _, total, squares, _ = _sums(block, limit, real(gain), real(pivot))
    for _ in range(2):
        if total * total <= 0.5 * count * squares:
            break
        pivot = np.float64(real(pivot + total / count))
        _, _, total, squares, _ = _sums(block, limit, real(gain), real(pivot))
    offset = total / count
    std = math.sqrt(max(squares / count - offset * offset, 0.0)) / gain
    return (count, low, high, (pivot + offset) / gain, std, small, 0.0, 0.0), gain, pivot


@_compiled(f"{_PART}, {_PART}")
def _merge(left: Summary, right: Summary) -> Summary:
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


@_compiled("i8, i8, i8")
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


@_compiled("i8, i8, i8, f8, f8, f8")
def _block(address: int, size: int, code: int, limit: float, gain: float, pivot: float) -> Any:
    at = _pointer(address)
    limit = limit if limit > 0 else 0.0  # The comparison also catches the limit of a NaN scale.
    if code == FLOAT64:
        return _summarise(carray(at, size, np.float64), limit, gain, pivot)
    if code > FLOAT64:
        widened = np.empty(size)
        for index in range(size):
            widened[index] = _element(address, index, code)
        return _summarise(widened, limit, gain, pivot)
    # The limit is rounded up, so that comparing in float32 gives the answer that float64 would.
    narrow = np.float32(limit)
    if narrow < limit:
        narrow = np.nextafter(narrow, np.float32(math.inf))
    if code == FLOAT32:
        return _summarise(carray(at, size, np.float32), narrow, gain, pivot)
    if code == BFLOAT16:
        return _summarise(carray(at, size, np.uint16), narrow, gain, pivot)
    return _summarise(carray(at, size, np.int16), narrow, gain, pivot)


@_generic
def _weigh_words(words: Any, first: int) -> Any:
    total = np.uint32(0)
    weight = np.uint32(2 * first + 1)
    for index in range(words.size):
        word = np.uint32(words[index])
        total = np.uint32(total + np.uint32(np.uint32(word ^ (word >> np.uint32(16))) * weight))
        weight = np.uint32(weight + np.uint32(2))
    return np.int64(total)


@_compiled("i8, i8, i8, i8")
def _block_checksum(address: int, first: int, size: int, code: int) -> int:
    at, width = _pointer(address), ITEM_SIZES[code]
    if width == 1:
        return _weigh_words(carray(at, size, np.uint8), first)
    if width == 2:
        return _weigh_words(carray(at, size, np.uint16), first)
    return _weigh_words(carray(at, size * width // 4, np.uint32), first * width // 4)


@_compiled(f"{_PART}, i8, f8, f8[::1]")
def _store(part: Summary, checksum: int, scale: float, row: Any) -> None:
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


@_compiled(f"i8, i8, i8, f8, f8, b1, {_TABLE}, i8")
def scan(address: int, count: int, code: int, eps: float, scale: float, digest: bool, table: Any, row: int) -> None:
    """Read `count` adjacent elements, divided by `scale`, into a row of `table`. `digest` asks for the checksum."""
    whole, gain, pivot, checksum = EMPTY, 1.0, 0.0, 0
    for first in range(0, count, BLOCK):
        start, size = address + first * ITEM_SIZES[code], min(BLOCK, count - first)
        part, gain, pivot = _block(start, size, code, eps * scale, gain, pivot)
        whole = _merge(whole, part)
        if digest:
            checksum += _block_checksum(start, first, size, code)
    _store(whole, checksum, scale, table[row])


@_compiled(f"{_JOBS}, f8, f8, b1, {_TABLE}, i8", nogil=True)
def scan_many(jobs: Any, eps: float, scale: float, digest: bool, table: Any, first: int) -> None:
    """Run `scan` for each line of `jobs`, whose columns `kernel.py` defines."""
    for job in jobs:
        scan(job[0], job[1], job[2], eps, scale, digest, table, first + job[3])


@_generic
def _copy(source: Any, stride: int, target: Any) -> None:
    for index in range(target.size):
        target[index] = source[index * stride]


@_compiled("i8, i8, i8, i8, i8")
def _gather(source: int, stride: int, target: int, size: int, width: int) -> None:
    span, read, write = (size - 1) * stride + 1, _pointer(source), _pointer(target)
    if stride == 1:  # Only a constant stride lets LLVM copy whole vectors.
        _copy(carray(read, size * width, np.uint8), 1, carray(write, size * width, np.uint8))
    elif width == 1:
        _copy(carray(read, span, np.uint8), stride, carray(write, size, np.uint8))
    elif width == 2:
        _copy(carray(read, span, np.uint16), stride, carray(write, size, np.uint16))
    elif width == 4:
        _copy(carray(read, span, np.uint32), stride, carray(write, size, np.uint32))
    else:
        _copy(carray(read, span, np.uint64), stride, carray(write, size, np.uint64))


@_compiled(f"i8, i8[:, ::1], f8[::1], i8, f8, f8, b1, {_TABLE}, i8")
def scan_strided(
    address: int, axes: Any, buffer: Any, code: int, eps: float, scale: float, digest: bool, table: Any, row: int
) -> None:
    """Read strided elements as `scan` does, by copying them into `buffer` one block at a time.

    `axes` holds the (size, stride) of each dimension, innermost last.
    """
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


@_generic
def _hop(elements: Any, hop: int, sample: Any) -> None:
    position = 0
    for index in range(sample.size):
        sample[index] = _decode(elements[np.uint64(position)])
        position += hop if position + hop < elements.size else hop - elements.size


@_compiled("i8[:], f8[::1]")
def _sample(job: Any, sample: Any) -> None:
    address, count, code, hop = job[0], job[1], job[2], job[4]
    if code == FLOAT32:
        _hop(carray(_pointer(address), count, np.float32), hop, sample)
    elif code == BFLOAT16:
        _hop(carray(_pointer(address), count, np.uint16), hop, sample)
    else:
        for index in range(sample.size):
            sample[index] = _element(address, index * hop % count, code)


@_compiled(f"{_JOBS}, f8[::1]", nogil=True)
def sample_many(jobs: Any, samples: Any) -> None:
    """Copy the sample of each job into `samples`, one after another."""
    filled = 0
    for job in jobs:
        _sample(job, samples[filled : filled + job[5]])
        filled += job[5]


@_compiled(f"{_JOBS}, f8[::1], f8[::1], f8, {_TABLE}, i8", nogil=True)
def scan_changes(jobs: Any, before: Any, buffer: Any, eps: float, table: Any, first: int) -> None:
    """Read `(sample - before) / norm(before)` of each job. A `before` of zeros leaves a row of no elements."""
    filled = 0
    for job in jobs:
        size, row = job[5], first + job[3]
        scan(np.int64(before.ctypes.data) + 8 * filled, size, FLOAT64, eps, 1.0, False, table, row)
        norm = table[row, 3]
        if norm == 0:
            table[row, 8] = 0
        else:
            _sample(job, buffer[:size])
            for index in range(size):
                buffer[index] -= before[np.uint64(filled + index)]
            scan(np.int64(buffer.ctypes.data), size, FLOAT64, eps, norm, False, table, row)
        filled += size
