"""`trainmon demo` trains a small model with a chosen fault, and prints the incidents that the monitor found."""

import logging
from argparse import Namespace

from tqdm import tqdm

from trainmon.analysis.report import TOP, analyse
from trainmon.cli.printing import command_line, print_notes, print_report
from trainmon.demo.faults import FAULTS
from trainmon.demo.trainings import Language, Training
from trainmon.schema.errors import InputError, logger, suggest

_CHOICES: dict[str, type[Training]] = {**{name: fault.training for name, fault in FAULTS.items()}, "none": Language}


def run(arguments: Namespace) -> int:
    name = arguments.fault
    if name == "list":
        print("\n".join(f"{choice:16} {training.__doc__}" for choice, training in _CHOICES.items()))
        return 0
    if name not in _CHOICES:
        raise InputError(f"unknown fault {name!r}{suggest(name, ['list', *_CHOICES])}")
    training = _CHOICES[name]()
    start = f"From step {FAULTS[name].start}" if name in FAULTS else "No fault"
    print(f"Training for {training.steps} steps. {start}: {training.__doc__}\n", flush=True)
    # The live log messages are silenced, because the report below would repeat them.
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        steps = tqdm(range(training.steps), disable=None, leave=False)
        monitor = training.run({"output_dir": arguments.output, "run_name": f"demo-{name}"}, steps)
    finally:
        logger.setLevel(level)
    report = analyse(arguments.output, monitor.state_dict()["run_id"])
    print_notes(report.notes)
    print_report(report, TOP)
    print("\nNext:")
    print("  " + command_line("tensorboard", "--logdir", arguments.output))
    print("  " + command_line("trainmon", "anomaly-analyse", arguments.output))
    print("  " + command_line("trainmon", "csv2tb", arguments.output))
    return 0
