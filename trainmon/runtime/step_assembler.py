"""This module joins a finished step with the values that are logged for it afterwards."""

import math
import time

import numpy as np

from trainmon.collect.record_builder import RecordBuilder
from trainmon.schema import records
from trainmon.schema.records import Resources, StepRecord

# A finished step waits this long, or for this many `log` calls, before it is judged without the values still to come.
HOLD_SECONDS = 0.5
MAX_PIECES = 256


class StepAssembler:
    """A `StepAssembler` holds the step that ended last, and makes records of it. `latest` has the last observed step's.

    A value that is logged after its step was judged makes a further record. Until the next release, that record has
    the mean of all its values, so the result does not depend on when the step's time ran out.
    """

    def __init__(self) -> None:
        self.latest: list[StepRecord] = []
        self.due = math.inf
        self.held: RecordBuilder | None = None
        self._num_pieces = 0
        self._resources: Resources | None = None
        self._is_observed = False
        self._step, self._next_seq = -1, 0
        self._means: dict[str, np.ndarray] = {}

    def add(self, builder: RecordBuilder, resources: Resources | None, is_observed: bool) -> None:
        """Hold a finished step, or add logged values to the step that is held."""
        builder.wait()  # The host runs ahead of a device, and a loop may well wait for the device before it logs.
        if self.held is None:
            self.held, self._resources, self._is_observed = builder, resources, is_observed
            self.due, self._num_pieces = time.monotonic() + HOLD_SECONDS, 1
        else:
            self.held.extend(builder)
            self._num_pieces += 1
            self.due = self.due if self._num_pieces < MAX_PIECES else 0.0

    def take(self, is_released: bool) -> StepRecord | None:
        """Return the record of what is held, or None. `is_released` says that a forward or a flush has followed."""
        means, self._means = self._means, {} if is_released else self._means
        builder, self.held, self.due = self.held, None, math.inf
        record = None if builder is None else builder.finish()
        if builder is None or record is None:
            return None
        record.resources, record.is_observed = self._resources, self._is_observed
        if record.step != self._step:
            self._step, self._next_seq = record.step, 0
            means.clear()
        record.seq = record.seq + self._next_seq
        self._next_seq += len(record.seq)
        for name in builder.logged_names & record.layout.scalar_rows.keys():
            values = record.values[record.layout.scalar_rows[name]]
            if name in means:
                both = np.stack([means[name], values[: len(records.STATS)]])
                values[: len(records.STATS)] = records.pool_stats(both, np.ones(both.shape, bool), np.array([0]))[0][0]
            means[name] = values[: len(records.STATS)].copy()
        if record.is_observed:
            self.latest = [record]
        elif self.latest and self.latest[0].step == record.step:
            record.is_observed = True
            self.latest = [*filter(None, (_without(earlier, record) for earlier in self.latest)), record]
        return record


def _without(earlier: StepRecord, later: StepRecord) -> StepRecord | None:
    """Return `earlier` without the rows that `later` has anew, or None if no row is left."""
    replaced = set(later.layout.series)
    rows = [row for row, series in enumerate(earlier.layout.series) if series not in replaced]
    return earlier if len(rows) == len(earlier.layout) else earlier.take(np.array(rows)) if rows else None
