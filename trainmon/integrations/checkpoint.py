"""This module carries each rank's monitor state through a trainer's checkpoint.

One rank writes the checkpoint, and its state does not fit the other ranks' tensors, so each rank also saves its own
state in its folder.
"""

import contextlib
import gzip
import json
import zlib
from collections.abc import Mapping
from typing import Any

from trainmon.engines.distributed import find_topology
from trainmon.monitor import TrainerMon
from trainmon.runtime.launch import Lineage
from trainmon.schema.errors import logger
from trainmon.utils.files import replace_file


def pack(state: Mapping[str, Any]) -> bytes:
    return gzip.compress(json.dumps(state).encode(), compresslevel=1)


def unpack(data: bytes) -> dict[str, Any]:
    return json.loads(gzip.decompress(data))


def lineage_of(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a state that keeps only the run, attempt and step of `state`, and nothing that the rules learnt."""
    return {**{key: state[key] for key in ("format_version", *Lineage._fields, "step")}, "rules": {}} if state else {}


def save_rank_state(monitor: TrainerMon) -> dict[str, Any]:
    """Return the monitor's state for a checkpoint. In a job of several ranks, also write it to this rank's folder."""
    state = monitor.state_dict()
    if monitor.output_path is not None and state["world_size"] > 1:
        # A failed write is ignored here, since `resume` warns of a missing file.
        with contextlib.suppress(OSError):
            replace_file(monitor.output_path / f"state_{state['step']}.json.gz", pack(state))
    return state


def resume(monitor: TrainerMon, saved: Mapping[str, Any] | None, step: int) -> None:
    """Continue the run of a checkpoint's state at the trainer's step. Call it before `set_monitor`."""
    if not saved:
        return
    rank, config = find_topology(None, None, None).rank, monitor.config
    state = saved if step and saved.get("rank") == rank else lineage_of(saved)
    if step and saved.get("rank", rank) != rank and rank in (config.module_ranks or [rank]):
        files = config.output_dir.expanduser().glob(f"*-rank{rank}-{saved['attempt_id']}/state_{saved['step']}.json.gz")
        try:
            state = unpack(next(files).read_bytes())
        except (StopIteration, OSError, EOFError, ValueError, zlib.error):
            logger.warning("trainmon: rank %d finds no state in %s, so its rules learn anew", rank, config.output_dir)
    monitor.load_state_dict({**state, "step": step})
