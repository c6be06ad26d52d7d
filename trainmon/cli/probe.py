"""`trainmon probe` tests the links between this machine's accelerators or, under torchrun, between the ranks."""

import dataclasses
import json
import os
import sys
from argparse import Namespace
from datetime import timedelta

import torch
import torch.distributed as dist

from trainmon.cli.printing import print_table
from trainmon.linkcheck import checks
from trainmon.linkcheck.checks import Result
from trainmon.linkcheck.devices import accelerators, probe_devices, topology
from trainmon.linkcheck.ranks import probe_ranks
from trainmon.schema.errors import InputError
from trainmon.schema.names import FORMAT_VERSION
from trainmon.utils.text import counted

# The exit status indexes this tuple.
_SUMMARIES = "All data arrived intact.", "Data was lost, wrong or overdue.", "Not everything could be tested."
_JOIN_SECONDS = 300


def run(arguments: Namespace) -> int:
    devices, settings = accelerators(), (arguments.sizes, arguments.repeats, arguments.timeout)
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        results = probe_ranks(_join(devices), *settings)
        absence, speaks = "Nothing was tested: there is only one rank.", dist.get_rank() == 0
    else:
        results, speaks = probe_devices(devices, *settings), True
        absence = f"Nothing was tested: {counted(len(devices), 'accelerator')} here. Under torchrun it tests ranks."
    status = checks.exit_status(results)
    if speaks:
        _print(results, status, _SUMMARIES[status] if results else absence, arguments.json)
    if any(result.verdict == checks.NO_ANSWER for result in results):
        sys.stdout.flush()
        os._exit(status)  # A hung transfer would block the interpreter's normal exit.
    if dist.is_initialized():
        dist.destroy_process_group()
    return status


def _join(devices: list[torch.device]) -> torch.device:
    try:
        device = devices[int(os.environ.get("LOCAL_RANK", 0)) % len(devices)] if devices else torch.device("cpu")
        if devices:
            torch.accelerator.set_device_index(device.index)
        dist.init_process_group(dist.get_default_backend_for_device(device), timeout=timedelta(seconds=_JOIN_SECONDS))
    except (RuntimeError, ValueError) as error:
        raise InputError(f"the ranks could not join: {checks.first_line(error)}") from None
    return device


def _print(results: list[Result], status: int, summary: str, as_json: bool) -> None:
    if as_json:
        links = [dataclasses.asdict(result) for result in results]
        found = {"status": status, "summary": summary, "links": links, "topology": topology()}
        print(json.dumps({"format_version": FORMAT_VERSION, **found}, indent=2))
        return
    rows = [
        (one.what, one.verdict, f"{one.bandwidth / 1e9:.2f}" if one.bandwidth else "", one.detail) for one in results
    ]
    print_table(("Link", "Verdict", "GB/s", ""), rows)
    print("\n".join(filter(None, [topology().rstrip(), summary])))
