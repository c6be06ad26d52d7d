"""`trainmon demo`."""

import logging
from argparse import Namespace

from tqdm import tqdm

from trainmon import demo
from trainmon.cli.arguments import DEMO_FAULTS
from trainmon.cli.printing import command_line, print_notes, print_report
from trainmon.detect.analysis import TOP, analyse


def run(arguments: Namespace) -> int:
    plan = "no fault" if arguments.fault == "none" else f"at step {demo.FAULT_STEP}, {DEMO_FAULTS[arguments.fault]}"
    print(f"Training a small transformer on Python's manual for {demo.STEPS} steps; {plan}.\n", flush=True)
    # The report below says all that the live messages would.
    logger, level = logging.getLogger("trainmon"), logging.getLogger("trainmon").level
    logger.setLevel(logging.CRITICAL)
    try:
        run_id = demo.train(arguments.fault, arguments.output, tqdm(range(demo.STEPS), disable=None, leave=False))
    finally:
        logger.setLevel(level)
    report = analyse(arguments.output, run_id)
    print_notes(report.notes)
    print_report(report, TOP)
    print("\nNext:")
    print("  " + command_line("tensorboard", "--logdir", arguments.output))
    print("  " + command_line("trainmon", "anomaly-analyse", arguments.output))
    print("  " + command_line("trainmon", "csv2tb", arguments.output))
    return 0
