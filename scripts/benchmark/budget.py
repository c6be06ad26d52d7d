"""These sections of the benchmark measure the preset `auto` over whole cycles, in single steps beside three twins."""

import json
import random
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch

from benchmark.support import ENVIRONMENT, print_table, verdict
from benchmark.workloads import DEEP, LLAMA, WIDE, Training, Workload
from trainmon import TrainerMon, load
from trainmon.runtime import watchdog, worker
from trainmon.runtime.budget import WINDOW
from trainmon.sinks import file_writer
from trainmon.stats.table import StatTable

SETTLING_STEPS = 100
# Two plain trainings take turns with the monitored one and with one that is read barely.
TRAININGS = 4
TARGET = 0.03


class _OwnTime:
    """`_OwnTime` replaces `perf_counter` and stands still during the twins' steps, which are no part of the run."""

    def __init__(self) -> None:
        self._clock, self._paused_at, self._lost = time.perf_counter, 0.0, 0.0

    def __call__(self) -> float:
        return (self._paused_at or self._clock()) - self._lost

    def pause(self, is_paused: bool) -> None:
        if is_paused:
            self._paused_at = self._paused_at or self._clock()
        elif self._paused_at:
            self._lost, self._paused_at = self._lost + self._clock() - self._paused_at, 0.0


def _slow_the_timers() -> None:
    """Give a step as many heartbeats and flushes as in a run of its own. They would go on during the twins' steps."""
    watchdog.TICK_SECONDS *= TRAININGS
    worker.FLUSH_SECONDS *= TRAININGS
    file_writer.REST_SECONDS *= TRAININGS


def _read_barely(training: Training) -> None:
    """Read the gradients and the blocks' outputs and drop the result, which is the least that a sentinel step costs."""
    model, tables = training.model, [StatTable(0.0)]
    parameters = list(model.parameters())

    def read_output(module: object, args: object, output: torch.Tensor) -> None:
        tables[0].read(output)

    def read_gradients(*_: object) -> None:
        tables[0].read_many([one.grad for one in parameters if one.grad is not None])
        tables[0] = StatTable(0.0)

    for block in next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList)):
        block.register_forward_hook(read_output)
    training.optimizer.register_step_pre_hook(read_gradients)


def _measure(workload: Workload, steps: int) -> dict[str, float]:
    """Time each step on its own thread. All that other threads use, at any time, counts as the monitor's."""
    time.perf_counter = own_time = _OwnTime()
    _slow_the_timers()
    torch.set_num_threads(1)
    trainings = [Training(workload) for _ in range(TRAININGS)]
    seconds, shuffler = np.zeros((steps, TRAININGS)), random.Random(0)
    _read_barely(trainings[3])
    with TrainerMon("auto").set_monitor(trainings[2].model, trainings[2].optimizer) as monitor:
        for step in range(-SETTLING_STEPS, steps):
            if not step:
                monitor.flush()
                elsewhere = time.process_time() - time.thread_time()
            for number in shuffler.sample(range(TRAININGS), TRAININGS):
                own_time.pause(number != 2)
                began = time.thread_time()
                trainings[number].step()
                seconds[max(0, step), number] = time.thread_time() - began
        monitor.flush()
        elsewhere = time.process_time() - time.thread_time() - elsewhere
    scalars = load("monitor_output", kinds="scalars", steps=range(SETTLING_STEPS, SETTLING_STEPS + steps))
    plain = seconds[:, :2].mean()
    added, noise = seconds[:, 2] - seconds[:, :2].mean(axis=1), seconds[:, 1] - seconds[:, 0]
    return {
        "plain": plain,
        "added": (added.mean() + elsewhere / steps) / plain,
        "elsewhere": elsewhere / steps / plain,
        "added_error": added.std() / steps**0.5 / plain,
        "bare": seconds[:, 3].mean() / plain - 1,
        "noise": noise.mean() / plain,
        "noise_error": noise.std() / steps**0.5 / plain,
        "estimate": scalars.value[scalars.name == "monitor_cost"].iloc[-1],
        "full": scalars.value[scalars.name == "full_step"].sum(),
    }


def _report(name: str, workload: Workload, steps: int) -> None:
    command = [sys.executable, "-m", "benchmark.budget", json.dumps([workload, steps])]
    with tempfile.TemporaryDirectory() as folder:
        found = json.loads(subprocess.check_output(command, cwd=folder, env=ENVIRONMENT))
    added, estimate = found["added"], found["estimate"]
    cells = {
        "Plain step, ms": f"{1e3 * found['plain']:.1f}",
        "Full steps": f"{found['full']:.0f} of {steps}",
        "Plain against plain": f"{found['noise']:+.1%} ± {found['noise_error']:.1%}",
        "Bare reads": f"{found['bare']:+.1%}",
        "Added CPU time": f"{added:+.1%} ± {found['added_error']:.1%} ({verdict(added <= TARGET, f'{TARGET:.0%}')})",
        "Of that on other threads": f"{found['elsewhere']:.1%}",
        "Its own estimate": f"{estimate:.1%} ({verdict(abs(estimate - added) <= 0.01, 'within a point')})",
    }
    print_table(f"`auto` on {name}, as means with their standard errors", tuple(cells), [tuple(cells.values())])


def auto_deep(rounds: int) -> None:
    _report("deep", DEEP, WINDOW * -(-rounds // 10))


def auto_wide(rounds: int) -> None:
    _report("wide", WIDE, 64 * -(-rounds // 5))


def auto_llama(rounds: int) -> None:
    _report("Llama", LLAMA, WINDOW * -(-rounds // 10))


if __name__ == "__main__":
    given, count = json.loads(sys.argv[1])
    print(json.dumps(_measure(Workload(*given), count)))
