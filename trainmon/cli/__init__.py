"""This package is the `trainmon` command. A subcommand is imported only when it runs, so `--help` is instant."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from trainmon.cli.arguments import build_parser
from trainmon.schema.errors import TrainmonError
from trainmon.utils.patterns import PatternError
from trainmon.utils.text import printable

BAD_INPUT = 2
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names and paths may not fit the terminal's encoding.
    arguments = build_parser().parse_args(argv)
    try:
        status = import_module(f"trainmon.cli.{arguments.module}").run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # A reader such as `head` may close the pipe early, which is not an error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (TrainmonError, PatternError, OSError) as error:
        print(f"trainmon: error: {printable(str(error))}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
