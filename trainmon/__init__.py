"""A training monitor for PyTorch: what broke first, where, and what to try."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from trainmon.actions.replay import Replay, replay
    from trainmon.compat.convert import csv2tensorboard_by_step
    from trainmon.config import MonitorConfig
    from trainmon.config.alerts import rule
    from trainmon.detect.incidents import Incident
    from trainmon.monitor import TrainerMon
    from trainmon.schema.errors import ConfigError, InputError, TrainingAnomaly, TrainmonError
    from trainmon.store.frame import load

__all__ = [
    "ConfigError",
    "Incident",
    "InputError",
    "MonitorConfig",
    "Replay",
    "TrainerMon",
    "TrainingAnomaly",
    "TrainmonError",
    "csv2tensorboard_by_step",
    "load",
    "replay",
    "rule",
]

# Imported on first use, so that reading a run never imports torch.
_HOMES = {
    "ConfigError": "schema.errors",
    "Incident": "detect.incidents",
    "InputError": "schema.errors",
    "MonitorConfig": "config",
    "Replay": "actions.replay",
    "TrainerMon": "monitor",
    "TrainingAnomaly": "schema.errors",
    "TrainmonError": "schema.errors",
    "csv2tensorboard_by_step": "compat.convert",
    "load": "store.frame",
    "replay": "actions.replay",
    "rule": "config.alerts",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainmon' has no attribute {name!r}")
    return getattr(import_module(f"trainmon.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
