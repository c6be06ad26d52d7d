"""This module checks each step for non-finite values before the optimizer runs, and acts on a step that has any."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from trainmon.actions.capture import Capture
from trainmon.collect import shards
from trainmon.collect.buffers import RowBuffer
from trainmon.collect.collector_set import CollectorSet
from trainmon.collect.record_builder import RecordBuilder
from trainmon.collect.step_tracker import StepState, StepTracker
from trainmon.config import MonitorConfig
from trainmon.detect.incidents import rank_incidents
from trainmon.detect.order import phases
from trainmon.detect.rules.non_finite import NonFinite
from trainmon.detect.runner import RuleRunner
from trainmon.engines.anomaly_sync import AnomalySync
from trainmon.engines.engine import AnyOptimizer, EngineOptimizer
from trainmon.engines.scaler import will_skip
from trainmon.engines.training_setup import TrainingSetup
from trainmon.schema import kinds, records
from trainmon.schema.error_boundary import ErrorBoundary
from trainmon.schema.errors import TrainingAnomaly
from trainmon.schema.findings import Episode, Incident
from trainmon.schema.kinds import Phase
from trainmon.stats.table import StatTable


class PreStepCheck:
    """A `PreStepCheck` carries out `alert.action`, on the training thread, just before an optimizer would run.

    `judged_state` returns the worker's state for the named rule, and `flush` writes all finished steps.
    """

    def __init__(
        self,
        steps: StepTracker,
        errors: ErrorBoundary,
        setup: TrainingSetup,
        collectors: CollectorSet,
        judged_state: Callable[[str], dict[str, Any]],
        flush: Callable[[], None],
    ) -> None:
        self._steps, self._errors, self._setup, self._collectors = steps, errors, setup, collectors
        self._judged_state, self._flush = judged_state, flush
        self.capture = Capture(setup, steps, errors)
        self._sync: Any = None
        self._last_bad_step: int | None = None
        self._checked_at: object = None
        self._steps_captured = 0

    def configure(self, config: MonitorConfig, output_dir: Path, attempt_id: str) -> None:
        self._config, self._actions = config, set(config.alert.action) - {"log"}
        self._bundle_prefix = output_dir / "captures" / attempt_id
        # Ranks may see a changed config at different steps, so only the first config decides who joins the all-reduce.
        self._sync = self._sync or AnomalySync(attempt_id, has_joined=bool(self._actions))
        self._follow_quota()

    def _follow_quota(self) -> None:
        self._may_capture = "capture" in self._actions and self._steps_captured < self._config.alert.captures
        self.capture.set_active(self._may_capture, self._config.alert.capture_mb)

    def check(self, optimizer: AnyOptimizer, is_scaled: bool, abandon_step: Callable[[], None]) -> None:
        """Act if the step is non-finite on any rank. Call this once the gradients are ready for the optimizer."""
        step, guard = self._steps.buffer.step, self._errors.guard
        if self._steps.state in (StepState.CLOSED, StepState.DRY_RUN) or not (self._actions or self._sync.has_joined):
            return
        if will_skip(optimizer) or step == self._last_bad_step:
            return
        # A rank whose own check raises an error must still join the all-reduce, or the other ranks would hang.
        gradients, own = guard("alert.action", self._look)(optimizer, is_scaled) or (None, [])
        everyone = self._sync.gather_if_any(own)
        if not everyone:
            return
        incident, is_news = rank_incidents(everyone)[0], self._last_bad_step != step - 1
        self._last_bad_step = step
        bundle = guard("capturing", self._save)(incident) if self._may_capture else None
        if "breakpoint" in self._actions and is_news and incident.rank == self._setup.topology.rank:
            guard("the debugger", _open_debugger)(incident)
        if "stop" in self._actions:
            if gradients is not None:
                self._steps.keep_with(gradients)
            abandon_step()
            self._flush()
            raise TrainingAnomaly(incident, bundle)

    def warn_if_unused(self) -> None:
        """Say once that the actions cannot act, if a step with a backward is ended by hand and no optimizer has run."""
        if self._actions and self._steps.has_work and not self._steps.has_seen_an_optimizer:
            reason = "it acts before an optimizer's step, and none has run; incidents are still logged"
            self._errors.not_observed(reason, "alert.action")

    def _look(self, optimizer: AnyOptimizer, is_scaled: bool) -> tuple[RowBuffer, list[Episode]]:
        """Return the gradients' statistics and the open step's non-finite episodes.

        The gradients are read here because the config may leave them unobserved.
        """
        # A step may have hundreds of optimizers, so one that follows another directly reads only its own gradients.
        was_checked, self._checked_at = self._checked_at == self._steps.progress, self._steps.progress
        if was_checked:
            gradients = self._read_gradients(optimizer, [] if is_scaled else [optimizer])
            record = RecordBuilder(self._steps.buffer.step, [gradients], self._errors).finish()
            if record is None or not record.non_finite().any():
                return gradients, []
        # All optimizers' gradients are read before any optimizer runs, unless a GradScaler checks them itself.
        gradients = self._read_gradients(optimizer, [] if is_scaled else self._setup.optimizers)
        row_buffers = self._collectors.rows_so_far() if self._steps.observing else []
        depth = RowBuffer(gradients.table)
        depth.add_scalar(records.FULL_STEP, float(self._steps.is_full or not self._steps.observing))
        record = RecordBuilder(self._steps.buffer.step, [*row_buffers, gradients, depth], self._errors).finish()
        if record is not None and is_scaled:
            is_kept = record.layout.derive(phases) <= Phase.LOSS
            is_kept[record.layout.scalar_rows[records.FULL_STEP]] = True
            record = record.take(np.flatnonzero(is_kept))
        if record is None or not record.non_finite().any():
            return gradients, []
        # The worker sees a step only after it ends, so a temporary runner that knows the same masks checks it now.
        runner = RuleRunner(self._setup.topology.rank, self._setup.topology.pp_stage)
        runner.configure([NonFinite({})], self._config.alert.build_mutes())
        runner.load_state_dict({"rules": self._judged_state(NonFinite.name)})
        runner.judge(record)
        return gradients, runner.episodes

    def _read_gradients(self, stepping: AnyOptimizer, optimizers: Iterable[AnyOptimizer]) -> RowBuffer:
        index = self._collectors.index
        fetch = shards.REDUCED_GRADIENT if isinstance(stepping, EngineOptimizer) else shards.CONSUMED_GRADIENT
        found = shards.fetch_shards(index, [param for one in optimizers for param in index.params_of(one)], fetch)
        gradients = RowBuffer(StatTable(self._config.eps))
        readings = gradients.table.read_many(found.tensors)
        gradients.add_many([param.series[kinds.GRAD_REDUCED] for param in found.params], readings)
        return gradients

    def _save(self, incident: Incident) -> Path:
        self._steps_captured += 1
        path = Path(f"{self._bundle_prefix}-step{self._steps.buffer.step}-rank{self._setup.topology.rank}.pt")
        try:
            return self.capture.save(path, incident, self._collectors.index, self._sync.is_complete)
        finally:
            self._follow_quota()


def _open_debugger(incident: Incident) -> None:
    print(f"trainmon: {incident}")
    print("The optimizer has not run. `where` and `up` lead to your loop, and `continue` goes on.")
    breakpoint()
