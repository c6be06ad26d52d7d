"""Begins an attempt of a run: its id, its folder, what it continues, and the facts for `run.json`."""

import contextlib
import dataclasses
import errno
import logging
import os
import platform
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytz
import torch

from trainmon import __version__
from trainmon.config import MonitorConfig
from trainmon.engines.distributed import Topology, agree
from trainmon.schema import names
from trainmon.schema.errors import ConfigError
from trainmon.store.runs import Run, find_runs

logger = logging.getLogger("trainmon")


class Lineage(NamedTuple):
    """The attempt that a new one continues."""

    run_id: str
    attempt: int
    attempt_id: str


def agree_on_launch(config: MonitorConfig) -> dict[str, Any]:
    """The id and time of this launch, the same on all ranks. The id draws on no seeded generator."""
    now = datetime.now(timezone.utc).astimezone(pytz.timezone(config.timezone) if config.timezone else None)
    attempt_id, _, start_time = agree(f"{os.urandom(4).hex()} {now.isoformat()}").partition(" ")
    started = datetime.fromisoformat(start_time)
    stamp = names.MONTHS[started.month - 1] + started.strftime("%d_%H-%M-%S")
    return {"attempt_id": attempt_id, "start_time": start_time, "stamp": stamp}


def describe(launch: dict[str, Any], topology: Topology, virtual_stages: int, first_step: int) -> dict[str, Any]:
    layout = dataclasses.asdict(topology)
    return {
        "format_version": names.FORMAT_VERSION,
        "run_id": launch["attempt_id"],
        "attempt": 0,
        "resumed_from": None,
        **launch,
        "first_step": first_step,
        "rank": layout.pop("rank"),
        "topology": {**layout, "virtual_stages": virtual_stages},
        "versions": {
            "trainmon": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
        },
        "sharding": {"*": "whole"},
    }


def continue_from(facts: dict[str, Any], lineage: Lineage) -> None:
    facts.update(run_id=lineage.run_id, attempt=lineage.attempt + 1, resumed_from=lineage.attempt_id)


def make_folder(output: Path, facts: dict[str, Any]) -> Path:
    folder = output / f"{facts['stamp']}-rank{facts['rank']}-{facts['attempt_id']}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        # A full disk is no bad config: the writer keeps trying.
        if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
            reason = getattr(error, "strerror", None) or error
            raise ConfigError(f"output_dir: cannot make a folder in {output}: {reason}") from None
    return folder


def find_lineage(config: MonitorConfig, facts: dict[str, Any]) -> Lineage | None:
    """The stored attempt that `append_output`, or `run_name` with a `start_iteration`, asks to continue."""
    stamps = config.msprobe.append_output
    if not (stamps or (config.run_name and facts["first_step"])):
        return None
    runs: list[Run] = []
    with contextlib.suppress(OSError):
        runs = find_runs(config.output_dir.expanduser(), [])
    for run in reversed(runs):
        # Faster ranks of this very launch may have made their folders already.
        earlier = [attempt for attempt in run.attempts if attempt.lead.id != facts["attempt_id"]]
        if stamps:
            is_meant = any(names.stamp_within(f.stamp, stamps[0], stamps[-1]) for a in earlier for f in a.folders)
        else:
            is_meant = bool(earlier) and run.name == config.run_name
        if is_meant:
            latest = next((attempt for attempt in reversed(earlier) if attempt.has_steps), earlier[-1])
            return Lineage(run.id, len(earlier) - 1, latest.lead.id)
    if stamps:
        logger.warning("trainmon: append_output matches no run in %s; this is a new run", config.output_dir)
    return None
