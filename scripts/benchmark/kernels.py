"""These sections of the benchmark compare the statistics kernels with a plain sum or copy of the same memory."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

from benchmark.support import print_table, verdict
from trainmon.stats.results import Transfer
from trainmon.stats.table import StatTable


def _medians(actions: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Return each action's median time. An untimed call precedes each timed call, so that caches are equally warm."""
    times: dict[str, list[float]] = {name: [] for name in actions}
    shuffler = random.Random(0)
    for _ in range(repeats):
        for name in shuffler.sample(list(actions), len(actions)):
            actions[name]()
            start = time.perf_counter()
            actions[name]()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found) for name, found in times.items()}


def cpu_kernel(rounds: int) -> None:
    """Time the CPU kernel against `torch.sum`, and its bf16 and fp16 versions against fp32."""
    torch.set_num_threads(1)
    table, rows = StatTable(1e-8), []
    for millions in (1, 4, 16, 64):
        tensor = torch.randn(millions << 20)
        forms = {"fp32": tensor, "bf16": tensor.bfloat16(), "fp16": tensor.half()}
        reads = {name: partial(table.read, form) for name, form in forms.items()}
        took = _medians({"sum": tensor.sum, **reads}, 3 * rounds)
        ratios = took["fp32"] / took["sum"], took["bf16"] / took["fp32"], took["fp16"] / took["fp32"]
        shown = (f"{ratio:.2f}" for ratio in ratios)
        rows.append((f"{millions}M", f"{1e6 * took['fp32']:,.0f}", *shown, verdict(max(ratios) <= 1.5, "each 1.5")))
    header = ("Elements", "fp32, µs", "fp32 / `torch.sum`", "bf16 / fp32", "fp16 / fp32", "Target")
    print_table("CPU kernel", header, rows)


def gpu_kernel(rounds: int) -> None:
    """Compare the GPU kernel's memory bandwidth with that of `Tensor.copy_`."""
    rows = []
    for dtype in (torch.float32, torch.bfloat16):
        source = torch.randn(1 << 30, device="cuda", dtype=dtype)
        target = torch.empty_like(source)

        def copy(source: torch.Tensor = source, target: torch.Tensor = target) -> None:
            target.copy_(source)
            torch.cuda.synchronize()

        def read(source: torch.Tensor = source) -> None:
            table = StatTable(1e-8)
            table.read(source)
            Transfer([table])
            torch.cuda.synchronize()

        took = _medians({"copy": copy, "read": read}, rounds)
        # A copy moves each byte twice.
        speeds = source.nbytes / took["read"] / 1e9, 2 * source.nbytes / took["copy"] / 1e9
        share = speeds[0] / speeds[1]
        rows.append((dtype, *(f"{speed:,.0f}" for speed in speeds), f"{share:.0%}", verdict(share >= 0.8, "80%")))
    print_table("GPU kernel", ("dtype", "Kernel, GB/s", "Copy, GB/s", "Share", "Target"), rows)
