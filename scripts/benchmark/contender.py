"""This process trains two equal models, one unmonitored and one monitored, for a block of steps per request.

Run it as `python contender.py SPEC`, where SPEC is `[tool, config, workload]` in JSON. Each line of input is
`[is_monitored, steps]`, and each line of output is `[cpu, wall]` in seconds per step.
"""

import csv
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmark.workloads import Training, Workload

Flush = Callable[[], None]


def attach_trainmon(training: Training, config: dict[str, Any]) -> Flush:
    from trainmon import TrainerMon

    return TrainerMon(config).set_monitor(training.model, training.optimizer).flush


def attach_msprobe(training: Training, config: dict[str, Any]) -> Flush:
    from msprobe.pytorch import TrainerMon

    Path("config.json").write_text(json.dumps({"targets": {}, **config}))
    monitor = TrainerMon("config.json", params_have_main_grad=False)
    monitor.set_monitor(training.model, grad_acc_steps=1, optimizer=training.optimizer)
    return lambda: None  # msProbe writes within the step, so there is nothing to flush.


def attach_wandb(training: Training, config: dict[str, Any]) -> Flush:
    """Attach `wandb.watch`, offline. It keeps histograms, and its own process, which writes them, is not timed."""
    import wandb

    run = wandb.init(mode="offline", settings=wandb.Settings(console="off"))
    run.watch(training.model, log="all" if config.get("param_distribution") else "gradients", log_freq=1)
    training.optimizer.register_step_post_hook(lambda *_: run.log({}))
    return lambda: None


def attach_by_hand(training: Training, config: dict[str, Any]) -> Flush:
    """Attach the hooks that people write for themselves: the same statistics, each through `.item()`, and no rules."""
    file = Path("by_hand.csv").open("w")  # noqa: SIM115
    write = csv.writer(file).writerow

    def record(kind: str, name: str, tensor: Any) -> None:
        x = tensor.detach().float()
        found = x.min(), x.max(), x.mean(), x.norm(), (x.abs() < 1e-8).float().mean(), x.isnan().sum()
        write([kind, name, *(value.item() for value in found)])

    def hook(name: str, module: torch.nn.Module) -> None:
        def on_forward(_: Any, args: Any, output: torch.Tensor) -> None:
            for slot, tensor in ((f"{name}.input", args[0]), (f"{name}.output", output)):
                record("actv", slot, tensor)
                if tensor.requires_grad:
                    tensor.register_hook(lambda gradient, slot=slot: record("actv_grad", slot, gradient))

        module.register_forward_hook(on_forward)

    def before_step(*_: Any) -> None:
        for name, parameter in training.model.named_parameters():
            record("grad", name, parameter.grad)
            if config.get("param_distribution"):
                record("param_origin", name, parameter)

    def after_step(*_: Any) -> None:
        for name, parameter in training.model.named_parameters():
            record("param_updated", name, parameter)
            for kind in ("exp_avg", "exp_avg_sq"):
                record(kind, name, training.optimizer.state[parameter][kind])

    training.optimizer.register_step_pre_hook(before_step)
    if config.get("xy_distribution"):
        training.optimizer.register_step_post_hook(after_step)
        for name, module in training.model.named_modules():
            hook(name, module)
    return file.flush


TOOLS = {"trainmon": attach_trainmon, "msProbe": attach_msprobe, "wandb.watch": attach_wandb, "by hand": attach_by_hand}


def serve(tool: str, config: dict[str, Any], workload: Workload) -> None:
    """Train a block of steps for each line of standard input, and print the block's times."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # msProbe logs to standard output, which would corrupt the answers.
    torch.set_num_threads(1)
    trainings = Training(workload), Training(workload)
    flush = TOOLS[tool](trainings[True], config)
    for line in sys.stdin:
        is_monitored, steps = json.loads(line)
        cpu, wall = time.process_time(), time.perf_counter()
        for _ in range(steps):
            trainings[is_monitored].step()
        if is_monitored:
            flush()
        torch.get_device_module(workload.device).synchronize()
        print(json.dumps([(time.process_time() - cpu) / steps, (time.perf_counter() - wall) / steps]), file=answers)


if __name__ == "__main__":
    tool, config, workload = json.loads(sys.argv[1])
    serve(tool, config, Workload(*workload))
