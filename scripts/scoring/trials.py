"""This module runs one training, and collects what the default rules and the other monitors' rules found in it."""

import logging
import math
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch

import trainmon
from scoring.answers import ANSWERS
from scoring.healthy import HEALTHY, STEPS
from scoring.peers import PEERS
from trainmon.analysis.report import analyse
from trainmon.demo.faults import FAULTS, LATER

# A fault that begins at step `LATER` must be reported within this many steps.
MOST_DELAY = 3
# Under a budget, such a fault strikes in a sentinel step, and the full steps that it brings on may take this long.
BUDGETED_START, BUDGETED_DELAY = 333, 12


@dataclass
class Trial:
    """A `Trial` holds the outcome of one training with one seed.

    `told` is the step at whose end the monitor first had an incident. `alarms` maps each rule of `PEERS` to the step
    and name of each of its alarms.
    """

    name: str
    seed: int
    budget: float | None
    incidents: list[trainmon.Incident]
    told: int | None
    is_same_in_rescan: bool
    alarms: dict[str, list[tuple[int, str]]]

    @property
    def start(self) -> int:
        start = FAULTS[self.name].start
        return BUDGETED_START if self.budget and start == LATER else start

    def is_in_time(self, step: int | None) -> bool:
        delay = math.inf if FAULTS[self.name].start != LATER else BUDGETED_DELAY if self.budget else MOST_DELAY
        return step is not None and self.start <= step <= self.start + delay

    def is_in_place(self, name: str) -> bool:
        answer = ANSWERS[self.name]
        return fnmatchcase(name, answer.place) or bool(self.budget and fnmatchcase(name, answer.block))

    @property
    def is_right(self) -> bool:
        """Return whether the first incident has the expected rule and place, and was reported in time."""
        return bool(
            self.incidents
            and self.incidents[0].rule in ANSWERS[self.name].rules
            and self.is_in_place(self.incidents[0].name)
            and self.is_in_time(self.incidents[0].step)
            and self.is_in_time(self.told)
        )

    def verdict_on(self, peer: str) -> str:
        """Grade another monitor's rule, which need not name the type of fault.

        The grade is "right" if the first alarm is in time and in place, "alarm" if any alarm is in time, and otherwise
        "silent".
        """
        if any(self.is_in_time(step) and self.is_in_place(name) for step, name in self.alarms[peer][:1]):
            return "right"
        return "alarm" if any(self.is_in_time(step) for step, _ in self.alarms[peer]) else "silent"


def process_pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(min(8, os.cpu_count() or 1), multiprocessing.get_context("spawn"), _prepare_process)


def _prepare_process() -> None:
    torch.set_num_threads(1)
    logging.getLogger("trainmon").setLevel(logging.CRITICAL)


def run_trial(name: str, seed: int, steps: int | None = None, budget: float | None = None) -> Trial:
    """Run the faulty or healthy training `name` under the default rules, then apply `PEERS` to its rows."""
    training = (FAULTS[name].training if name in FAULTS else HEALTHY[name])(seed)
    training.steps = steps or (training.steps if name in FAULTS else STEPS)
    if budget and name in FAULTS and FAULTS[name].start == LATER:
        training.later, training.steps = BUDGETED_START, training.steps + BUDGETED_START - LATER
    told: list[int] = []

    def counts(incident: trainmon.Incident) -> bool:
        # The easier tasks are solved before a late fault strikes, which `leaked_labels` remarks on.
        return name not in FAULTS or (incident.rule, incident.severity) != ("leaked_labels", "info")

    def watched_steps() -> Iterator[int]:
        for step in range(training.steps):
            yield step
            if not told and any(map(counts, training.monitor.incidents)):
                told.append(step)

    with tempfile.TemporaryDirectory() as folder:
        incidents = training.run({"output_dir": folder, "format": "csv", "budget": budget}, watched_steps()).incidents
        rescanned, rows = analyse(folder, rescan=True).incidents, trainmon.load(folder)
    # Steps that a healthy run's GradScaler skipped are dropped, so their infinities do not count against the peers.
    rows = rows[~rows.step.isin(rows.step[(rows.name == "skipped") & (rows.value > 0)]) | (name in FAULTS)]
    alarms = {peer: list(rule(rows)[["step", "name"]].itertuples(False, None)) for peer, rule in PEERS.items()}
    is_same = [_outline(one) for one in rescanned] == [_outline(one) for one in incidents]
    return Trial(name, seed, budget, list(filter(counts, incidents)), told[0] if told else None, is_same, alarms)


def _outline(incident: trainmon.Incident) -> tuple[object, ...]:
    return incident.id, incident.last_step, incident.count, incident.module
