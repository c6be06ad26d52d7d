"""`trainmon demo` trains a small model with a chosen fault, and prints the incidents that the monitor found."""

import logging
import multiprocessing
from argparse import Namespace

from tqdm import tqdm

from trainmon.analysis.report import TOP, analyse
from trainmon.cli.printing import command_line, print_notes, print_report
from trainmon.demo.faults import FAULTS
from trainmon.demo.process_faults import PROCESS_FAULTS
from trainmon.demo.trainings import Language, Training
from trainmon.schema.errors import InputError, logger, suggest

_FAULTS = {**FAULTS, **PROCESS_FAULTS}
_CHOICES: dict[str, type[Training]] = {**{name: fault.training for name, fault in _FAULTS.items()}, "none": Language}


def run(arguments: Namespace) -> int:
    name = arguments.fault
    if name == "list":
        print("\n".join(f"{choice:16} {training.__doc__}" for choice, training in _CHOICES.items()))
        return 0
    if name not in _CHOICES:
        raise InputError(f"unknown fault {name!r}{suggest(name, ['list', *_CHOICES])}")
    training = _CHOICES[name]
    start = f"From step {_FAULTS[name].start}" if name in _FAULTS else "No fault"
    print(f"Training for {training.steps} steps. {start}: {training.__doc__}\n", flush=True)
    if training.is_fatal:
        process = multiprocessing.get_context("spawn").Process(target=_train, args=(name, arguments.output))
        process.start()
        process.join()
        print()
    else:
        _train(name, arguments.output)
    report = analyse(arguments.output, f"demo-{name}")
    print_notes(report.notes)
    print_report(report, TOP)
    print("\nNext:")
    print("  " + command_line("tensorboard", "--logdir", arguments.output))
    print("  " + command_line("trainmon", "anomaly-analyse", arguments.output))
    print("  " + command_line("trainmon", "csv2tb", arguments.output))
    return 0


def _train(name: str, output: str) -> None:
    # The live log messages are silenced, because the report would repeat them.
    training, level = _CHOICES[name](), logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        steps = tqdm(range(training.steps), disable=None, leave=False)
        training.run({"output_dir": output, "run_name": f"demo-{name}"}, steps)
    finally:
        logger.setLevel(level)
