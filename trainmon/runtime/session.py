"""One monitor at work on one rank: connects the collectors to the worker, from `set_monitor` to `close`."""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainmon.actions.pre_step_check import PreStepCheck
from trainmon.collect.buffers import StepBuffer
from trainmon.collect.collector_set import CollectorSet, check_targets
from trainmon.collect.model_index import ModelIndex
from trainmon.collect.record_builder import RecordBuilder
from trainmon.collect.step_tracker import StepTracker
from trainmon.config import MonitorConfig
from trainmon.detect.episodes import Episode, current_episodes
from trainmon.detect.incidents import Incident, rank_incidents
from trainmon.detect.runner import RuleRunner
from trainmon.engines.training_setup import TrainingSetup
from trainmon.runtime import launch
from trainmon.runtime.config_watch import ConfigWatch, is_dynamic, is_switched_off
from trainmon.runtime.setup_info import describe_setup
from trainmon.runtime.worker import Worker
from trainmon.schema.error_boundary import ErrorBoundary
from trainmon.schema.errors import ConfigError
from trainmon.schema.records import StepRecord
from trainmon.sinks.folder import FolderSink

logger = logging.getLogger("trainmon")

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


def _abandon_sessions() -> None:
    """A forked child, such as a DataLoader's worker, has the hooks but not the threads."""
    for session in _sessions:
        session.is_closed = True
        session.steps.halt()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_sessions)


@contextlib.contextmanager
def unmonitored() -> Iterator[None]:
    """No monitor takes what runs within for training."""
    with contextlib.ExitStack() as dry_runs:
        for session in list(_sessions):
            dry_runs.enter_context(session.steps.dry_run())
        yield


