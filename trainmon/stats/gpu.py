"""This module loads the Triton kernel on first use, and launches it on the current stream without synchronizing."""

import math
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from trainmon.engines.autograd import unintercepted
from trainmon.schema.errors import logger
from trainmon.stats import self_check, streams
from trainmon.stats.device_time import LaunchTimer
from trainmon.stats.kernel import COUNT, INDEX, Kernel, Scale, Strided
from trainmon.stats.results import Partials, ResultRows
from trainmon.stats.torch_kernel import PARTIAL_COLUMNS

# A multiprocessor holds this many programs if each thread keeps to this many registers, which only CUDA can be told.
# A launch aims to fill all once, as each wave has a delay.
PROGRAMS_PER_PROCESSOR, REGISTERS = 3, 168
# A span is a whole number of tiles. The longest bounds float32's error.
SHORTEST_SPAN, LONGEST_SPAN = 1 << 12, 1 << 17
SPARE_LINES = 256
# Job tables are kept up to this many bytes, and each takes at least one block of torch's allocator.
KEPT_TABLE_BYTES, SMALLEST_ALLOCATION = 1 << 20, 512
# A launch of this many waves is always timed.
LONG_WAVES = 4
# An error may pass, such as a lack of memory, so loading is tried again after each of these pauses.
RETRY_SECONDS = (10.0, 60.0, 600.0)


class _Workspace(NamedTuple):
    """A `_Workspace` holds the scratch memory of one stream, whose launches run in turn and so can share it."""

    scratch: torch.Tensor
    arrivals: torch.Tensor


