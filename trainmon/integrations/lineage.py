"""What a trainer's checkpoint keeps of a monitor: the run that a resumed one continues."""

from collections.abc import Mapping
from typing import Any

from trainmon.monitor import TrainerMon


def lineage_of(monitor: TrainerMon) -> dict[str, Any]:
    """With no baselines: one rank writes the checkpoint, and its baselines do not fit the others' tensors."""
    return {**monitor.state_dict(), "rules": {}}


def resume(monitor: TrainerMon, lineage: Mapping[str, Any] | None, step: int) -> None:
    """Call before `set_monitor`."""
    if lineage:
        monitor.load_state_dict({**lineage, "step": step})
