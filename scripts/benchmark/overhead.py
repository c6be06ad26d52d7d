"""These sections of the benchmark measure the time that a monitor adds to a training step."""

import time
import timeit
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmark.race import CPU, WALL, Contender, race
from benchmark.support import print_table, verdict
from benchmark.workloads import DEEP, EXPERTS, LLAMA, WIDE, Training, Workload
from trainmon import TrainerMon

GRADIENTS: dict[str, Any] = {
    "wg_distribution": True,
    "format": "csv",
    "ops": ["min", "max", "mean", "norm", "zeros", "nans"],
}
EVERYTHING = {**GRADIENTS, "xy_distribution": True, "mv_distribution": True, "param_distribution": True}
SCOPES = {"gradients": GRADIENTS, "everything": EVERYTHING}
# With this config the monitor is attached, but its only observed step falls into the warm-up.
UNOBSERVED = {"step_interval": 10**9}


def _beside_peer(name: str, workload: Workload, steps: int, pairs: int, rounds: int, targets: dict[str, int]) -> None:
    is_on_cpu = workload.device == "cpu"
    tools = ("msProbe", *["wandb.watch"] * is_on_cpu, "by hand", "trainmon")
    # A process spins while it waits for a GPU, so its CPU time says little there.
    clock = CPU if is_on_cpu else WALL
    # The slow tools get few, short blocks: their figures stand far above the noise.
    few = 1, max(1, pairs // 3)
    field = {
        (scope, tool): Contender(tool, config, workload, *((steps, pairs) if tool == "trainmon" else few))
        for scope, config in SCOPES.items()
        for tool in tools
    }
    field["default config", "trainmon"] = Contender("trainmon", {}, workload, steps, pairs)
    race(list(field.values()), rounds)
    rows = []
    for (scope, tool), contender in field.items():
        against = ""
        if tool == "trainmon" and scope in targets:
            share = contender.added(clock) / field[scope, "msProbe"].added(clock)
            shown = f"1/{1 / share:.0f}" if share > 0 else "within the noise"
            against = f"{shown} ({verdict(share <= 1 / targets[scope], f'1/{targets[scope]}')})"
        times = (f"{1e3 * contender.plain_step(clock):.1f}", f"{1e3 * contender.added(clock):.1f}")
        rows.append((scope, tool, *times, contender.describe(CPU), contender.describe(WALL), against))
    header = ("Records", "Tool", "Plain step, ms", "Added, ms", "Added CPU time", "Added wall time", "Of the peer's")
    print_table(name, header, rows)


def deep(rounds: int) -> None:
    """Compare the tools' overhead on a GPT with many small tensors."""
    _beside_peer("Deep", DEEP, 5, 9, rounds, {"gradients": 30, "everything": 50})


def deep_on_gpu(rounds: int) -> None:
    """Compare them on the same GPT on a GPU, if there is one."""
    if torch.cuda.is_available():
        _beside_peer("Deep, on a GPU", DEEP._replace(device="cuda"), 10, 3, rounds, {"gradients": 30, "everything": 50})


def wide(rounds: int) -> None:
    """Compare the tools' overhead on a GPT with few large tensors."""
    _beside_peer("Wide", WIDE, 1, 4, rounds, {"gradients": 5, "everything": 20})


def llama(rounds: int) -> None:
    """Measure trainmon's overhead on the stock Llama of transformers."""
    field = {scope: Contender("trainmon", config, LLAMA, 2, 4) for scope, config in SCOPES.items()}
    race(list(field.values()), rounds)
    rows = [(scope, f"{1e3 * one.plain_step(CPU):.1f}", one.describe(CPU)) for scope, one in field.items()]
    print_table("Llama", ("Records", "Plain step, ms", "Added CPU time"), rows)


def unobserved(rounds: int) -> None:
    """Measure trainmon's overhead on a step that it does not observe."""
    contender = Contender("trainmon", UNOBSERVED, DEEP, 2, 20)
    race([contender], rounds)
    row = contender.describe(CPU), contender.describe(WALL), verdict(contender.share(CPU) < 0.02, "2%")
    print_table("A step that is not observed, on deep", ("Added CPU time", "Added wall time", "Target"), [row])


def routing(rounds: int) -> None:
    """Measure what it costs that a step's rows change, as they do where a router leaves out other experts each time."""
    workloads = {"fixed": EXPERTS, "changing": EXPERTS._replace(is_routing_fixed=False)}
    field = {name: Contender("trainmon", {}, workload, 10, 2) for name, workload in workloads.items()}
    race(list(field.values()), rounds)
    rows = [
        (name, one.describe(CPU), f"{one.added(CPU) / field['fixed'].added(CPU):.1f} x") for name, one in field.items()
    ]
    print_table("The default config on a mixture of experts", ("Routing", "Added CPU time", "Of the fixed one's"), rows)


def evaluation(rounds: int) -> None:
    """Measure the time added to a forward without grad, with one token, as in generation."""
    torch.set_num_threads(1)
    rows, tokens = [], torch.zeros(1, 1, dtype=torch.long)
    for config in ({}, {"budget": 0.02}):
        plain, watched = trainings = [Training(DEEP._replace(layers=3)) for _ in range(2)]
        with TrainerMon({**config, "format": "api"}).set_monitor(watched.model, watched.optimizer) as monitor:
            for training in trainings * 40:
                training.step()
            monitor.flush()
            with torch.no_grad():
                timers = [timeit.Timer(partial(one.model, tokens), timer=time.thread_time) for one in trainings]
                seconds = np.array([[timer.timeit(20) / 20 for timer in timers] for _ in range(20 * rounds)])
        shown = (f"{1e6 * np.median(one):.0f}" for one in (seconds[:, 0], np.diff(seconds)))
        rows.append(("auto" if config else "default", len(list(plain.model.modules())), *shown))
    print_table("A forward without grad", ("Config", "Modules", "Plain, µs", "Added, µs"), rows)


def scaling(rounds: int) -> None:
    """Measure how trainmon's overhead grows with the number of tensors and with the number of steps."""
    # The base gets the most pairs: both factors are divided by its time, and its short blocks are the noisiest.
    base = Contender("trainmon", EVERYTHING, DEEP, 5, 8)
    tensors = Contender("trainmon", EVERYTHING, DEEP._replace(layers=10 * DEEP.layers), base.steps)
    steps = Contender("trainmon", EVERYTHING, DEEP, 10 * base.steps)
    race([base, tensors, steps], rounds)
    rows = []
    for name, contender in (("10 x the tensors", tensors), ("10 x the steps", steps)):
        factor = contender.added(CPU) * contender.steps / (base.added(CPU) * base.steps)
        plain = contender.plain_step(CPU) * contender.steps / (base.plain_step(CPU) * base.steps)
        rows.append((name, f"{plain:.1f} x", f"{factor:.1f} x", verdict(factor <= 11, "11 x")))
    print_table("Scaling of everything on deep", ("", "Plain CPU time", "Added CPU time", "Target"), rows)
