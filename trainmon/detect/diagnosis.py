"""This module defines the base of the rules that name a mistake from a step's evidence, and not from a bad number."""

from typing import ClassVar, Literal

import numpy as np

from trainmon.detect.rule import NOTHING, Diagnosis, Flags, StepRule, floating_rows
from trainmon.schema import kinds, records
from trainmon.schema.evidence import Evidence
from trainmon.schema.records import Layout, Series, StepRecord

LOSS_SERIES = Series(kinds.SCALARS, records.LOSS)
# These rules flag what a mistake does to the numbers, and their advice would lead away from the mistake.
SYMPTOMS = ("spike", "growth", "dead_units", "vanishing", "update_ratio", "stuck_weights", "overflow_risk")
# A remark that causes no spike explains only these. It may last for a whole sound run, and would hide a real one.
SLOW_SYMPTOMS = tuple(name for name in SYMPTOMS if name != "spike")


class DiagnosisRule(StepRule):
    """A `DiagnosisRule` makes at most one diagnosis in a step. Its subject is a record with that diagnosis's series."""

    needs_live: ClassVar[Literal["never", "partly", "wholly"]] = "wholly"
    is_lasting = is_mistake = True
    # Some evidence is read only at every 16th step.
    patience = 20

    def diagnose(self, record: StepRecord, evidence: Evidence) -> Diagnosis | None:
        """Learn from an observed step, and return what it shows."""
        raise NotImplementedError

    def subject(self, record: StepRecord) -> StepRecord | None:
        found = record.evidence and self.diagnose(record, record.evidence)
        found = (record.evidence and self.diagnose_evaluation(record.step, record.evidence)) or found
        return self.subject_of(found, record.step, record) if found else None

    def diagnose_evaluation(self, step: int, evidence: Evidence) -> Diagnosis | None:
        """Return what the evaluations before `step`, or after the run's last step, have shown."""
        return None

    def last_subject(self, step: int, evidence: Evidence) -> StepRecord | None:
        found = self.diagnose_evaluation(step, evidence)
        return self.subject_of(found, step) if found else None

    def subject_of(self, found: Diagnosis, step: int, record: StepRecord | None = None) -> StepRecord:
        """Return a record with the diagnosed series alone. It has that series' statistics if `record` has them."""
        self._found, row = found, record.layout.derive(rows_of).get(found.series) if record else None
        values, present = np.zeros((1, len(records.STATS))), np.zeros((1, len(records.STATS)), bool)
        if record is not None and row is not None:
            values[0], present[0] = record.values[row, : len(records.STATS)], record.present[row, : len(records.STATS)]
        return StepRecord(step, records.shared_layout((found.series,), ("",)), values, present, [None], np.arange(1))

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        found = self._found
        stat = records.MEAN if kinds.spec(found.series.kind).is_value else records.NORM
        row = np.arange(1), np.array([stat]), np.array([found.chance or np.nan])
        flags = Flags(*row, found.cause, np.array([found.since]), severity=found.severity, diagnosis=found)
        return flags if usable[0] else NOTHING


def rows_of(layout: Layout) -> dict[Series, int]:
    return dict(zip(layout.series, range(len(layout)), strict=True))


def batch_rows(layout: Layout) -> np.ndarray:
    return np.flatnonzero(layout.mask(kinds.BATCH))


def first_batch_rows(layout: Layout) -> np.ndarray:
    """Return the rows of the model's first input. Later inputs are often masks or state."""
    rows = batch_rows(layout)
    return rows[np.array([layout.series[row].name == layout.series[rows[0]].name for row in rows], bool)]


def float_batch_rows(layout: Layout) -> np.ndarray:
    """Return the rows of the model's first input, if that is floating-point."""
    rows = first_batch_rows(layout)
    return rows[layout.derive(floating_rows)[rows]]


def rates_of(record: StepRecord) -> list[float]:
    """Return the learning rate of each parameter group that has stepped."""
    return record.values[record.layout.derive(_rate_rows), records.MEAN].tolist()


def _rate_rows(layout: Layout) -> np.ndarray:
    named = ((name.removeprefix("lr_"), row) for name, row in layout.scalar_rows.items() if name.startswith("lr_"))
    return np.array([row for number, row in named if number.isdigit()], int)


def output_of(module: str, stage: int) -> Series:
    return Series(kinds.ACTV, f"{module}.output", stage, 0)