class Session:
    """`config` is the latest one given; the clock has the one in force."""

    def __init__(
        self,
        config: MonitorConfig,
        watch: ConfigWatch | None,
        setup: TrainingSetup,
        first_step: int,
        callbacks: list[Callable[[Incident], object]],
    ) -> None:
        self.config = config
        self.is_closed = False
        self.errors = ErrorBoundary()
        self._watch = watch
        # Absolute, since a script may change its working directory.
        self._output_dir = config.output_dir.expanduser().absolute()
        self.setup = setup
        self._callbacks = callbacks
        self._pending: ModelIndex | None = None
        self._steps_since_spent = 0
        self._earlier_episodes: list[Episode] = []
        # Whatever can refuse the set-up comes before the first hook or thread.
        self._describe_attempt(first_step)
        model_index = self._check(config)

        self.worker = self._new_worker()
        self.steps = StepTracker(config, first_step, self.errors, self._deliver)
        self.steps.on_boundary = self._on_boundary
        self.collectors = CollectorSet(self.steps, setup)
        self.pre_step_check = PreStepCheck(self, self._output_dir)
        self.collectors.attempts.check = self.pre_step_check.check
        self._apply(model_index)
        _sessions.add(self)

    def _describe_attempt(self, first_step: int) -> None:
        agreed = launch.agree_on_launch(self.config)
        self.facts = launch.describe(agreed, self.setup.topology, self.setup.roots[-1][0] + 1, first_step)
        self.folder: Path | None = None
        self._writer: FolderSink | None = None
        lineage = launch.find_lineage(self.config, self.facts)
        if lineage is not None:
            launch.continue_from(self.facts, lineage)

    def _new_worker(self) -> Worker:
        return Worker(
            RuleRunner(self.setup.topology.rank, self.setup.topology.pp_stage, self.errors.report), self.errors
        )

    def _is_paused(self, config: MonitorConfig) -> bool:
        return is_switched_off(config) or self.setup.topology.rank not in (
            config.module_ranks or [self.setup.topology.rank]
        )

    def _check(self, config: MonitorConfig) -> ModelIndex:
        """Raise ConfigError if `config` does not fit this job. Makes the folder when one is first needed."""
        if min(config.module_ranks, default=0) >= self.setup.topology.world_size:
            raise ConfigError(
                f"config: module_ranks: names none of this job's {self.setup.topology.world_size} rank(s)"
            )
        if config.watch_config and self._watch is None:
            raise ConfigError("config: watch_config needs a config that was given as the path of a file")
        model_index = ModelIndex(self.setup, config)
        check_targets(model_index)
        if self.folder is None and "api" not in config.format and not self._is_paused(config):
            self.folder = launch.make_folder(self._output_dir, self.facts)
        return model_index

    def _apply(self, model_index: ModelIndex) -> None:
        self._pending, self._steps_since_spent = None, 0
        if "setup" not in self.facts and self.folder is not None:
            self.facts["setup"] = self.errors.guard("describing the set-up", describe_setup)(model_index) or {}
        if self._writer is None and self.folder is not None:
            self._writer = FolderSink(self.folder, self.facts, self.errors)
        self.steps.release()
        self.steps.reconfigure(self.config, self._is_paused(self.config))
        self.worker.configure(self.config, self._writer)
        self.collectors.attach(model_index, self.facts, self.folder)
        self.pre_step_check.configure()

    def reconfigure(self, config: MonitorConfig) -> None:
        """Checked now; in force from the next step that has not begun."""
        config = config.succeeding(self.config)
        self._pending, self.config = self._check(config), config
        if not self.steps.has_begun:
            self._apply(self._pending)

    def _follow_file(self, watch: ConfigWatch) -> None:
        in_round = is_dynamic() and self.config.msprobe.dynamic_on
        self._steps_since_spent += bool(in_round and self.steps.is_spent)
        # Another rank may have seen the round's start one step later.
        if self._steps_since_spent == 1 + (self.setup.topology.world_size > 1):
            watch.switch_off()
        try:
            edited = watch.poll()
            if edited is not None and (edited != self.config or self._steps_since_spent):
                self.reconfigure(edited)
                logger.info("trainmon: the edited config applies from step %d", self.steps.step)
        except ConfigError as error:
            logger.warning("trainmon: %s; the config in force stays", error)

    def _deliver(self, buffer: StepBuffer) -> None:
        try:
            self.collectors.sharding.publish(self.facts)
            self.worker.judge.pp_stage = self.setup.topology.pp_stage
            builder = RecordBuilder(buffer.step, buffer.row_buffers, self.errors, buffer.loop)
        except Exception as error:
            self.errors.report("the record of some steps", error)
        else:
            self.worker.submit(builder.finish)

    def _on_boundary(self) -> None:
        if self.is_closed:
            return
        if self._pending is not None:
            self._apply(self._pending)
        if self._watch is not None and (self.config.watch_config or is_dynamic()):
            self.errors.guard("watching the config", self._follow_file)(self._watch)
        self.worker.raise_strict_error()
        self._run_callbacks()

    def _run_callbacks(self) -> None:
        while self.worker.new_incidents:
            incident = self.worker.new_incidents.popleft()
            for number, callback in enumerate(list(self._callbacks), 1):
                self.errors.guard(f"on_incident callback {number}", callback)(incident)

    def settle(self) -> None:
        """Wait until every finished step has been judged."""
        self.steps.release()
        self.worker.drain()

    def incidents(self) -> list[Incident]:
        self.settle()
        return rank_incidents([*self._earlier_episodes, *self.worker.judge.episodes])

    def flush(self) -> None:
        self.steps.release()
        self.worker.flush()
        self._run_callbacks()

    def current_record(self) -> StepRecord | None:
        """The open step as far as it has come; between steps, the last finished one."""
        if self.steps.has_begun and self.steps.observing:
            return RecordBuilder(self.steps.step, self.collectors.rows_so_far(), self.errors).finish()
        self.settle()
        return next(iter(self.worker.latest), None)

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        lineage = {key: self.facts[key] for key in ("format_version", *launch.Lineage._fields)}
        return {**lineage, "step": self.steps.step, "rules": self.worker.judge.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        lineage = launch.Lineage(*(state[key] for key in launch.Lineage._fields))
        if self.steps.has_ended_a_step:  # a rollback: steps that are done again need an attempt of their own
            self.flush()
            self.worker.close()
            found = [*self._earlier_episodes, *self.worker.judge.episodes]
            self._earlier_episodes = current_episodes(found, state["step"])
            lineage = lineage._replace(attempt=max(lineage.attempt, self.facts["attempt"]))
            self._describe_attempt(state["step"])
            self.worker = self._new_worker()
        self.worker.drain()
        if lineage.attempt_id != self.facts["attempt_id"]:
            launch.continue_from(self.facts, lineage)
        self.facts["first_step"] = state["step"]
        self.steps.jump_to(state["step"])
        self._apply(self._check(self.config))
        self.worker.drain()
        self.worker.judge.load_state_dict(state["rules"])

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        backwards = max(self.steps.buffer.micro_steps.values(), default=0)
        if self.setup.optimizers and backwards > 1 and not self.steps.has_ended_a_step:
            reason = f"none came in {backwards} backward passes; does the loop call optimizer.step()?"
            self.errors.not_observed(reason, "optimizer steps")
        try:
            self.errors.guard("the unfinished step", self.steps.end_step)(True)
            self.steps.release()
        finally:
            self.pre_step_check.capture.set_active(False)
            self.collectors.detach()
            self.worker.close()
        self._run_callbacks()
