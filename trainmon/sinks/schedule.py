"""This module decides which observed steps are written in full."""

from collections import deque
from typing import Literal

from trainmon.schema.records import StepRecord

STEPS_BEFORE = 5
STEPS_AFTER = 10


class RecordSchedule:
    """A `RecordSchedule` selects every `interval`-th observed step, and the steps around the start of an incident."""

    def __init__(self, interval: int | Literal["auto"]) -> None:
        self.interval = interval
        self._observed = 0
        self._whole_until = -1
        self._passed_over: deque[tuple[int, StepRecord]] = deque(maxlen=STEPS_BEFORE + 1)

    def admit(self, record: StepRecord) -> bool:
        """Return whether to write a new step in full. Buffer an omitted step briefly, in case an incident follows."""
        count, interval = self._observed, self.interval
        self._observed += 1
        if interval == "auto":
            interval = 1 if count < 1_000 else 10 if count < 10_000 else 100
        if count % interval == 0 or count <= self._whole_until:
            return True
        self._passed_over.append((count, record))
        return False

    def forget(self) -> None:
        self._passed_over.clear()

    def around_incident(self) -> list[StepRecord]:
        """Handle an incident at the latest step: return the recently omitted steps, and admit `STEPS_AFTER` more."""
        latest = self._observed - 1
        self._whole_until = latest + STEPS_AFTER
        recent = [record for count, record in self._passed_over if count >= latest - STEPS_BEFORE]
        self.forget()
        return recent