class GpuKernel(Kernel):
    """`GpuKernel` reads GPU tensors with Triton, and leaves the results on the device for a `Transfer` to copy."""

    prefers_batches = True

    def __init__(self, device: torch.device, processors: int) -> None:
        from trainmon.stats import gpu_kernel as compiled

        self._compiled: Any = compiled
        self._device = device
        self._built: dict[tuple[str, bool], Any] = {}
        self._timer = LaunchTimer()
        self._wave = PROGRAMS_PER_PROCESSOR * processors
        self._workspaces: dict[torch.Stream | None, _Workspace] = {}
        self._tables: dict[object, torch.Tensor] = {}
        self._table_bytes = 0
        self.codes = {
            torch.float32: compiled.FLOAT32.value,
            torch.bfloat16: compiled.BFLOAT16.value,
            torch.float16: compiled.FLOAT16.value,
            torch.int64: compiled.INT64.value,
            torch.int32: compiled.INT32.value,
            torch.int16: compiled.INT16.value,
            torch.int8: compiled.INT8.value,
            torch.float8_e4m3fn: compiled.E4M3.value,
            torch.float8_e5m2: compiled.E5M2.value,
            torch.uint8: compiled.UINT8.value,
            torch.bool: compiled.UINT8.value,
        }

    def read(self, rows: ResultRows, row: int, address: int, count: int, code: int, scale: Scale) -> None:
        self._read_one(rows, row, (address, count, code, count, 1, 0), scale, False)

    def read_strided(self, rows: ResultRows, row: int, elements: Strided, scale: Scale, checksum: bool) -> bool:
        address, code, sizes, strides = elements
        if len(sizes) > 2:
            return False
        length, (line_stride, stride) = (1, *sizes)[-1], (0, 1, *strides)[-2:]
        tensor = (address, math.prod(sizes), code, length, stride, line_stride)
        self._read_one(rows, row, tensor, scale, checksum)
        return True

    def _read_one(self, rows: ResultRows, row: int, tensor: tuple[int, ...], scale: Scale, checksum: bool) -> None:
        span = self._span_for(tensor[1])
        self._measure(rows, [row], -(-tensor[1] // span), (0, 0, *tensor, span), scale, checksum)

    def read_many(self, rows: ResultRows, first: int, jobs: np.ndarray, scale: Scale, checksum: bool) -> None:
        span = self._span_for(int(jobs[:, COUNT].sum()))
        programs = -(-jobs[:, COUNT] // span)
        table = self._table(jobs, np.cumsum(programs) - programs)
        what = (table.data_ptr(), len(jobs), 0, 0, 0, 0, 1, 0, span)
        self._measure(rows, (first + jobs[:, INDEX]).tolist(), int(programs.sum()), what, scale, checksum)

    def sample(self, jobs: np.ndarray) -> torch.Tensor:
        table = self._table(jobs, np.zeros(len(jobs), np.int64))
        samples = self._empty((len(jobs), self._compiled.SAMPLE.value), torch.float32)
        self._launch(self._compiled.sample, len(jobs), table.data_ptr(), samples.data_ptr(), 0, 0.0)
        return samples

    def read_changes(self, rows: ResultRows, first: int, jobs: np.ndarray, before: torch.Tensor) -> None:
        table = self._table(jobs, np.zeros(len(jobs), np.int64))
        output = self._output(rows, (first + jobs[:, INDEX]).tolist(), streams.current(self._device))
        self._launch(self._compiled.sample, len(jobs), table.data_ptr(), before.data_ptr(), output, rows.eps)

    def _span_for(self, elements: int) -> int:
        return min(LONGEST_SPAN, SHORTEST_SPAN * (1 + elements // (self._wave * SHORTEST_SPAN)))

    def _measure(
        self, rows: ResultRows, owners: list[int], programs: int, what: tuple[int, ...], scale: Scale, checksum: bool
    ) -> None:
        stream = streams.current(self._device)
        space = self._workspace(stream, programs)
        if scale is not None and (scale.dtype is not torch.float32 or scale.device != self._device):
            with unintercepted():
                scale = streams.on_device(scale, self._device)
        where = (self._output(rows, owners, stream), space.scratch.data_ptr(), space.arrivals.data_ptr())
        scale_at = 0 if scale is None else scale.data_ptr()
        arguments = *what, scale_at, *where, _rounded_up(rows.eps), checksum
        timing = None if stream is None else self._timer.begin(stream, programs >= LONG_WAVES * self._wave)
        self._launch(self._compiled.measure, programs, *arguments)
        if timing is not None:
            timing.end()
            rows.timings.append(timing)

    def _launch(self, function: Any, programs: int, *arguments: Any) -> None:
        # Only the flag for a checksum, which comes last, makes Triton build another kernel. Its lookup costs far more.
        key = function.__name__, arguments[-1] is True
        with streams.using(self._device):
            if (built := self._built.get(key)) is None:  # Triton's interpreter builds nothing.
                limits = {} if torch.version.hip else {"maxnreg": REGISTERS}
                self._built[key] = function[(programs,)](*arguments, **self._compiled.OPTIONS, **limits)
            else:
                built[programs, 1, 1](*arguments)

    def _output(self, rows: ResultRows, owners: Sequence[int], stream: torch.Stream | None) -> int:
        """Reserve one output line for each of `owners` in memory that belongs to `stream`, and return the address."""
        partials = rows.unfilled.get((self, stream))
        if partials is None or len(partials.owners) + len(owners) > len(partials.values):
            values = self._empty((len(owners) + SPARE_LINES, len(PARTIAL_COLUMNS)), torch.float64)
            partials = rows.unfilled[self, stream] = Partials(values, [], stream)
            rows.on_device.append(partials)
        filled = len(partials.owners)
        partials.owners.extend(owners)
        return partials.values.data_ptr() + 8 * len(PARTIAL_COLUMNS) * filled

    def _workspace(self, stream: torch.Stream | None, programs: int) -> _Workspace:
        space = self._workspaces.get(stream)
        if space is None or len(space.arrivals) < programs:
            size = 2 * max(programs, self._wave)
            with unintercepted():
                arrivals = torch.zeros(size, dtype=torch.int32, device=self._device)
            scratch = self._empty((size, self._compiled.SCRATCH_WIDTH.value), torch.float64)
            space = self._workspaces[stream] = _Workspace(scratch, arrivals)
        return space

    def _empty(self, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
        with unintercepted():
            return torch.empty(shape, dtype=dtype, device=self._device)

    def _table(self, jobs: np.ndarray, first_programs: np.ndarray) -> torch.Tensor:
        """Return the job table on the device. A steady loop reuses its addresses, so a table may be there already."""
        key = streams.current(self._device), jobs.tobytes(), first_programs.tobytes()
        if (table := self._tables.get(key)) is None:
            if self._table_bytes > KEPT_TABLE_BYTES:
                self._tables, self._table_bytes = {}, 0
            table = self._tables[key] = self._upload(jobs, first_programs)
            self._table_bytes += max(table.nbytes, SMALLEST_ALLOCATION)
        return table

    def _upload(self, jobs: np.ndarray, first_programs: np.ndarray) -> torch.Tensor:
        """Copy the job table to the device from pinned memory, since a copy from pageable memory may synchronize."""
        with unintercepted():
            table = torch.from_numpy(np.column_stack([jobs, first_programs]))
            if self._device.type == "cpu":  # Triton's interpreter runs on the CPU.
                return table
            return table.pin_memory().to(self._device, non_blocking=True)


@lru_cache(maxsize=8)
def _rounded_up(eps: float) -> float:
    """Round `eps` up to float32, so that comparing in float32 gives the answer that float64 would."""
    with np.errstate(over="ignore"):
        narrow = np.float32(eps)
    return float(narrow if float(narrow) >= eps else np.nextafter(narrow, np.float32(np.inf)))


_kernels: dict[torch.device, Kernel] = {}
# Each device whose kernel has failed maps to the number of failures and the time of the next try.
_failures: dict[torch.device, tuple[int, float]] = {}


def load_kernel(device: torch.device) -> Kernel | None:
    """Return the Triton kernel for `device`, or None while it fails to load or its self-check."""
    failures, due = _failures.get(device, (0, 0.0))
    if device in _kernels or time.monotonic() < due:
        return _kernels.get(device)
    streams.refuse_capture(device)
    try:
        # On one processor, the small cases get spans of several tiles, as only large tensors do on the whole device.
        with unintercepted():
            self_check.compare_with_torch_ops(GpuKernel(device, processors=1), device)
        processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
        _kernels[device] = GpuKernel(device, processors)
    except Exception as error:
        is_final = isinstance(error, ImportError | ArithmeticError) or failures == len(RETRY_SECONDS)
        _failures[device] = failures + 1, math.inf if is_final else time.monotonic() + RETRY_SECONDS[failures]
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if not failures:
            instead = 'torch ops serve, which pass over each tensor a dozen times; the preset "auto" limits their cost'
            logger.warning("trainmon: the Triton kernel is unusable on %s (%s); %s", device, reason, instead)
    return _kernels.get(device)
