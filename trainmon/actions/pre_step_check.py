"""Looks at each step before the optimizer runs, and acts on one that is not finite."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trainmon.actions.capture import Capture
from trainmon.collect import shards
from trainmon.collect.buffers import RowBuffer
from trainmon.collect.record_builder import RecordBuilder
from trainmon.config.alerts import RuleSetting
from trainmon.detect.episodes import Episode
from trainmon.detect.incidents import Incident, rank_incidents
from trainmon.detect.order import Phase, phases
from trainmon.detect.runner import RuleRunner
from trainmon.engines.anomaly_sync import AnomalySync
from trainmon.engines.engine import AnyOptimizer, EngineOptimizer
from trainmon.engines.scaler import will_skip
from trainmon.schema import records
from trainmon.schema.errors import TrainingAnomaly
from trainmon.stats.table import StatTable

if TYPE_CHECKING:
    from trainmon.runtime.session import Session

_RULE = RuleSetting(rule_name="non_finite")


class PreStepCheck:
    def __init__(self, session: "Session", output_dir: Path) -> None:
        self._session, self._output_dir = session, output_dir
        self.capture = Capture(session.setup, session.steps)
        # Ranks may see a changed config at different steps, so only the first one decides whether they confer.
        self._anomaly_sync = AnomalySync(session.facts["attempt_id"], is_member=bool(self._actions_of(session)))
        self._last_bad_step: int | None = None
        self._steps_captured = 0

    @staticmethod
    def _actions_of(session: "Session") -> set[str]:
        return {action for action in session.config.alert.action if action != "log"}

    def configure(self) -> None:
        self._actions = self._actions_of(self._session)
        self.capture.set_active("capture" in self._actions and self._may_capture)

    @property
    def _may_capture(self) -> bool:
        return self._steps_captured < self._session.config.alert.captures

    def check(self, optimizer: AnyOptimizer, is_scaled: bool, abandon_attempt: Callable[[], None]) -> None:
        """When the gradients are as the optimizer will use them."""
        session, step = self._session, self._session.steps.step
        if session.is_closed or not (self._actions or self._anomaly_sync.is_member):
            return
        if will_skip(optimizer) or step == self._last_bad_step:
            return
        # A rank whose own look fails must still answer the others.
        gradients, own = session.errors.guard("alert.action", self._look)(optimizer, is_scaled) or (None, [])
        everyone = self._anomaly_sync.gather_if_any(own)
        if not everyone:
            return
        incident, is_news = rank_incidents(everyone)[0], self._last_bad_step != step - 1
        self._last_bad_step = step
        bundle = session.errors.guard("capturing", self._save)(incident) if "capture" in self._actions else None
        if "breakpoint" in self._actions and is_news and incident.rank == session.setup.topology.rank:
            session.errors.guard("the debugger", _open_debugger)(incident)
        if "stop" in self._actions:
            if gradients is not None:
                session.steps.keep_if_unobserved(gradients)
            abandon_attempt()
            session.flush()
            raise TrainingAnomaly(incident, bundle)

    def _look(self, optimizer: AnyOptimizer, is_scaled: bool) -> tuple[RowBuffer, list[Episode]]:
        """The gradients are read here too, since the config may leave them, or this step, unobserved."""
        session, steps = self._session, self._session.steps
        # Of all optimizers, so that none has run. A scaler has passed this one's, and will itself judge the others'.
        held = () if is_scaled else map(session.collectors.index.params_of, session.setup.optimizers)
        fetch = shards.REDUCED_GRADIENT if isinstance(optimizer, EngineOptimizer) else shards.CONSUMED_GRADIENT
        found = shards.fetch_shards((param for params in held for param in params), fetch)
        gradients = RowBuffer(StatTable(steps.config.eps))
        readings = gradients.table.read_many(shards.tensors_of(found))
        gradients.add_many([param.series[records.GRAD_REDUCED] for param in found], readings)
        row_buffers = session.collectors.rows_so_far() if steps.observing else []
        record = RecordBuilder(steps.step, [*row_buffers, gradients], session.errors).finish()
        if record is not None and is_scaled:
            record = record.take(np.flatnonzero(record.layout.derive(phases) <= Phase.LOSS))
        if record is None or not np.any(record.non_finite()):
            return gradients, []
        # A judge of its own, which knows the same masks: the worker's will get this step when it has ended.
        runner = RuleRunner(session.setup.topology.rank, session.setup.topology.pp_stage)
        runner.configure([_RULE], steps.config.alert.mute)
        session.worker.drain()
        for rule in (rule for rule in session.worker.judge.rules if rule.name == _RULE.rule_name):
            runner.rules[0].baselines.load_state_dict(rule.baselines.state_dict())
        runner.judge(record)
        return gradients, runner.episodes

    def _save(self, incident: Incident) -> Path | None:
        session = self._session
        if not self._may_capture:
            return None
        self._steps_captured += 1
        name = f"{session.facts['attempt_id']}-step{session.steps.step}-rank{session.setup.topology.rank}.pt"
        try:
            path = self._output_dir / "captures" / name
            return self.capture.save(path, incident, session.collectors.index, self._anomaly_sync.is_complete)
        finally:
            self.capture.set_active(self._may_capture)


def _open_debugger(incident: Incident) -> None:
    print(
        f"trainmon: {incident}\nThe optimizer has not run. `where` and `up` lead to your loop, and `continue` goes on."
    )
    breakpoint()
