"""This module defines `TrainerMon`, the public interface, which checks arguments and passes the work to a `Session`."""

import numbers
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from trainmon.compat.metrics import Metrics, metrics_of
from trainmon.config import ConfigSource, MonitorConfig, load_config
from trainmon.detect.incidents import rank_incidents
from trainmon.engines.distributed import find_topology
from trainmon.engines.training_setup import TrainingSetup
from trainmon.runtime.config_watch import watch_of
from trainmon.runtime.results import Results, SavedResults
from trainmon.runtime.session import Session
from trainmon.schema import kinds
from trainmon.schema.error_boundary import ErrorBoundary
from trainmon.schema.errors import ConfigError
from trainmon.schema.findings import Incident
from trainmon.schema.names import FORMAT_VERSION

if TYPE_CHECKING:
    import pandas as pd

Callback = TypeVar("Callback", bound=Callable[[Incident], object])
_STATE_TYPES = {"format_version": int, "run_id": str, "attempt": int, "attempt_id": str, "step": int, "rules": Mapping}


class TrainerMon:
    """A `TrainerMon` monitors a training run: `TrainerMon(cfg).set_monitor(model, optimizer)`.

    `config_file_path` is a path, a dict, a `MonitorConfig`, a preset's name, or None for the defaults. `process_group`
    is the pipeline group. A rank that `module_ranks` leaves out only counts steps.
    """

    def __init__(
        self,
        config_file_path: ConfigSource = None,
        process_group: Any = None,
        params_have_main_grad: bool | None = None,
    ) -> None:
        self._watch = watch_of(config_file_path)
        self._config = load_config(config_file_path)
        self._process_group = process_group
        self._may_have_main_grad = params_have_main_grad is None or bool(params_have_main_grad)
        self._callbacks: list[Callable[[Incident], object]] = []
        self._session: Session | None = None
        self._last_results: SavedResults | None = None
        self._early_state: Mapping[str, Any] | None = None

    def set_monitor(
        self,
        model: Any,
        optimizer: Any,
        grad_acc_steps: int | None = None,
        tp_group: Any = None,
        dp_group: Any = None,
        start_iteration: int = 0,
    ) -> "TrainerMon":
        """Attach to a module (or a list of virtual stages, or a dict of models) and an optimizer (or a list)."""
        if self._running:
            raise ConfigError("set_monitor has been called already; close() this monitor first, or make another")
        _check_count("start_iteration", start_iteration, 0)
        _check_count("grad_acc_steps", 1 if grad_acc_steps is None else grad_acc_steps, 1)
        topology = find_topology(self._process_group, tp_group, dp_group)
        try:
            setup = TrainingSetup(model, optimizer, topology, self._may_have_main_grad)
        except (AttributeError, LookupError, TypeError) as error:
            ErrorBoundary().report("the monitor, which does not know this version of the engine", error)
            return self
        self._session = Session(self.config, self._watch, setup, int(start_iteration), self._callbacks)
        if self._early_state is not None:
            state, self._early_state = self._early_state, None
            self.load_state_dict(state)
        return self

    @property
    def _running(self) -> Session | None:
        session = self._session
        return None if session is None or session.is_closed else session

    def _results(self) -> Results | None:
        session = self._session
        return session.results() if session else self._last_results

    @property
    def config(self) -> MonitorConfig:
        return self._running.config if self._running else self._config

    @property
    def output_path(self) -> Path | None:
        """Return this rank's output folder, or None if nothing is written."""
        source = self._session or self._last_results
        return source.folder if source else None

    @torch.compiler.disable
    def log(self, /, **values: Any) -> None:
        """Add numbers or tensors to the step of the latest training forward, with no sync. Repeats are averaged."""
        if session := self._running:
            session.errors.hook("log()", session.collectors.scalars.log)(values)

    @torch.compiler.disable
    def keep(self, /, **values: Any) -> None:
        """Add values that never pass through the model, such as labels, to this step's bundle if it is captured."""
        if session := self._running:
            session.errors.guard("keep()", session.pre_step_check.capture.keep)(values)

    def _on_training_step(self, *args: Any) -> None:
        if session := self._running:
            session.errors.guard("capturing", session.pre_step_check.capture.on_training_step)(args)

    def _on_trainer_step(self, steps_done: int) -> None:
        """End the open step if a trainer has done so and no optimizer has, as with one that only runs in hooks."""
        if (session := self._running) and session.steps.buffer.step < steps_done:
            self.step()

    @torch.compiler.disable
    def step(self) -> None:
        """End the step by hand. The call does nothing right after an optimizer has ended a step."""
        if session := self._running:
            session.errors.guard("alert.action", session.pre_step_check.warn_if_unused)()
            session.errors.hook("the step tracker", session.steps.end_step_by_hand)()

    def flush(self) -> None:
        """Wait until the rules have run on all finished steps, and those steps are written."""
        if session := self._running:
            session.flush()

    def close(self) -> None:
        """Record the unfinished step, flush, and remove every hook and patch. This method also runs at exit."""
        if session := self._running:
            self._config = session.config
        if (session := self._session) is not None:
            session.close()
            # A script may keep the monitor for its incidents, which must not keep the model.
            # A callback may have begun another session, and a signal handler's call leaves a step to finish.
            if self._session is session and session.is_detached:
                self._last_results, self._session = session.saved_results(), None

    def __enter__(self) -> "TrainerMon":
        return self

    def __exit__(self, *exception: Any) -> None:
        if (session := self._running) and exception and exception[1] is not None:
            session.supervisor.note_error(exception[1])
        self.close()

    @property
    def incidents(self) -> list[Incident]:
        """Return this rank's incidents so far, with what broke first in front."""
        results = self._results()
        return rank_incidents(results.episodes()) if results else []

    def on_incident(self, callback: Callback) -> Callback:
        """Call `callback(incident)` once per new incident, on the training thread, at a step's end or a flush."""
        if not callable(callback):
            raise ConfigError(f"on_incident needs a function, not {type(callback).__name__}")
        self._callbacks.append(callback)
        return callback

    def latest(self) -> "pd.DataFrame":
        """Return the rows of the last finished step that was observed, in the format of `trainmon.load`."""
        from trainmon.store.frame import record_frame

        if (results := self._results()) is None:
            return record_frame([], (), "", 0)
        return record_frame(results.latest, self.config.ops, results.metadata.run_id, results.metadata.rank)

    def state_dict(self) -> dict[str, Any]:
        """Return the state for a checkpoint, in plain types: the run's ids, the step and the rules' baselines."""
        source = self._session or self._last_results
        return source.state_dict() if source else dict(self._early_state or {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the run that `state` was taken from, before or after `set_monitor`."""
        if state == {}:
            return
        if not isinstance(state, Mapping) or not all(isinstance(state.get(k), t) for k, t in _STATE_TYPES.items()):
            raise ConfigError("load_state_dict needs what TrainerMon.state_dict() returned")
        if state["format_version"] > FORMAT_VERSION:
            raise ConfigError(f"this state has format version {state['format_version']}; upgrade trainmon to load it")
        if session := self._running:
            session.load_state_dict(state)
        else:
            self._early_state = state

    def reconfigure(self, config: ConfigSource = None, /, **changes: Any) -> None:
        """Switch to `config`, or change some keys of the current one, from the next step on."""
        new = (self.config if config is None else load_config(config)).changed(changes)
        if session := self._running:
            session.reconfigure(new)
        else:
            self._config = new

    def generate_xy_metrics(self) -> tuple[Metrics, Metrics]:
        """Return (activations, their gradients) in msProbe's format, for the open step or the last observed one."""
        return self._metrics(kinds.ACTV, kinds.ACTV_GRAD)

    def generate_wgrad_metrics(self, post_grad_dict: object = None) -> tuple[Metrics, Metrics]:
        """Return the (reduced, unreduced) weight gradients in msProbe's format. `post_grad_dict` is ignored."""
        return self._metrics(kinds.GRAD_REDUCED, kinds.GRAD_UNREDUCED)

    def monitor_gnorm_with_ad(
        self,
        model: Any,
        grad_acc_steps: int | None = None,
        optimizer: Any = None,
        tp_group: Any = None,
        dp_group: Any = None,
        start_iteration: int = 0,
    ) -> "TrainerMon":
        """Call `set_monitor`, taking the arguments in msProbe's older order."""
        return self.set_monitor(model, optimizer, grad_acc_steps, tp_group, dp_group, start_iteration)

    def reload_xy(self, xy_distribution: bool = False) -> None:
        """Turn the collection of activations and their gradients on or off, as msProbe's method of this name does."""
        both = ["activations", "activation_gradients"]
        others = [source for source in self.config.collect if source not in both]
        self.reconfigure(collect=both + others if xy_distribution else others)

    def _metrics(self, first: str, second: str) -> tuple[Metrics, Metrics]:
        source = self._session or self._last_results
        record, rank = (source.current_record(), source.metadata.rank) if source else (None, 0)
        return metrics_of(record, first, self.config.ops, rank), metrics_of(record, second, self.config.ops, rank)


def _check_count(argument: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"{argument} must be a whole number of {least} or more, not {value!r}")
