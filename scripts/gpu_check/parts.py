"""Each part of the check runs in a process of its own, and answers with lines of JSON."""

import gc
import importlib.util
import json
import os
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from benchmark.budget import SETTLING_STEPS, TARGET
from benchmark.overhead import SCOPES
from benchmark.workloads import DEEP, Training

from tests.support.kernels import count_syncs
from trainmon import TrainerMon, load
from trainmon.analysis.report import analyse
from trainmon.config import DEFAULT_SOURCES
from trainmon.stats.launch_plan import kernel_for
from trainmon.stats.results import Transfer
from trainmon.stats.table import StatTable

Row = dict[str, Any]
CONFIGS: dict[str, Any] = {**SCOPES, "auto": "auto", "default": None}
TARGETS = {"auto": 0.01, "gradients": 0.01, "everything": 0.1}
WARM_UP_STEPS, WATCHED_STEPS = 6, 6
LAYOUTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "dense": lambda flat: flat,
    "columns": lambda flat: flat.view(-1, 2048)[:, :1024],
    "misaligned": lambda flat: flat[1:],
}


def _seconds(device: str, action: Callable[[], object], repeats: int) -> float:
    """Return the mean wall time of `action`, with the work that it leaves to the device."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        action()
    synchronize()
    return (time.perf_counter() - began) / repeats


def machine(device: str) -> Iterator[Row]:
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("This torch sees no CUDA device. --rehearse runs the check on the CPU.")
    found = kernel_for(torch.empty(1, device=device).device, torch.bfloat16)
    installed = filter(importlib.util.find_spec, ("triton", "transformers"))
    yield {
        "Device": torch.cuda.get_device_name() if device == "cuda" else platform.machine(),
        "Cores": os.cpu_count(),
        "Python": platform.python_version(),
        "torch": torch.__version__,
        **{name: importlib.import_module(name).__version__ for name in installed},
        "Kernel": type(found[0]).__name__ if found else "TORCH OPS, since Triton has failed",
    }


def _syncs(step: Callable[[], None]) -> int:
    """Train a little, and return how often torch has then waited for the device."""
    for _ in range(WARM_UP_STEPS):
        step()
    return sum(count_syncs(step) for _ in range(WATCHED_STEPS))


def setup(device: str, name: str) -> Iterator[Row]:
    """Compare a monitored training with its plain twin. Then wait until the device is free, and time both."""
    from gpu_check import llama

    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True, warn_only=True)
    sources = list(DEFAULT_SOURCES)
    if name in ("DDP", "FSDP2"):
        dist.init_process_group("nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
        sources += ["collectives", "timing"]
    elif name == "compile":  # To record an activation, Inductor must round it, which changes the bits.
        sources = ["gradients", "parameters", "optimizer"]
    elif name == "a CUDA graph" and device == "cpu":
        llama.graphs.stand_in(setattr)
    plain, twin = (llama.Llama(name, llama.SMALL if device == "cuda" else llama.TINY, device, True) for _ in range(2))
    plain_syncs = _syncs(plain.step)
    with TrainerMon({"collect": sources}).set_monitor(twin.model, twin.optimizer) as monitor:
        added_syncs = _syncs(twin.step) - plain_syncs
        monitor.flush()
        weights, report, rows = twin.weights(), analyse("monitor_output"), load("monitor_output", kinds="param_updated")
        is_same = all(map(torch.equal, plain.weights().values(), weights.values()))
        norms = rows[rows.step == rows.step.max()].set_index("name")["norm"]
        error = max(abs(norms[key] / weight.double().norm().item() - 1) for key, weight in weights.items())
        is_whole = rows.step.nunique() >= WARM_UP_STEPS + WATCHED_STEPS
        has_failed = any(note["reason"].startswith("stopped by") for note in report.not_observed)
        yield {
            "Bit-identical": "yes" if is_same else "NO",
            "Added syncs": added_syncs if device == "cuda" else "",
            "Steps": rows.step.nunique(),
            "Error of the weights' norms": f"{error:.0e}",
            "Incidents": ", ".join(one.rule for one in report.incidents) or "none",
            "Not observed": ", ".join(note["name"] for note in report.not_observed[:6]) or "nothing",
            "passed": bool(
                is_same and is_whole and added_syncs <= 0 and error < 1e-4 and not report.incidents and not has_failed
            ),
        }
        sys.stdin.readline()
        for one in (plain, twin):  # The monitor's settings make Dynamo compile the plain twin anew.
            _seconds(device, one.step, 3)
        pairs = [[_seconds(device, one.step, 10) for one in (plain, twin)] for _ in range(3)]
        bare, monitored = map(statistics.median, zip(*pairs, strict=True))
        yield {"Plain step, ms": f"{1e3 * bare:.1f}", "Added, ms": f"{1e3 * (monitored - bare):.1f}"}


def kernel(device: str, *cases: str) -> Iterator[Row]:
    """Compare the kernel's memory bandwidth with that of `Tensor.copy_`, which moves each byte twice."""
    for dtype, layout in map(str.split, cases):
        source = torch.randn(1 << (30 if device == "cuda" else 20), device=device, dtype=getattr(torch, dtype))
        target, table = torch.empty_like(source), StatTable(1e-8)
        actions = partial(table.read, view := LAYOUTS[layout](source)), partial(target.copy_, source)
        read, copy = (statistics.median(_seconds(device, action, 10) for _ in range(5)) for action in actions)
        Transfer([table]).wait()
        speed, best = view.nbytes / read, 2 * source.nbytes / copy
        has_target = device == "cuda" and layout == "dense"
        yield {
            "Kernel, GB/s": f"{speed / 1e9:,.0f}",
            "Copy, GB/s": f"{best / 1e9:,.0f}",
            "Share": f"{speed / best:.0%}",
            "Target": "80%" if has_target else "",
            "passed": speed >= 0.8 * best or not has_target,
        }


