"""The Triton kernel computes every statistic of one tensor, or of a whole list, in one launch and one pass.

Each program sums a span of one tensor in float32, over `x * gain - pivot` as the CPU kernel does, and stores its
partial result in float64. The tensor's last program to finish merges the partial results in a fixed order, so that
results do not depend on timing. The only atomic operation counts the programs that have finished.

Addresses are passed as integers and dtypes as codes, so that one compiled kernel serves all tensors.
"""

import triton
import triton.language as tl
from triton.language import tensor as T  # Every value in a kernel that is not a constant has this type.

FLOAT32, BFLOAT16, FLOAT16, INT64, INT32, UINT8, INT8, INT16, E4M3, E5M2 = (tl.constexpr(code) for code in range(10))
# A tile is DEPTH x LANES. With four warps each thread has whole columns, so that summing them needs no exchange.
# The checksum overflows on purpose, for which TRITON_DEBUG=1 would compile asserts.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": True, "sanitize_overflow": False}
LANES, DEPTH = tl.constexpr(1024), tl.constexpr(4)
TILE = tl.constexpr(LANES.value * DEPTH.value)
# One load takes at most this many elements, which must lie together at an address that is a multiple of 16.
VECTOR = tl.constexpr(8)
# The general loop needs many registers per element, so more lanes would limit how many programs run at once.
FEW_LANES = tl.constexpr(512)
# A job has the columns that `kernel.py` defines, followed by the index of its first program.
JOB_WIDTH = tl.constexpr(7)
# A scratch line holds count, low, high, mean, sum of squared deviations, small, nans, infs and checksum.
SCRATCH_WIDTH = tl.constexpr(9)
# An output line has the columns of `torch_kernel.PARTIAL_COLUMNS`.
OUTPUT_WIDTH = tl.constexpr(13)
SAMPLE = tl.constexpr(1024)
# No NaN may be a global: before each launch Triton checks that its globals still equal themselves.
INF = tl.constexpr(float("inf"))
# A span takes a trial pass over its first tile, a full pass, and up to two more if the gain or pivot was unsuitable.
MAX_PASSES = tl.constexpr(4)

MEASURE_INTEGERS = (
    *("jobs", "job_count", "address", "count", "code", "length", "stride", "line_stride"),
    *("span", "scale_at", "output", "scratch", "arrivals"),
)


@triton.jit
def _pointer(address: T, TYPE: tl.constexpr) -> T:
    return address.to(tl.int64).to(tl.pointer_type(TYPE))


@triton.jit
def _mix(words: T) -> T:
    """Return each 32-bit word's term of the checksum."""
    return words ^ ((words >> 16) & 0xFFFF)


@triton.jit
def _decode(words: T, CODE: tl.constexpr) -> tuple[T, ...]:
    """Return the values of floats that were loaded as integers, and their terms of the checksum."""
    if CODE == FLOAT32:
        values, terms = words.to(tl.float32, bitcast=True), _mix(words)
    else:
        terms = words.to(tl.int32) & 0xFFFF
        if CODE == BFLOAT16:
            values = (terms << 16).to(tl.float32, bitcast=True)
        else:
            values = words.to(tl.float16, bitcast=True).to(tl.float32)
    return values, terms


