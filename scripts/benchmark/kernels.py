"""These sections of the benchmark time the CPU kernel, and count the ops of the kernel that other devices use."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from unittest import mock

import torch

from benchmark.support import print_table, verdict
from benchmark.workloads import LLAMA, Training
from trainmon import TrainerMon
from trainmon.config import FIRST_FULL_STEPS
from trainmon.stats import launch_plan, streams, torch_kernel
from trainmon.stats.table import StatTable

_MAY_BE_VIEWS = ("to", "reshape", "contiguous", "flatten", "unflatten", "resolve_neg")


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


def _count_ops(action: Callable[[], object]) -> int:
    """Count the outermost ops that `action` runs, without those that make a view or only allocate."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        action()

    def computes(event: Any) -> bool:
        name = event.name.removeprefix("aten::")
        if name in _MAY_BE_VIEWS:
            return any(map(computes, event.cpu_children))
        packet = getattr(torch.ops.aten, name)
        return "empty" not in name and not getattr(packet, packet.overloads()[0]).is_view

    ops = [event for event in profile.events() if event.name.startswith("aten::")]
    return sum(computes(one) for one in ops if not getattr(one.cpu_parent, "name", "").startswith("aten::"))


def _forget_kernels() -> None:
    """Drop the kernels and the plans that an earlier section has cached."""
    launch_plan._known.clear()  # noqa: SLF001
    launch_plan._recent_templates.clear()  # noqa: SLF001


def fallback_ops(rounds: int) -> None:
    """Count the ops of the torch-op kernel, with the chunks that it takes on an accelerator."""
    from transformers import LlamaConfig, LlamaForCausalLM

    accelerator_chunk = torch_kernel.chunk_size(torch.device("meta"))
    rows = []
    with (
        mock.patch.dict(launch_plan.LOADERS, cpu=lambda _: None),
        mock.patch.object(torch_kernel, "chunk_size", lambda _: accelerator_chunk),
    ):
        _forget_kernels()
        training = Training(LLAMA._replace(batch=2, length=16))
        training.step()
        plain = _count_ops(training.step)
        configs: dict[str, Any] = {
            "a sentinel step": {"budget": 1e-9},
            "gradients": {"collect": ["gradients"]},
            "default config": {},
        }
        for name, config in configs.items():
            quiet = {**config, "format": "api", "alert": {"rules": ["non_finite"]}}
            with TrainerMon(quiet).set_monitor(training.model, training.optimizer) as monitor:
                for _ in range(FIRST_FULL_STEPS + 2):
                    training.step()
                    monitor.flush()
                rows.append(
                    (
                        f"A narrow Llama, whose plain step has {plain:,}: {name}",
                        f"{_count_ops(training.step) - plain:,}",
                    )
                )
        _forget_kernels()
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8))
    tensors = [one.detach().bfloat16() for one in model.parameters()]

    def measure(checksum: bool) -> None:
        with mock.patch.object(streams, "current", lambda _: None):  # The meta device has no streams.
            list(torch_kernel.measure(tensors, 1e-8, None, checksum))

    for checksum, name in ((False, "gradients or one moment"), (True, "weights, with checksums")):
        count = _count_ops(partial(measure, checksum))
        rows.append((f"A Llama of {sum(map(torch.numel, tensors)) / 1e9:.1f}B parameters: all {name}", f"{count:,}"))
    print_table("Ops that the torch-op kernel adds", ("What", "Ops"), rows)
