"""This module runs one monitor on one rank, from `set_monitor` to `close`."""

import itertools
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainmon.actions.pre_step_check import PreStepCheck
from trainmon.collect.buffers import StepBuffer
from trainmon.collect.collectives import CollectiveCollector
from trainmon.collect.collector_set import CollectorSet, check_targets
from trainmon.collect.events import StepEnd
from trainmon.collect.graph_replays import GraphReplays
from trainmon.collect.model_index import ModelIndex
from trainmon.collect.optimizer_hooks import OptimizerHooks
from trainmon.collect.record_builder import RecordBuilder
from trainmon.collect.step_tracker import StepState, StepTracker
from trainmon.config import MonitorConfig
from trainmon.engines.call_stack import is_optimizer_step, running_frames
from trainmon.engines.training_setup import TrainingSetup
from trainmon.runtime import launch
from trainmon.runtime.config_watch import ConfigWatch, is_dynamic, is_switched_off
from trainmon.runtime.locator import Locator, is_in_monitor
from trainmon.runtime.results import Results, SavedResults
from trainmon.runtime.setup_info import describe_setup
from trainmon.runtime.supervisor import Supervisor, close_abandoned
from trainmon.runtime.worker import CHECKPOINT, Worker
from trainmon.schema.error_boundary import ErrorBoundary
from trainmon.schema.errors import STATE_ERRORS, ConfigError, logger
from trainmon.schema.findings import Episode, Incident, current_episodes
from trainmon.schema.loop import LOOP_HISTORY, LoopHistory
from trainmon.schema.metadata import RunMetadata
from trainmon.schema.records import StepRecord
from trainmon.stats.streams import limited_wait
from trainmon.utils.patterns import PatternError

# Beside a model with more weights than this, room for it matters more than the time of a garbage collection.
MANY_WEIGHTS = 10_000_000
_UNFINISHED = "the unfinished step"


