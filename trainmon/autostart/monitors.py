"""This module makes and closes the monitors of a script that is not edited."""

import logging
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trainmon.config.unedited import PRESET, changes_for
from trainmon.engines.discovery import Census
from trainmon.engines.members import all_modules
from trainmon.engines.patches import Patches
from trainmon.monitor import TrainerMon
from trainmon.runtime.session import Session
from trainmon.schema import names
from trainmon.schema.errors import ConfigError, logger
from trainmon.schema.findings import SEVERITIES
from trainmon.utils.weak import WeakSet


@dataclass
class _Started:
    """A `_Started` refers weakly to a session and its modules, so that a model is freed when the script drops it."""

    session: weakref.ref[Session]
    modules: WeakSet[nn.Module]
    # The session had come to this step when the latest other one was started.
    step: int = -1


class Monitors:
    """`Monitors` starts a monitor for each new model of the process, unless the script has its own `TrainerMon`."""

    def __init__(self) -> None:
        self._started: list[_Started] = []
        self._sessions: WeakSet[Session] = WeakSet()
        self._is_starting = self._has_stood_down = False
        self._patches = Patches()
        self._patches.wrap(TrainerMon, "set_monitor", self._set_monitor)

    def _set_monitor(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._is_starting:
            self._has_stood_down = True
            self._close(lambda *_: True)
        return method(*args, **kwargs)

    def _close(self, is_done: Callable[[_Started, Session], bool]) -> None:
        """Close the sessions for which `is_done` holds, and forget all that are closed."""
        earlier, self._started = self._started, []
        for started in earlier:
            if (session := started.session()) is None or session.is_closed:
                continue
            if is_done(started, session):
                session.close()
            else:
                started.step = session.steps.buffer.step
                self._started.append(started)

    def start(self, optimizers: list[Optimizer], running: nn.Module | None, step: int) -> None:
        """Monitor what `optimizers` train, from `step` on. `running` is a module that is about to be called."""
        if self._has_stood_down:
            return
        census = Census()
        sessions = [one for one in census.instances(Session.__module__, "Session") if one not in self._sessions]
        self._has_stood_down = bool(sessions or census.instances(TrainerMon.__module__, "TrainerMon"))
        training = None if self._has_stood_down else census.training(optimizers, running)
        del census
        # An open monitor adopts a new optimizer of its model by itself.
        if training is None or any(all(root in one.modules for root in training.roots) for one in self._started):
            return
        modules = [module for root in training.roots for module in all_modules(root)]

        def is_done(started: _Started, session: Session) -> bool:
            """Return whether a model is part of the new one, or has been idle all the while that another trained."""
            return started.step == session.steps.buffer.step or any(map(started.modules.__contains__, modules))

        self._close(is_done)
        self._is_starting = True
        try:
            monitor = _make_monitor().set_monitor(training.model, training.optimizer, start_iteration=step)
        finally:
            self._is_starting = False
        if (session := monitor._session) is not None:  # noqa: SLF001
            session.adopt_optimizers()
            self._sessions.add(session)
            self._started.append(_Started(weakref.ref(session), WeakSet()))
            for module in modules:
                self._started[-1].modules.add(module)


def _make_monitor() -> TrainerMon:
    source = os.environ.get(names.RUN_VARIABLE, "1")
    try:
        monitor = TrainerMon(PRESET if source == "1" else source)
        monitor.reconfigure(**changes_for(monitor.config, os.environ.get(names.OUTPUT_VARIABLE)))
    except ConfigError as error:
        raise SystemExit(f"trainmon: error: {error}") from None
    if names.ATTEMPTS_VARIABLE in os.environ:  # `trainmon run` prints and sends each incident, once for the whole job.
        logger.addFilter(_is_no_incident)
        alert = monitor.config.alert.model_copy(update={"notify": ()})
        monitor.reconfigure(monitor.config.model_copy(update={"alert": alert}))
    return monitor


def _is_no_incident(record: logging.LogRecord) -> bool:
    return record.getMessage().removeprefix("trainmon: ").partition(":")[0] not in SEVERITIES
