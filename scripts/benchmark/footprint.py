"""These sections of the benchmark count a Llama's kernel launches, and the files that a long run of it writes."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

from benchmark.support import print_table, verdict
from benchmark.workloads import LLAMA, Training
from trainmon import TrainerMon
from trainmon.config import FIRST_FULL_STEPS, load_config
from trainmon.schema import records
from trainmon.schema.error_boundary import ErrorBoundary
from trainmon.sinks.folder import FolderSink
from trainmon.sinks.sink import SinkContext
from trainmon.stats.cpu import CpuKernel

RANKS, MICRO_STEPS, STEPS = 64, 8, 100_000
# A run with full steps this often writes more than one whose budget allows fewer.
FULL_INTERVAL = 16
_SMALL = LLAMA._replace(batch=2, length=16)
# After the first steps, no step is full under this config.
_SPARSE = {"budget": 1e-9, "format": "api", "alert": {"rules": ["non_finite"]}}
_LAUNCHES = "read", "read_many", "read_strided", "sample", "read_changes"


@contextlib.contextmanager
def _llama(is_distributed: bool) -> Iterator[Training]:
    """Yield a training, under DDP as the first of `RANKS` ranks if `is_distributed`. Its peers are torch's fakes."""
    training = Training(_SMALL)
    with contextlib.ExitStack() as stack:
        if is_distributed:
            dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=RANKS)
            stack.callback(dist.destroy_process_group)
            training.model = DistributedDataParallel(training.model, init_sync=False)
            training.model.register_comm_hook(None, noop_hook)
        yield training


def launches(rounds: int) -> None:
    """Count the calls of the CPU's kernel, made to batch as the GPU's does, for which each call is one launch."""
    rows = []
    for is_distributed in (False, True):
        with _llama(is_distributed) as training, contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(CpuKernel, "prefers_batches", True))
            spies = [
                stack.enter_context(
                    mock.patch.object(CpuKernel, name, autospec=True, side_effect=vars(CpuKernel)[name])
                )
                for name in _LAUNCHES
            ]
            monitor, totals = stack.enter_context(TrainerMon(_SPARSE)), []
            monitor.set_monitor(training.model, training.optimizer)
            for _ in range(FIRST_FULL_STEPS + 2):
                training.step()
                monitor.flush()
                totals.append(sum(spy.call_count for spy in spies))
        full, _, sentinel = np.diff(totals)[-3:]
        counts = f"{sentinel} ({verdict(sentinel <= 40, '40')})", f"{full} ({verdict(full <= 150, '150')})"
        rows.append(("DDP" if is_distributed else "one process", *counts))
    print_table("Launches per step of a Llama with 32 layers", ("", "Sentinel step", "Full step"), rows)


def disk(rounds: int) -> None:
    """Write one rank's real files for a long run, from a real full step and a real sentinel step with noise added."""
    with _llama(True) as training, TrainerMon(_SPARSE) as monitor:
        session: Any = monitor.set_monitor(training.model, training.optimizer)._session  # noqa: SLF001
        latest = []
        for step in range(FIRST_FULL_STEPS + 2):
            training.step(MICRO_STEPS if step >= FIRST_FULL_STEPS - 1 else 1)
            monitor.flush()
            latest += session.worker.steps.latest
    full, _, sentinel = latest[-3:]
    noise = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        config = load_config("auto")
        sink = FolderSink(Path(folder), config, SinkContext(ErrorBoundary(), session.metadata, []))
        sink.configure(config)
        for step in range(STEPS):
            record = full if step < FIRST_FULL_STEPS or step % FULL_INTERVAL == 0 else sentinel
            record.values[:, records.NORM] *= noise.uniform(0.999, 1.001)
            sink.write(replace(record, step=step), [])
            if step % 1000 == 0:
                sink.flush(wait=True)
        sink.close()
        sizes = [file.stat().st_size for file in Path(folder).iterdir()]
    gigabytes, files = RANKS * sum(sizes) / 1e9, RANKS * (len(sizes) + 2)  # The status and the journal come on top.
    row = f"{gigabytes:.1f} ({verdict(gigabytes <= 20, '20')})", f"{files:,} ({verdict(files <= 30_000, '30,000')})"
    print_table(f"`auto` on {RANKS} ranks, {MICRO_STEPS} micro steps, {STEPS:,} steps", ("GB", "Files"), [row])
