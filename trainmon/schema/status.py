"""This module defines the content of `status.json`: a rank's heartbeat, its stalls, and how it ended."""

import json
from dataclasses import dataclass, field
from typing import Literal

from pydantic import TypeAdapter

from trainmon.schema import records
from trainmon.utils.host import Process

State = Literal["running", "finished", "crashed", "killed", "stalled"]
# Findings about a rank's process have this in place of a kind of rows.
PROCESS = "process"
# Memory is near its limit when the process holds this share of what it could hold.
NEAR_LIMIT = 0.9

COMPILING, CHECKPOINT, DATA, LOSS, EVALUATION = "compiling", "checkpoint", "data_loading", "loss", "evaluation"
_PHRASES = {
    records.BETWEEN_STEPS: "before the forward",
    records.FORWARD: "in the forward",
    LOSS: "between the forward and the backward",
    records.BACKWARD: "in the backward",
    records.COMMUNICATION: "in a call of torch.distributed",
    records.OPTIMIZER: "in the optimizer's step",
    records.OTHER: "after a backward",
    COMPILING: "while compiling",
    CHECKPOINT: "while saving or loading a checkpoint",
    DATA: "while waiting for data",
    EVALUATION: "in an evaluation",
}


@dataclass(frozen=True)
class Position:
    """A `Position` says where the training thread is. `step` is the step that has not finished yet."""

    step: int
    phase: str
    module: str | None = None
    # `source` is the innermost line of the user's own code, and `stack` lists the innermost frames, outermost first.
    source: str | None = None
    stack: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        phrase = _PHRASES.get(self.phase, self.phase)
        if self.module is not None:
            phrase += (
                f" {'of' if self.phase in (records.FORWARD, EVALUATION) else 'within'} {self.module or 'the model'}"
            )
        return f"at step {self.step}{phrase and ', '}{phrase}" + (f" ({self.source})" if self.source else "")


@dataclass(frozen=True)
class Collective:
    """A `Collective` is one entry of torch's Flight Recorder. `sequence` counts the calls within the process group."""

    group: str
    sequence: int
    op: str
    shapes: str
    is_done: bool

    def __str__(self) -> str:
        return f"{self.op} of {self.shapes}" if self.shapes else self.op


@dataclass(frozen=True)
class Stall:
    """A `Stall` is a stretch of `seconds` without progress, which began at the time `since`."""

    position: Position
    since: float
    seconds: float
    longest_pause: float = 0.0
    collectives: list[Collective] = field(default_factory=list)
    has_passed: bool = False


@dataclass(frozen=True)
class Ending:
    """An `Ending` says why a monitor stopped.

    `stopped` stands for the `stop` action, and `freed` for a model that was freed while its monitor was open. If the
    reason is `closed` and there is an `error`, the script closed the monitor while it handled that error.
    """

    reason: Literal["closed", "interrupted", "rolled back", "freed", "stopped", "exception"]
    time: float
    position: Position
    error: str | None = None
    message: str = ""
    cause: Literal["out of memory", "lost peer", "timeout", "device"] | None = None
    # These sentences say what used the memory.
    evidence: str = ""

    @property
    def is_crash(self) -> bool:
        return self.reason in ("stopped", "exception")


@dataclass(frozen=True, kw_only=True)
class Status:
    """A `Status` is one heartbeat of a rank. Times are seconds since the epoch."""

    process: Process
    time: float
    # The next heartbeat is due within this many seconds.
    period: float
    position: Position
    idle_seconds: float = 0.0
    stall_seconds: float | None = None
    host_memory: tuple[int, int] | None = None
    # The monitor has lately added this share to the training's time.
    cost: float | None = None
    # A step has lately taken this long, and has waited this long for other ranks.
    step_seconds: float | None = None
    waiting_seconds: float | None = None
    device_memory: tuple[int, int] | None = None
    # A scheduler will end the job at this time.
    deadline: float | None = None
    stalls: list[Stall] = field(default_factory=list)
    ending: Ending | None = None
    is_closed: bool = False
    unwritten: dict[str, int] = field(default_factory=dict)
    # `trainmon run` adds the name of the signal that has ended the process.
    signal: str | None = None

    @property
    def open_stall(self) -> Stall | None:
        return next((stall for stall in self.stalls if not stall.has_passed), None)

    def to_json(self) -> bytes:
        return json.dumps(self, default=vars).encode()


_STATUS = TypeAdapter(Status)


def parse_status(data: bytes) -> Status:
    """Rebuild a status from the result of `to_json`. Raise ValueError if the data is damaged."""
    return _STATUS.validate_python(json.loads(data))


@dataclass(frozen=True)
class RankState:
    """A `RankState` says how one rank of an attempt stands. A rank that the first release wrote has no `status`."""

    rank: int
    pp_stage: int
    state: State
    position: Position
    status: Status | None
    # The files of the rank end at this step, or at -1 if they have none.
    last_step: int = -1
    # This many seconds have passed since the rank last wrote. `is_alive` is None if its process cannot be seen.
    silent_seconds: float = 0.0
    is_alive: bool | None = None

    @property
    def ending(self) -> Ending | None:
        return self.status.ending if self.status else None

    @property
    def open_stall(self) -> Stall | None:
        return self.status.open_stall if self.status else None

    @property
    def is_short_of_memory(self) -> bool:
        used, limit = (self.status and self.status.host_memory) or (0, 1)
        return used >= NEAR_LIMIT * limit

    @property
    def is_dead(self) -> bool:
        return self.state in ("crashed", "killed")