class Session:
    """A session connects one rank's collectors to its worker, and is the only owner of the run's metadata.

    `config` is the latest config that was given. It comes into force between two steps.
    """

    def __init__(
        self,
        config: MonitorConfig,
        watch: ConfigWatch | None,
        setup: TrainingSetup,
        first_step: int,
        callbacks: list[Callable[[Incident], object]],
    ) -> None:
        self.config, self._watch, self._setup, self._callbacks = config, watch, setup, callbacks
        self.errors = errors = ErrorBoundary()
        # The path is made absolute, since a script may change its working directory.
        self._output_dir = config.output_dir.expanduser().absolute()
        self._pending: ModelIndex | None = None
        self._steps_since_spent = 0
        self._is_closing = self._detaches_at_boundary = False
        self._earlier_episodes: list[Episode] = []
        # Every check that can raise comes before the first hook or thread, so that a failure leaves nothing behind.
        self._metadata = launch.begin_attempt(config, setup.topology, first_step)
        self.folder: Path | None = None
        index = self._prepare(config)

        close_abandoned(is_large=index.count_weights() > MANY_WEIGHTS)
        events = self._deliver, lambda: self.worker.release(), self._on_boundary
        steps = StepTracker(config, first_step, errors, setup.backward_scale, *events)
        self.steps = steps
        self.collectors = collectors = CollectorSet(steps, errors, setup)
        self.pre_step_check = check = PreStepCheck(steps, errors, setup, collectors, self._rule_state, self.flush)
        self._optimizer_hooks = OptimizerHooks(steps, errors, setup, lambda: collectors.index, check.check)
        self._graph_replays = GraphReplays(steps, errors, self._optimizer_hooks, lambda: self.config, self.drain)
        self._locator = Locator(steps, lambda: collectors.index)
        self.supervisor = Supervisor(self._metadata, errors, self._locator, self.close)
        self._apply(index, LoopHistory())

    @property
    def worker(self) -> Worker:
        return self.supervisor.worker

    @property
    def metadata(self) -> RunMetadata:
        return self._metadata

    @property
    def is_closed(self) -> bool:
        return self._is_closing or self.is_detached

    @property
    def is_detached(self) -> bool:
        return self.steps.state is StepState.CLOSED

    def _is_paused(self, config: MonitorConfig) -> bool:
        rank = self._setup.topology.rank
        return is_switched_off(config) or rank not in (config.module_ranks or [rank])

    def _prepare(self, config: MonitorConfig) -> ModelIndex:
        """Index the model for `config`, and make the folder if needed. Raise ConfigError if `config` does not fit."""
        if min(config.module_ranks, default=0) >= (world_size := self._setup.topology.world_size):
            raise ConfigError(f"config: module_ranks: names none of this job's {world_size} rank(s)")
        if config.watch_config and self._watch is None:
            raise ConfigError("config: watch_config needs a config that was given as the path of a file")
        config.check_environment()
        try:
            index = ModelIndex(self._setup, config)
            check_targets(index)
        except PatternError as error:
            raise ConfigError(f"config: {error}") from None
        if self.folder is None and "api" not in config.format and not self._is_paused(config):
            self.folder = launch.make_folder(self._output_dir, self._metadata)
        return index

    def _apply(self, index: ModelIndex, history: LoopHistory) -> None:
        self.steps.release()
        self._pending, self._steps_since_spent = None, 0
        config, is_paused, metadata = self.config, self._is_paused(self.config), self._metadata
        if metadata.setup is None and self.folder is not None:
            metadata = replace(metadata, setup=self.errors.guard("describing the set-up", describe_setup)(index) or {})
        self.steps.configure(config, is_paused)
        self.collectors.attach(config, index, self.folder, is_paused)
        self.collectors.loop.resume(history)
        if any(isinstance(collector, CollectiveCollector) for collector in self.collectors.attached):
            steps = sorted({*(metadata.collectives_counted_from or ()), self.steps.buffer.step})
            metadata = replace(metadata, collectives_counted_from=steps)
        self._metadata = metadata.with_config(config.model_dump(mode="json"), self.steps.buffer.step)
        self._follow_sharding()
        self.supervisor.configure(config, self._metadata, self.folder)
        self.pre_step_check.configure(config, self._output_dir, metadata.attempt_id)

    def _follow_sharding(self) -> None:
        topology, sharding = self.collectors.sharding.describe()
        if topology is not self._metadata.topology or sharding is not self._metadata.sharding:
            self._metadata = replace(self._metadata, topology=topology, sharding=sharding)

    def adopt_optimizers(self) -> None:
        """Monitor each further optimizer of the model as it first steps, as if none had been given."""
        self._optimizer_hooks.listed.adopts = True

    def reconfigure(self, config: MonitorConfig) -> None:
        """Check a config now, and put it in force from the next step that has not begun."""
        config = config.succeeding(self.config)
        self._pending, self.config = self._prepare(config), config
        if self.steps.state is StepState.BETWEEN_STEPS:
            self._apply(self._pending, self.collectors.loop.history())

    def _follow_file(self, watch: ConfigWatch) -> None:
        in_round = is_dynamic() and self.config.msprobe.dynamic_on
        self._steps_since_spent += bool(in_round and self.steps.is_spent)
        # A round is one spell of msProbe's `dynamic_on`. Another rank may have seen it start one step later.
        if self._steps_since_spent == 1 + (self._setup.topology.world_size > 1):
            watch.switch_off()
        try:
            edited = watch.poll()
            if edited is not None and (edited != self.config or self._steps_since_spent):
                self.reconfigure(edited)
                logger.info("trainmon: the edited config applies from step %d", self.steps.buffer.step)
        except ConfigError as error:
            logger.warning("trainmon: %s; the config in force stays", error)

    def _deliver(self, buffer: StepBuffer) -> None:
        try:
            self._follow_sharding()
            if buffer.unreduced_covers not in (None, self._metadata.grad_unreduced_covers):
                self._metadata = replace(self._metadata, grad_unreduced_covers=buffer.unreduced_covers)
            evidence = buffer.evidence if buffer.is_observed else None
            builder = RecordBuilder(buffer.step, buffer.row_buffers, self.errors, buffer.loop, evidence)
        except Exception as error:
            self.errors.report("the record of some steps", error)
        else:
            self.worker.submit(builder, buffer, self._metadata)

    def _on_boundary(self) -> None:
        if self.is_closed:
            if self._detaches_at_boundary:
                self._detach()
            return
        if self._pending is not None:
            self._apply(self._pending, self.collectors.loop.history())
        if self._watch is not None and (self.config.watch_config or is_dynamic()):
            self.errors.guard("watching the config", self._follow_file)(self._watch)
        self.worker.raise_strict_error()
        self._run_callbacks()

    def _run_callbacks(self) -> None:
        while self.worker.new_incidents:
            try:
                incident = self.worker.new_incidents.popleft()
            except IndexError:  # A signal handler has flushed in between.
                break
            for number, callback in enumerate(list(self._callbacks), 1):
                self.errors.guard(f"on_incident callback {number}", callback)(incident)

    def drain(self) -> None:
        """Wait until the rules have run on every finished step."""
        if not self.is_detached or self._is_closing:  # A forked child has no worker.
            self.worker.drain()

    def results(self) -> Results:
        """Return what has been found so far. Any thread may ask."""
        self.drain()
        return Results(self._metadata, self.folder, self.steps.next_step, self._earlier_episodes, self.supervisor)

    def saved_results(self) -> SavedResults:
        """Return the results with all else that a resume needs, which only the training thread may read."""
        self._note_checkpoint()
        return SavedResults(**vars(self.results()), loop=self.collectors.loop.history())

    def flush(self) -> None:
        self.worker.flush()
        self._run_callbacks()

    def current_record(self) -> StepRecord | None:
        """Return the open step's record so far. Between steps, or in an unobserved step, return the latest record."""
        if self.steps.state is not StepState.BETWEEN_STEPS and self.steps.observing:
            return RecordBuilder(self.steps.buffer.step, self.collectors.rows_so_far(), self.errors).finish()
        return self.results().current_record()

    def _rule_state(self, name: str) -> dict[str, Any]:
        self.worker.drain()
        return {rule.name: rule.state_dict() for rule in self.worker.runner.rules if rule.name == name}

    def _note_checkpoint(self) -> None:
        """Show the rules the weights that a resume must bring back, which a sentinel or an open step has not shown."""
        if (self.config.budget is not None or self.steps.awaits_optimizer) and self.steps.is_between_updates:
            self.errors.guard(CHECKPOINT, self._read_checkpoint)()

    def _read_checkpoint(self) -> None:
        rows = self.collectors.read_checkpoint(self.config.eps)
        self.worker.note_checkpoint(RecordBuilder(self.steps.next_step - 1, [rows], self.errors))

    def state_dict(self) -> dict[str, Any]:
        return self.saved_results().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        lineage, topology = launch.Lineage(*(state[key] for key in launch.Lineage._fields)), self._setup.topology
        if self.steps.has_ended_a_step:  # This is a rollback: steps that are done again need an attempt of their own.
            self.errors.guard(_UNFINISHED, self.steps.end_step)(StepEnd.CLOSING)
            self.flush()
            self.supervisor.close(is_rollback=True)
            self._earlier_episodes = current_episodes(self.results().episodes(), state["step"])
            lineage = lineage._replace(attempt=max(lineage.attempt, self._metadata.attempt))
            self._metadata, self.folder = launch.begin_attempt(self.config, topology, state["step"]), None
            self.supervisor = Supervisor(self._metadata, self.errors, self._locator, self.close)
        if lineage.attempt_id != self._metadata.attempt_id:
            self._metadata = launch.continuing(self._metadata, lineage)
        self._metadata = replace(self._metadata, first_step=state["step"])
        self.steps.jump_to(state["step"])
        # Scripts often give every rank the state that rank 0 saved.
        is_own_rank, unfit = (state.get("rank"), state.get("world_size")) == (topology.rank, topology.world_size), []
        try:
            history = LOOP_HISTORY.validate_python(state["loop"] if is_own_rank else ())
        except STATE_ERRORS:
            history, unfit = LoopHistory(), ["the checks of the loop"]
        self._apply(self._prepare(self.config), history)
        self.worker.drain()
        unfit += self.worker.runner.load_state_dict(state, is_own_rank)
        reason = "the saved state does not fit this version of trainmon, so it is learnt anew"
        self.errors.not_observed(reason, *(f"the history of {name}" for name in unfit))

    def close(self) -> None:
        if self.is_closed:
            if self._is_closing:  # A signal handler may have interrupted the first call, and will not return to it.
                self.supervisor.close()
            return
        self._is_closing = True
        ending = self.supervisor.find_ending()
        if _interrupts_a_hook():
            # Neither the open step nor torch's tables of hooks may change under the interrupted code.
            self._detaches_at_boundary = True
            self.supervisor.close()
            return
        backwards = max(self.steps.buffer.micro_steps.values(), default=0)
        if backwards > 1 and not self.steps.has_ended_a_step:
            call = "optimizer.step()" if self._setup.optimizers else "an optimizer's step(), or else the monitor's"
            reason = f"none came in {backwards} backward passes; does the loop call {call}?"
            self.errors.not_observed(reason, "optimizer steps")
        with limited_wait():
            try:
                self.errors.guard(_UNFINISHED, self._end_last_step)()
                # A script may take the state after it has closed the monitor, but not once Python is exiting.
                if not ending.is_crash and threading.main_thread().is_alive():
                    self._note_checkpoint()
            finally:
                self._detach()
                self.supervisor.close()
        self._run_callbacks()

    def _end_last_step(self) -> None:
        self.steps.end_step(StepEnd.CLOSING)
        buffer = self.steps.buffer
        notes = [rows for rows in buffer.row_buffers if not rows.series]
        self.worker.set_aftermath(
            RecordBuilder(buffer.step, notes, self.errors, None, buffer.evidence), buffer.evidence
        )

    def _detach(self) -> None:
        self._detaches_at_boundary = False
        self.steps.close()
        self.pre_step_check.capture.set_active(False)
        self._optimizer_hooks.detach()
        self._graph_replays.detach()
        self.collectors.detach()


def _interrupts_a_hook() -> bool:
    """Return whether the caller, such as a signal handler, has interrupted the monitor's code or an optimizer's step.

    A callback of `on_incident` interrupts nothing, since it runs between two steps.
    """
    outer = list(itertools.dropwhile(is_in_monitor, running_frames()))
    if any(frame.f_code.co_name == "_run_callbacks" for frame in outer if is_in_monitor(frame)):
        return False
    return any(is_in_monitor(frame) or is_optimizer_step(frame) for frame in outer)
