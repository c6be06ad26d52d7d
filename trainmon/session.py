"""One monitor at work on one rank: connects the collectors to the worker, from `set_monitor` to `close`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from trainmon import launch
from trainmon.collect.assemble import Assembly
from trainmon.collect.clock import Clock
from trainmon.collect.collection import Collection, check_targets
from trainmon.collect.draft import Draft
from trainmon.collect.roster import Root, Roster
from trainmon.config import MonitorConfig
from trainmon.detect.incidents import Incident
from trainmon.detect.judge import Judge
from trainmon.engines.distributed import Topology
from trainmon.faults import Faults
from trainmon.records import StepRecord
from trainmon.store.run_writer import RunWriter
from trainmon.worker import Worker


class Session:
    def __init__(
        self,
        config: MonitorConfig,
        roots: list[Root],
        optimizers: list[torch.optim.Optimizer],
        topology: Topology,
        first_step: int,
        callbacks: list[Callable[[Incident], object]],
    ) -> None:
        self._topology = topology
        self._callbacks = callbacks
        self._stages = roots[-1][0] + 1
        self._pending_config: tuple[MonitorConfig, Roster] | None = None
        self.is_closed = False
        self.faults = Faults()
        # Whatever can refuse the set-up comes before the first hook, thread or file.
        self._launch = launch.agree_on_launch(config)
        roster = Roster(roots, optimizers, config)
        check_targets(roster)
        self._begin_attempt(config, first_step)

        self.clock = Clock(config, first_step, self.faults, self._deliver)
        self.clock.on_boundary = self._on_boundary
        self.collection = Collection(self.clock, roots, optimizers)
        self.collection.attach(roster, self.facts, self.folder)

    def _begin_attempt(self, config: MonitorConfig, first_step: int) -> None:
        self.facts = launch.describe(self._launch, self._topology, self._stages, first_step)
        lineage = launch.find_lineage(config, self.facts)
        if lineage is not None:
            launch.continue_from(self.facts, lineage)
        self.folder: Path | None = None if "api" in config.format else launch.make_folder(config.output_dir, self.facts)
        writer = None if self.folder is None else RunWriter(self.folder, self.facts, config, self.faults)
        self.worker = Worker(config, Judge(self._topology.rank, self._topology.pp_stage), writer, self.faults)

    def _deliver(self, draft: Draft) -> None:
        assembly = self.faults.guard("assembling records", Assembly)(draft.step, draft.sheets, self.faults)
        if assembly is not None:
            self.worker.submit(assembly.finish)

    def _on_boundary(self) -> None:
        self._apply_pending_config()
        self.worker.raise_strict_error()
        self._run_callbacks()

    def _run_callbacks(self) -> None:
        while self.worker.new_incidents:
            incident = self.worker.new_incidents.popleft()
            for number, callback in enumerate(list(self._callbacks), 1):
                self.faults.guard(f"on_incident callback {number}", callback)(incident)

    def reconfigure(self, config: MonitorConfig) -> None:
        """Checked now; in force from the next step that has not begun."""
        roster = Roster(self.collection.roots, self.collection.optimizers, config)
        check_targets(roster)
        self._pending_config = config, roster
        self._apply_pending_config()

    def _apply_pending_config(self) -> None:
        if self._pending_config is not None and not (self.clock.has_begun or self.clock.has_work or self.is_closed):
            (config, roster), self._pending_config = self._pending_config, None
            self.clock.release()
            self.clock.reconfigure(config)
            self.worker.configure(config)
            self.collection.attach(roster, self.facts, self.folder)

    def settle(self) -> None:
        """Wait until every finished step has been judged."""
        self.clock.release()
        self.worker.drain()

    def flush(self) -> None:
        self.clock.release()
        self.worker.flush()
        self._run_callbacks()

    def current_record(self) -> StepRecord | None:
        """The open step as far as it has come; between steps, the last finished one."""
        if self.clock.has_begun:
            return Assembly(self.clock.step, self.collection.sheets_so_far(), self.faults).finish()
        self.settle()
        return next(iter(self.worker.latest), None)

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        lineage = {key: self.facts[key] for key in ("format_version", *launch.Lineage._fields)}
        return {**lineage, "step": self.clock.step, "rules": self.worker.judge.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.settle()
        config = self.clock.config
        if self.clock.has_ended_a_step:  # a rollback: steps that are done again need an attempt of their own
            self.flush()
            self.worker.close()
            self._launch, attempt = launch.agree_on_launch(config), self.facts["attempt"]
            self._begin_attempt(config, state["step"])
            state = {**state, "attempt": max(attempt, state["attempt"])}
        if state["attempt_id"] != self.facts["attempt_id"]:
            launch.continue_from(self.facts, launch.Lineage(*(state[key] for key in launch.Lineage._fields)))
        self.facts["first_step"] = state["step"]
        self.worker.judge.load_state_dict(state["rules"])
        self.clock.jump_to(state["step"])
        self.collection.attach(
            Roster(self.collection.roots, self.collection.optimizers, config), self.facts, self.folder
        )
        self.worker.flush()

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        try:
            self.faults.guard("the unfinished step", self.clock.end_step)(True)
            self.clock.release()
        finally:
            self.collection.detach()
            self.worker.close()
        self._run_callbacks()