@triton.jit
def _decode_byte(bits: T, code: T) -> T:
    """Return the values of 8-bit numbers. Floats go by way of float16's bits, since older GPUs have no fp8."""
    if code == E5M2:
        values = (bits << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif code == E4M3:
        half = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.int16).to(tl.float16, bitcast=True)
        values = tl.where((bits & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)
    else:
        values = tl.where(code == INT8, (bits ^ 0x80) - 0x80, bits).to(tl.float32)
    return values


@triton.jit
def _gather(address: T, offsets: T, mask: T, code: T) -> tuple[T, ...]:
    """Load any dtype and return (values, terms, rest). Element i adds `terms * (2 * i + 1) + rest` to the checksum."""
    rest = tl.zeros(offsets.shape, tl.int32)
    if code == FLOAT32:
        values, terms = _decode(tl.load(_pointer(address, tl.int32) + offsets, mask, 0), FLOAT32)
    elif code == BFLOAT16:
        values, terms = _decode(tl.load(_pointer(address, tl.int16) + offsets, mask, 0), BFLOAT16)
    elif code == FLOAT16:
        values, terms = _decode(tl.load(_pointer(address, tl.int16) + offsets, mask, 0), FLOAT16)
    elif code == INT64:
        long = tl.load(_pointer(address, tl.int64) + offsets, mask, 0)
        lower, upper = _mix(long.to(tl.int32)), _mix((long >> 32).to(tl.int32))
        values, terms, rest = long.to(tl.float32), 2 * (lower + upper), upper - lower
    elif code == INT32:
        word = tl.load(_pointer(address, tl.int32) + offsets, mask, 0)
        values, terms = word.to(tl.float32), _mix(word)
    elif code == INT16:
        short = tl.load(_pointer(address, tl.int16) + offsets, mask, 0).to(tl.int32)
        values, terms = short.to(tl.float32), short & 0xFFFF
    else:
        terms = tl.load(_pointer(address, tl.uint8) + offsets, mask, 0).to(tl.int32)
        values = _decode_byte(terms, code)
    return values, terms, rest


@triton.jit
def _sum_tiles(
    pointer: T,
    length: T,
    gap: T,
    begin: T,
    end: T,
    limit: T,
    gain: T,
    pivot: T,
    CODE: tl.constexpr,
    DIGEST: tl.constexpr,
    HAS_GAPS: tl.constexpr,
) -> tuple[T, ...]:
    """Sum whole, aligned tiles of floats in a fast loop with no mask. A NaN or infinity shows in the sums.

    With `HAS_GAPS`, each line of `length` elements is followed by `gap` others, as in a slice of columns.
    """
    low, high = tl.full([LANES], INF, tl.float32), tl.full([LANES], -INF, tl.float32)
    total, squares = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.float32)
    small, digest = tl.zeros([LANES], tl.int32), tl.zeros([LANES], tl.int32)
    start = tl.multiple_of(pointer + (begin + begin // length * gap), 16)
    column, width = (begin % length).to(tl.uint32), length.to(tl.uint32)
    lane, level = tl.arange(0, LANES), tl.arange(0, DEPTH)[:, None] * LANES
    tile = level + lane[None, :]
    # With three stages the next tiles load while this one is summed. Without them bfloat16 gets 60% of the bandwidth.
    for done in tl.range(0, (end - begin).to(tl.int32), TILE, num_stages=3):
        offsets = done + tile
        if HAS_GAPS:
            offsets += (offsets.to(tl.uint32) + column) // width * gap
            offsets = tl.max_contiguous(tl.multiple_of(offsets, [1, VECTOR]), [1, VECTOR])
        values, terms = _decode(tl.load(start + offsets), CODE)
        low, high = tl.minimum(low, tl.min(values, 0)), tl.maximum(high, tl.max(values, 0))
        shifted = values * gain - pivot
        total += tl.sum(shifted, 0)
        squares += tl.sum(shifted * shifted, 0)
        small += tl.sum((tl.abs(values) < limit).to(tl.int32), 0)
        if DIGEST:  # The checksum is factored by column, which saves a register per element.
            digest += tl.sum(terms, 0) * (2 * (begin.to(tl.int32) + done + lane) + 1) + tl.sum(terms * (2 * level), 0)
    return tl.min(low, 0), tl.max(high, 0), tl.sum(total, 0), tl.sum(squares, 0), tl.sum(small, 0), tl.sum(digest, 0)


@triton.jit
def _sum_floats(
    address: T,
    code: T,
    length: T,
    gap: T,
    begin: T,
    end: T,
    limit: T,
    gain: T,
    pivot: T,
    DIGEST: tl.constexpr,
    HAS_GAPS: tl.constexpr,
) -> tuple[T, ...]:
    words, halves = _pointer(address, tl.int32), _pointer(address, tl.int16)
    if code == FLOAT32:
        sums = _sum_tiles(words, length, gap, begin, end, limit, gain, pivot, FLOAT32, DIGEST, HAS_GAPS)
    elif code == BFLOAT16:
        sums = _sum_tiles(halves, length, gap, begin, end, limit, gain, pivot, BFLOAT16, DIGEST, HAS_GAPS)
    else:
        sums = _sum_tiles(halves, length, gap, begin, end, limit, gain, pivot, FLOAT16, DIGEST, HAS_GAPS)
    return sums


@triton.jit
def _sum_any(
    address: T,
    code: T,
    length: T,
    stride: T,
    line_stride: T,
    begin: T,
    end: T,
    first: T,
    tiled: T,
    limit: T,
    gain: T,
    pivot: T,
) -> tuple[T, ...]:
    """Sum any dtype and layout in a slower loop. It skips `tiled` elements from `first`, which `_sum_tiles` has had."""
    low, high = tl.full([FEW_LANES], INF, tl.float32), tl.full([FEW_LANES], -INF, tl.float32)
    total, squares = tl.zeros([FEW_LANES], tl.float32), tl.zeros([FEW_LANES], tl.float32)
    small, digest = tl.zeros([FEW_LANES], tl.int32), tl.zeros([FEW_LANES], tl.int32)
    nans, infs = tl.zeros([FEW_LANES], tl.int32), tl.zeros([FEW_LANES], tl.int32)
    for done in range(0, (end - begin - tiled).to(tl.int32), FEW_LANES):
        index = begin + done + tl.arange(0, FEW_LANES)
        index += tl.where(index < first, 0, tiled)
        mask, offsets = index < end, index * stride
        if length < end:
            offsets = index // length * line_stride + index % length * stride
        values, terms, rest = _gather(address, offsets, mask, code)
        low, high = tl.where(mask & (values < low), values, low), tl.where(mask & (values > high), values, high)
        shifted = tl.where(mask, values * gain - pivot, 0.0)
        total += shifted
        squares += shifted * shifted
        small += (mask & (tl.abs(values) < limit)).to(tl.int32)
        nans += (values != values).to(tl.int32)
        infs += (tl.abs(values) == INF).to(tl.int32)
        digest += terms * (2 * index.to(tl.int32) + 1) + rest
    sums = tl.sum(total, 0), tl.sum(squares, 0)
    counts = tl.sum(small, 0), tl.sum(digest, 0), tl.sum(nans, 0), tl.sum(infs, 0)
    return tl.min(low, 0), tl.max(high, 0), sums[0], sums[1], counts[0], counts[1], counts[2], counts[3]


@triton.jit
def _sums(
    address: T,
    code: T,
    length: T,
    stride: T,
    line_stride: T,
    begin: T,
    end: T,
    limit: T,
    gain: T,
    pivot: T,
    DIGEST: tl.constexpr,
) -> tuple[T, ...]:
    # This many elements come before the first address that is a multiple of 16.
    skew = (-address & 15) >> tl.where(code == FLOAT32, 2, 1)
    are_lines_aligned = (skew == 0) & ((length | line_stride) % VECTOR == 0) & (length < 2**31)
    has_tiles = (code <= FLOAT16) & (stride == 1) & ((length >= end) | are_lines_aligned)
    first = tl.minimum(begin + skew, end)
    last = tl.where(has_tiles, end - (end - first) % TILE, first)
    gap = tl.where(length >= end, 0, line_stride - length)
    if gap == 0:  # The division by `length` would cost a dense bfloat16 tensor up to a tenth of its speed.
        fast = _sum_floats(address, code, length, gap, first, last, limit, gain, pivot, DIGEST, False)
    else:
        fast = _sum_floats(address, code, length, gap, first, last, limit, gain, pivot, DIGEST, True)
    low, high, total, squares, small, digest = fast
    nans, infs = small * 0, small * 0
    is_finite = squares < INF
    tiled = tl.where(is_finite, last - first, 0)
    if tiled < end - begin:
        slow = _sum_any(address, code, length, stride, line_stride, begin, end, first, tiled, limit, gain, pivot)
        low = tl.where(is_finite & (low < slow[0]), low, slow[0])
        high = tl.where(is_finite & (high > slow[1]), high, slow[1])
        total, squares = tl.where(is_finite, total, 0.0) + slow[2], tl.where(is_finite, squares, 0.0) + slow[3]
        small, digest = tl.where(is_finite, small, 0) + slow[4], tl.where(is_finite, digest, 0) + slow[5]
        nans, infs = slow[6], slow[7]
    return low, high, total, squares, small, digest, nans, infs


@triton.jit
def _measure_span(
    address: T, code: T, length: T, stride: T, line_stride: T, begin: T, end: T, limit: T, part: T, DIGEST: tl.constexpr
) -> None:
    gain, pivot = tl.full([], 1.0, tl.float32), tl.full([], 0.0, tl.float32)
    stop, passes = tl.minimum(begin + TILE, end), tl.full([], 0, tl.int32)
    while passes < MAX_PASSES:
        low, high, total, squares, small, digest, nans, infs = _sums(
            address, code, length, stride, line_stride, begin, stop, limit, gain, pivot, DIGEST
        )
        count, peak = (stop - begin).to(tl.float32), tl.maximum(-low, high)
        varies = (nans + infs == 0) & (low < high)
        needs_gain = varies & ((peak * gain < 2.0**-40) | (peak * gain > 2.0**40))
        needs_pivot = varies & (total / count * total > 0.5 * squares)
        passes += 1
        if (stop == end) & ((passes == MAX_PASSES) | ~(needs_gain | needs_pivot)):
            passes = tl.full([], MAX_PASSES, tl.int32)
            size, unit = count.to(tl.float64), 1 / gain.to(tl.float64)
            offset = total.to(tl.float64) / size
            deviations = tl.maximum(squares.to(tl.float64) - offset * offset * size, 0.0) * unit * unit
            tl.store(part, size)
            tl.store(part + 1, low)
            tl.store(part + 2, high)
            tl.store(part + 3, tl.where(varies, (pivot.to(tl.float64) + offset) * unit, low.to(tl.float64)))
            tl.store(part + 4, tl.where(varies, deviations, 0.0))
            tl.store(part + 5, small)
            tl.store(part + 6, nans)
            tl.store(part + 7, infs)
            tl.store(part + 8, digest)
        exponent = 254 - ((peak.to(tl.int32, bitcast=True) >> 23) & 0xFF)
        fitting = (tl.minimum(tl.maximum(exponent, 1), 253) << 23).to(tl.float32, bitcast=True)
        new_gain = tl.where(needs_gain, fitting, gain)
        centre = ((pivot + total / count).to(tl.float64) / gain.to(tl.float64) * new_gain.to(tl.float64)).to(tl.float32)
        pivot = tl.where(tl.abs(centre) < INF, centre, 0.0)
        gain, stop = new_gain, end


@triton.jit
def _store_row(
    row: T, count: T, low: T, high: T, mean: T, variance: T, small: T, nans: T, infs: T, scale: T, digest: T
) -> None:
    tl.store(row, count)
    tl.store(row + 1, tl.where(nans > 0, float("nan"), low))
    tl.store(row + 2, tl.where(nans > 0, float("nan"), high))
    tl.store(row + 3, 1.0)
    tl.store(row + 4, mean)
    tl.store(row + 5, 0.0)
    tl.store(row + 6, tl.where(nans + infs > 0, float("nan"), variance))
    tl.store(row + 7, small)
    tl.store(row + 8, nans)
    tl.store(row + 9, infs)
    tl.store(row + 10, scale)
    tl.store(row + 11, digest)
    tl.store(row + 12, 0.0)


@triton.jit
def _merge(partials: T, part_count: T, count: T, scale: T, row: T) -> None:
    # Loads are volatile, as other programs wrote the data. Deviations start from the first span's mean, then shift.
    origin = tl.load(partials + 3, volatile=True)
    low, high = tl.full([128], INF, tl.float64), tl.full([128], -INF, tl.float64)
    zero = tl.zeros([128], tl.float64)
    total, deviations, small, nans, infs, digest = zero, zero, zero, zero, zero, zero
    for done in range(0, part_count.to(tl.int32), 128):
        index = done + tl.arange(0, 128)
        at, mask = partials + index * SCRATCH_WIDTH, index < part_count
        size, gap = tl.load(at, mask, 0.0, volatile=True), tl.load(at + 3, mask, 0.0, volatile=True) - origin
        low = tl.minimum(low, tl.load(at + 1, mask, INF, volatile=True))
        high = tl.maximum(high, tl.load(at + 2, mask, -INF, volatile=True))
        total += size * gap
        deviations += tl.load(at + 4, mask, 0.0, volatile=True) + size * gap * gap
        small += tl.load(at + 5, mask, 0.0, volatile=True)
        nans += tl.load(at + 6, mask, 0.0, volatile=True)
        infs += tl.load(at + 7, mask, 0.0, volatile=True)
        digest += tl.load(at + 8, mask, 0.0, volatile=True)
    elements = count.to(tl.float64)
    offset = tl.sum(total, 0) / elements
    variance = tl.sum(deviations, 0) / elements - offset * offset
    counts = tl.sum(small, 0), tl.sum(nans, 0), tl.sum(infs, 0)
    ends = tl.min(low, 0), tl.max(high, 0)
    checksum = tl.sum(digest, 0)
    _store_row(
        row, elements, ends[0], ends[1], origin + offset, variance, counts[0], counts[1], counts[2], scale, checksum
    )


@triton.jit(do_not_specialize=MEASURE_INTEGERS)
def measure(
    jobs: tl.int64,
    job_count: tl.int64,
    address: tl.int64,
    count: tl.int64,
    code: tl.int64,
    length: tl.int64,
    stride: tl.int64,
    line_stride: tl.int64,
    span: tl.int64,
    scale_at: tl.int64,
    output: tl.int64,
    scratch: tl.int64,
    arrivals: tl.int64,
    eps: tl.float32,
    DIGEST: tl.constexpr,
) -> None:
    """Read the `job_count` tensors in `jobs`, or the tensor at `address` if there are no jobs, into `output`.

    `scale_at` is the address of a float32 divisor, or 0. `arrivals` holds one zero per tensor before and after a
    launch.
    """
    program = tl.program_id(0).to(tl.int64)
    job, first = program * 0, program * 0
    address, count, length = address.to(tl.int64), count.to(tl.int64), length.to(tl.int64)
    if job_count > 0:
        table, beyond = _pointer(jobs, tl.int64), job_count.to(tl.int64)
        while beyond - job > 1:
            middle = (job + beyond) // 2
            is_later = tl.load(table + middle * JOB_WIDTH + 6) > program
            job, beyond = tl.where(is_later, job, middle), tl.where(is_later, middle, beyond)
        line = table + job * JOB_WIDTH
        address, count, code, first = tl.load(line), tl.load(line + 1), tl.load(line + 2), tl.load(line + 6)
        length = count
    scale = tl.full([], 1.0, tl.float32)
    if scale_at != 0:
        scale = tl.load(_pointer(scale_at, tl.float32))

    partials, begin = _pointer(scratch, tl.float64), (program - first) * span
    end, own = tl.minimum(begin + span, count), partials + program * SCRATCH_WIDTH
    _measure_span(address, code, length, stride, line_stride, begin, end, eps * scale, own, DIGEST)

    tl.debug_barrier()
    arrived, part_count = _pointer(arrivals, tl.int32) + job, (count + span - 1) // span
    if tl.atomic_add(arrived, 1, sem="acq_rel") == part_count - 1:
        tl.store(arrived, 0)
        _merge(
            partials + first * SCRATCH_WIDTH,
            part_count,
            count,
            scale,
            _pointer(output, tl.float64) + job * OUTPUT_WIDTH,
        )


@triton.jit(do_not_specialize=("jobs", "samples", "output"))
def sample(jobs: tl.int64, samples: tl.int64, output: tl.int64, eps: tl.float32) -> None:
    """Store each job's sample in `samples` if `output` is 0, or else measure its change. Each job takes one program."""
    job = tl.program_id(0).to(tl.int64)
    line, index = _pointer(jobs, tl.int64) + job * JOB_WIDTH, tl.arange(0, SAMPLE)
    size = tl.load(line + 5)
    mask, kept = index < size, _pointer(samples, tl.float32) + job * SAMPLE + index
    values, _, _ = _gather(tl.load(line), index * tl.load(line + 4) % tl.load(line + 1), mask, tl.load(line + 2))
    if output == 0:
        tl.store(kept, values)
    else:
        before = tl.load(kept).to(tl.float64)
        change, count = values.to(tl.float64) - before, size.to(tl.float64)
        norm, mean = tl.sqrt(tl.sum(before * before, 0)), tl.sum(change, 0) / count
        deviation = tl.where(mask, change - mean, 0.0)
        _store_row(
            _pointer(output, tl.float64) + job * OUTPUT_WIDTH,
            tl.where(norm == 0, 0.0, count),
            tl.min(tl.where(mask, change, INF), 0),
            tl.max(tl.where(mask, change, -INF), 0),
            mean,
            tl.sum(deviation * deviation, 0) / count,
            tl.sum((mask & (tl.abs(change) < eps * norm)).to(tl.int32), 0),
            tl.sum((change != change).to(tl.int32), 0),
            tl.sum((tl.abs(change) == INF).to(tl.int32), 0),
            norm,
            0.0,
        )
