"""This module checks a kernel on hard cases before use, since no test covers every compiler, CUDA version and GPU."""

import math

import numpy as np
import torch

from trainmon.schema import records
from trainmon.stats import torch_kernel
from trainmon.stats.kernel import Kernel, Scale, Strided
from trainmon.stats.results import ResultRows, Transfer
from trainmon.stats.views import sample_plan

EPS = 0.01


def _cases(device: torch.device) -> list[torch.Tensor]:
    """Build the test tensors on `device`, without a random generator or a copy from the host."""
    wave = torch.arange(21_000, dtype=torch.float32, device=device).sin()
    short = wave[:5000]
    return [
        wave,
        short[1:],
        short * 1e-30,
        (short + 3).bfloat16() * 1e30,
        short.half().masked_fill(short > 0.99, -math.inf),
        short.masked_fill(short > 0.99, math.nan),
        (short[:100] * 1e10).long(),
        (short[:600] * 100).to(torch.int8),
        short[:600].to(torch.float8_e4m3fn),
    ]


def _by_torch_ops(tensor: torch.Tensor, scale: Scale, checksum: bool) -> torch.Tensor:
    return torch.cat([partials for _, partials in torch_kernel.measure([tensor], EPS, scale, checksum)])


def compare_with_torch_ops(kernel: Kernel, device: torch.device) -> None:
    """Raise `ArithmeticError` if any method of `kernel` gives other statistics than torch ops give."""
    tensors, scale = _cases(device), torch.full((), 4.0, dtype=torch.float32, device=device)
    lines = [(tensor.data_ptr(), len(tensor), kernel.codes[tensor.dtype]) for tensor in tensors]
    jobs = np.array([(*line, index, *sample_plan(line[1])) for index, line in enumerate(lines)], np.int64)
    wave = tensors[0]
    # Only the second slice has aligned lines, which the GPU's kernel reads in its fast loop.
    slices = wave.view(100, -1)[:, :50], wave.view(-1, 200)[:, :128]
    found, expected = ResultRows(EPS), ResultRows(EPS)

    kernel.read_many(found, found.reserve(len(jobs)), jobs, scale, True)
    for columns in slices:
        strided = Strided(columns.data_ptr(), kernel.codes[columns.dtype], columns.shape, columns.stride())
        kernel.read_strided(found, found.reserve(1), strided, scale, True)
    results = [_by_torch_ops(tensor, scale, True) for tensor in (*tensors, *slices)]
    with_checksum = len(results)

    kernel.read(found, found.reserve(1), *lines[0], None)
    results.append(_by_torch_ops(wave, None, False))

    before, old = kernel.sample(jobs[:1]), torch_kernel.sample([wave])
    wave *= 2
    kernel.read_changes(found, found.reserve(1), jobs[:1], before)
    results.append(torch_kernel.measure_change(old, [wave], EPS))

    for partials in results:
        expected.add_partials([expected.reserve(1)] * len(partials), partials)
    ours, theirs = np.split(Transfer([found, expected]).wait(), 2)
    ours[with_checksum:, records.CHECKSUM] = 0
    # A mean may be near zero, so its tolerance follows the size of the elements. A checksum must match exactly.
    allowed = 1e-4 * np.abs(np.nan_to_num(theirs, posinf=0, neginf=0))
    allowed[:, records.MEAN], allowed[:, records.CHECKSUM] = allowed[:, records.MAX], 0
    with np.errstate(invalid="ignore"):
        agrees = (np.abs(ours - theirs) <= allowed) | (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    for case, stat in np.argwhere(~agrees).tolist():
        name = records.STATS[stat]
        raise ArithmeticError(f"{name} of case {case} is {ours[case, stat]}, where torch ops give {theirs[case, stat]}")
