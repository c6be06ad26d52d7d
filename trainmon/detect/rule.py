"""What a rule is: it looks at all rows of a step at once, and flags some."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from trainmon.schema import records
from trainmon.schema.records import Layout, Series, StepRecord
from trainmon.schema.validation import Settings

SEVERITIES = ("critical", "warning", "info")


class Flags(NamedTuple):
    """Flagged rows; for each, the statistic that shows the fault, and what was expected of it (NaN: nothing)."""

    rows: np.ndarray
    stats: np.ndarray
    expected: np.ndarray
    # A key of the rule's advice and symptoms. With none, the order of the rows says what is to blame.
    cause: str | None = None
    # For a fault that must last before it counts: the step at which it began in each row, and the value then.
    since: np.ndarray | None = None
    first_values: np.ndarray | None = None
    # A sentence to end the message with.
    remark: str = ""


NOTHING = Flags(np.empty(0, int), np.empty(0, int), np.empty(0))


class Baselines:
    """A rule's memory: one row of numbers per series, all zero until the series is first seen."""

    def __init__(self, width: int) -> None:
        self.table = np.zeros((0, width))
        self._slots: dict[Series, int] = {}
        self.slots = lru_cache(maxsize=16)(self._find_slots)

    def _find_slots(self, layout: Layout) -> np.ndarray:
        """The row of `table` for each row of `layout`."""
        slots = np.array([self._slots.setdefault(series, len(self._slots)) for series in layout.series], int)
        self.table = np.pad(self.table, ((0, len(self._slots) - len(self.table)), (0, 0)))
        return slots

    def state_dict(self) -> dict[str, Any]:
        """Plain lists, so that a checkpoint that holds them loads with `weights_only=True`."""
        return {"series": [list(series) for series in self._slots], "table": self.table.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        slots = {Series(*series): slot for slot, series in enumerate(state["series"])}
        self.table = np.array(state["table"], float).reshape(len(slots), self.table.shape[1])
        self._slots = slots
        self.slots.cache_clear()


class Rule:
    name: ClassVar[str]
    severity: ClassVar[str]
    # Kinds of rows, of which it needs one to have anything to judge.
    needs: ClassVar[tuple[str, ...]] = ()
    # Findings with at most this many quiet steps between them are one incident.
    patience: ClassVar[int] = 10
    # Whether it has no causes and no consequences among the other rules' findings.
    stands_alone: ClassVar[bool] = False
    # Whether it needs all ranks' records, and so runs in the reader only.
    compares_ranks: ClassVar[bool] = False
    # How far it rests on what no CSV file holds. If at all, a rescan keeps what it found live.
    needs_live: ClassVar[Literal["never", "partly", "wholly"]] = "never"
    # Whether a run can go on for good with this fault. Later faults are then its consequences only if they say so.
    is_lasting: ClassVar[bool] = False
    # Whether it builds up over many steps, so that the phase in which it shows says nothing.
    is_gradual: ClassVar[bool] = False
    # The rules whose faults explain this one for as long as they go on.
    follows: ClassVar[tuple[str, ...]] = ()
    # Whether only those can: it is a mistake in the set-up, which bad numbers do not bring about.
    is_mistake: ClassVar[bool] = False
    baseline_width: ClassVar[int] = 1
    advice: ClassVar[Mapping[str, str]]
    # By cause, or "" for any: what is wrong with a tensor, as the predicate of a sentence about it.
    symptoms: ClassVar[Mapping[str, str]] = {}

    class Args(Settings):
        pass

    def __init__(self, args: Mapping[str, Any]) -> None:
        self.args: Any = self.Args(**args)
        self.baselines = Baselines(self.baseline_width)

    def subject(self, record: StepRecord) -> StepRecord | None:
        """The rows to judge in a step. A rule about what is missing makes its own; None is for nothing to judge."""
        return record

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        """Flag rows among those that `usable` marks, and learn from the rest of them."""
        raise NotImplementedError

    @classmethod
    def symptom(cls, op: str, value: float | None, expected: float | None) -> str:
        """What is wrong with a tensor, as the predicate of a sentence about it."""
        if value is None:
            return f"has an unusual {op}"
        usual = "" if expected is None else f", where about {expected:.4g} was expected"
        return f"jumped to {value:.4g}{usual}" if op == "value" else f"has {op} {value:.4g}{usual}"


def usable_rows(record: StepRecord) -> np.ndarray:
    """The model's own rows, less the gradients of a step that a loss scaler skipped: those overflow by design."""
    usable = record.layout.derive(_of_the_model)
    scale = record.scalar(records.LOSS_SCALE)
    if record.scalar(records.SKIPPED) and (scale is None or scale > 1):
        return usable & ~record.layout.derive(_overflowed_rows)
    return usable


def _of_the_model(layout: Layout) -> np.ndarray:
    # Collectives carry padding, overflow flags and whatever else an engine likes.
    return ~layout.mask(records.COLLECTIVES, records.TIMING)


def floating_rows(layout: Layout) -> np.ndarray:
    """Token ids and masks have no size to speak of."""
    return np.array(["int" not in dtype and "bool" not in dtype for dtype in layout.dtypes], bool)


def _overflowed_rows(layout: Layout) -> np.ndarray:
    non_finite = layout.mask(*records.GRADIENT_KINDS, records.UPDATE, records.ADAM)
    non_finite[[row for name, row in layout.scalar_rows.items() if name in records.NORMS]] = True
    return non_finite
