"""Looks at each step before the optimizer runs, and acts on one that is not finite."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trainmon import records
from trainmon.act.capture import Capture
from trainmon.collect import pieces
from trainmon.collect.assemble import Assembly
from trainmon.collect.draft import Sheet
from trainmon.detect.episodes import Episode
from trainmon.detect.incidents import Incident, rank_incidents
from trainmon.detect.judge import Judge
from trainmon.detect.order import Phase, phases
from trainmon.detect.settings import RuleSetting
from trainmon.engines.council import Council
from trainmon.engines.engine import Driver, Stepper
from trainmon.engines.scaler import will_skip
from trainmon.errors import TrainingAnomaly
from trainmon.stats.table import StatTable

if TYPE_CHECKING:
    from trainmon.session import Session

_RULE = RuleSetting(rule_name="non_finite")


class Gate:
    def __init__(self, session: "Session", output_dir: Path) -> None:
        self._session, self._output_dir = session, output_dir
        self.capture = Capture(session.stack, session.clock)
        # Ranks may see a changed config at different steps, so only the first one decides whether they confer.
        self._council = Council(session.facts["attempt_id"], is_member=bool(self._actions_of(session)))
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

    def check(self, optimizer: Stepper, is_scaled: bool, abandon_attempt: Callable[[], None]) -> None:
        """When the gradients are as the optimizer will use them."""
        session, step = self._session, self._session.clock.step
        if session.is_closed or not (self._actions or self._council.is_member):
            return
        if will_skip(optimizer) or step == self._last_bad_step:
            return
        # A rank whose own look fails must still answer the others.
        gradients, own = session.faults.guard("alert.action", self._look)(optimizer, is_scaled) or (None, [])
        everyone = self._council.gather_if_any(own)
        if not everyone:
            return
        incident, is_news = rank_incidents(everyone)[0], self._last_bad_step != step - 1
        self._last_bad_step = step
        bundle = session.faults.guard("capturing", self._save)(incident) if "capture" in self._actions else None
        if "breakpoint" in self._actions and is_news and incident.rank == session.stack.topology.rank:
            session.faults.guard("the debugger", _open_debugger)(incident)
        if "stop" in self._actions:
            if gradients is not None:
                session.clock.keep_if_unobserved(gradients)
            abandon_attempt()
            session.flush()
            raise TrainingAnomaly(incident, bundle)

    def _look(self, optimizer: Stepper, is_scaled: bool) -> tuple[Sheet, list[Episode]]:
        """The gradients are read here too, since the config may leave them, or this step, unobserved."""
        session, clock = self._session, self._session.clock
        # Of all optimizers, so that none has run. A scaler has passed this one's, and will itself judge the others'.
        held = () if is_scaled else map(session.collection.roster.weights_of, session.stack.optimizers)
        fetch = pieces.REDUCED_GRADIENT if isinstance(optimizer, Driver) else pieces.CONSUMED_GRADIENT
        found = pieces.pieces_of((weight for weights in held for weight in weights), fetch)
        gradients = Sheet(StatTable(clock.config.eps))
        readings = gradients.table.read_many(pieces.tensors_of(found))
        gradients.add_many([weight.series[records.GRAD_REDUCED] for weight in found], readings)
        sheets = session.collection.sheets_so_far() if clock.observing else []
        record = Assembly(clock.step, [*sheets, gradients], session.faults).finish()
        if record is not None and is_scaled:
            record = record.take(np.flatnonzero(record.layout.derive(phases) <= Phase.LOSS))
        if record is None or not np.any(record.non_finite()):
            return gradients, []
        # A judge of its own, which knows the same masks: the worker's will get this step when it has ended.
        judge = Judge(session.stack.topology.rank, session.stack.topology.pp_stage)
        judge.configure([_RULE], clock.config.alert.mute)
        session.worker.drain()
        for rule in (rule for rule in session.worker.judge.rules if rule.name == _RULE.rule_name):
            judge.rules[0].baselines.load_state_dict(rule.baselines.state_dict())
        judge.judge(record)
        return gradients, judge.episodes

    def _save(self, incident: Incident) -> Path | None:
        session = self._session
        if not self._may_capture:
            return None
        self._steps_captured += 1
        name = f"{session.facts['attempt_id']}-step{session.clock.step}-rank{session.stack.topology.rank}.pt"
        try:
            path = self._output_dir / "captures" / name
            return self.capture.save(path, incident, session.collection.roster, self._council.is_complete)
        finally:
            self.capture.set_active(self._may_capture)


def _open_debugger(incident: Incident) -> None:
    print(
        f"trainmon: {incident}\nThe optimizer has not run. `where` and `up` lead to your loop, and `continue` goes on."
    )
    breakpoint()
