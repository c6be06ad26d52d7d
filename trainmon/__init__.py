"""trainmon is a training monitor for PyTorch that says what broke first, where, and what to try."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainmon.schema.names import VERSION

if TYPE_CHECKING:
    from trainmon.actions.replay import Replay, replay
    from trainmon.compat.convert import csv2tensorboard_by_step
    from trainmon.config import MonitorConfig
    from trainmon.detect.registry import rule
    from trainmon.monitor import TrainerMon
    from trainmon.schema.errors import ConfigError, InputError, TrainingAnomaly, TrainmonError
    from trainmon.schema.findings import Incident
    from trainmon.store.frame import load

__version__ = VERSION
__all__ = ["ConfigError", "Incident", "InputError", "MonitorConfig", "Replay", "TrainerMon", "TrainingAnomaly"]
__all__ += ["TrainmonError", "csv2tensorboard_by_step", "load", "replay", "rule"]

# Each name is imported on first use, so that reading a run never imports torch.
_HOMES = {
    **dict.fromkeys(("ConfigError", "InputError", "TrainingAnomaly", "TrainmonError"), "schema.errors"),
    **dict.fromkeys(("Replay", "replay"), "actions.replay"),
    "Incident": "schema.findings",
    "MonitorConfig": "config",
    "TrainerMon": "monitor",
    "csv2tensorboard_by_step": "compat.convert",
    "load": "store.frame",
    "rule": "detect.registry",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainmon' has no attribute {name!r}")
    return getattr(import_module(f"trainmon.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
