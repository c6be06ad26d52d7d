"""This module lets `python -m trainmon` run the `trainmon` command."""

import sys

from trainmon.cli import main

if __name__ == "__main__":
    sys.exit(main())
