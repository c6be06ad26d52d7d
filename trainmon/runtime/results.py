"""This module holds what a session has found, apart from the session, which keeps the model alive."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainmon.runtime.launch import Lineage
from trainmon.runtime.supervisor import Supervisor
from trainmon.schema.findings import Episode, of_attempt
from trainmon.schema.loop import LOOP_HISTORY, LoopHistory
from trainmon.schema.metadata import RunMetadata
from trainmon.schema.records import StepRecord


@dataclass(frozen=True)
class Results:
    """`Results` are a session's records and episodes before `step`."""

    metadata: RunMetadata
    folder: Path | None
    step: int
    earlier_episodes: list[Episode]
    supervisor: Supervisor

    @property
    def latest(self) -> list[StepRecord]:
        return self.supervisor.worker.steps.latest

    def current_record(self) -> StepRecord | None:
        return next(iter(self.latest), None)

    def episodes(self) -> list[Episode]:
        own = [*self.supervisor.worker.runner.episodes, *self.supervisor.episodes()]
        return [*self.earlier_episodes, *of_attempt(own, self.metadata.attempt)]


@dataclass(frozen=True)
class SavedResults(Results):
    """`SavedResults` can also give the state for a checkpoint. A closed monitor keeps only these."""

    loop: LoopHistory

    def state_dict(self) -> dict[str, Any]:
        state = {key: getattr(self.metadata, key) for key in ("format_version", *Lineage._fields, "rank")}
        state.update(world_size=self.metadata.topology.world_size, step=self.step)
        loop = LOOP_HISTORY.dump_python(self.loop, mode="json")
        return {**state, **self.supervisor.worker.runner.state_dict(), "loop": loop}
