"""`trainmon csv2tb` converts the CSV files of an output folder into TensorBoard events."""

from argparse import Namespace

from trainmon.cli.printing import command_line, print_notes
from trainmon.store.csv2tb import MERGED, convert
from trainmon.utils.text import counted


def run(arguments: Namespace) -> int:
    kinds = arguments.kinds and [kind for given in arguments.kinds for kind in given.split(",") if kind]
    result = convert(arguments.path, arguments.output, kinds, arguments.time_start, arguments.time_end, arguments.jobs)
    print_notes(result.notes)
    ranks = [folder for folder in result.converted if folder.name != MERGED]
    merged = f", and their whole model as `{MERGED}`" if len(ranks) < len(result.converted) else ""
    unchanged = sum(folder.name != MERGED for folder in result.up_to_date)
    rest = f"; {unchanged} already up to date" if unchanged else ""
    print(f"Converted {counted(len(ranks), 'rank')}{merged}{rest}. To look:")
    print("  " + command_line("tensorboard", "--logdir", result.output))
    return 0