def _overhead(device: str, training: Any, steps: int, targets: Mapping[str, float | None]) -> Iterator[Row]:
    """Time one model with each config in turn, and without a monitor before and after each."""
    _seconds(device, training.step, 10)
    before = _seconds(device, training.step, steps // 2)
    for name, target in targets.items():
        is_auto = name == "auto"
        os.chdir(tempfile.mkdtemp(dir="."))  # A monitor would otherwise take up the run of the one before.
        with TrainerMon(CONFIGS[name]).set_monitor(training.model, training.optimizer) as monitor:
            _seconds(device, training.step, SETTLING_STEPS if is_auto else 10)
            monitored = _seconds(device, training.step, 4 * steps if is_auto else steps)
            incidents = [one.rule for one in monitor.incidents if one.severity != "info"]
        after = _seconds(device, training.step, steps // 2)
        added = 2 * monitored / (before + after) - 1
        row = {
            "Plain step, ms": f"{before * 1e3:.1f}, then {after * 1e3:.1f}",
            "Added wall time": f"{added:+.1%}",
            "Its own estimate": f"{analyse('monitor_output').standing.cost:.1%}",
            "Warnings": ", ".join(incidents) or "none",
            "Target": f"under {target:.0%}" if target and device == "cuda" else "",
            "passed": not target or added < target or device == "cpu",
        }
        if is_auto:
            depths = load("monitor_output", kinds="scalars", names="full_step").value[SETTLING_STEPS:]
            row["Full steps"] = f"{depths.sum():.0f} of {len(depths)}"
        yield row
        before = after


def billion(device: str, *configs: str) -> Iterator[Row]:
    from gpu_check import llama

    training = llama.Llama("bf16", llama.BILLION if device == "cuda" else llama.TINY, device, False)
    return _overhead(device, training, 32, {name: TARGETS[name] for name in configs})


def deep(device: str, *configs: str) -> Iterator[Row]:
    training = Training(DEEP._replace(device=device, layers=DEEP.layers if device == "cuda" else 2))
    return _overhead(device, training, 128, dict.fromkeys(configs, TARGET))


def stock(device: str, *models: str) -> Iterator[Row]:
    """Give two rows for each model, that of `auto` and that of the default config."""
    from gpu_check.stock import Stock

    for name in models:
        yield from _overhead(device, Stock(name, device), 16, {"auto": TARGET, "default": None})
        gc.collect()


if __name__ == "__main__":
    # Whatever a library prints goes to the log, so that the answers have their channel to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    parts: dict[str, Any] = {one.__name__: one for one in (machine, setup, kernel, billion, deep, stock)}
    for row in parts[sys.argv[2]](sys.argv[1], *sys.argv[3:]):
        print(json.dumps(row), file=answers, flush=True)
