"""`trainmon csv2tb`."""

from argparse import Namespace

from trainmon.cli.printing import command_line, counted, print_notes
from trainmon.store.csv2tb import convert


def run(arguments: Namespace) -> int:
    kinds = arguments.kinds and [kind for given in arguments.kinds for kind in given.split(",") if kind]
    result = convert(arguments.path, arguments.output, kinds, arguments.time_start, arguments.time_end, arguments.jobs)
    print_notes(result.notes)
    unchanged = f"; {len(result.up_to_date)} already up to date" if result.up_to_date else ""
    print(f"Converted {counted(len(result.converted), 'rank')}{unchanged}. To look:")
    print("  " + command_line("tensorboard", "--logdir", result.output))
    return 0
