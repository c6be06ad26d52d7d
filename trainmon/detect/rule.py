"""What a rule is: it looks at all rows of a step at once, and flags some."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict

from trainmon.schema import records
from trainmon.schema.findings import Severity
from trainmon.schema.records import Layout, Series, StepRecord
from trainmon.schema.validation import Settings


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

    def __init__(self, width: int, series: Iterable[Any] = (), table: Any = ()) -> None:
        self.slot_of = {Series(*key): slot for slot, key in enumerate(series)}
        self.table = np.array(table, float).reshape(len(self.slot_of), width)
        self.slots = lru_cache(maxsize=16)(self._find_slots)

    def _find_slots(self, layout: Layout) -> np.ndarray:
        """The row of `table` for each row of `layout`."""
        slots = np.array([self.slot_of.setdefault(series, len(self.slot_of)) for series in layout.series], int)
        self.table = np.pad(self.table, ((0, len(self.slot_of) - len(self.table)), (0, 0)))
        return slots


class Rule:
    name: ClassVar[str]
    severity: ClassVar[Severity]
    is_default: ClassVar[bool] = True
    # Kinds of rows, of which it needs one to have anything to judge.
    needs: ClassVar[tuple[str, ...]] = ()
    # Findings with at most this many quiet steps between them are one incident.
    patience: ClassVar[int] = 10
    # Whether it has no causes and no consequences among the other rules' findings.
    stands_alone: ClassVar[bool] = False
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
    advice: ClassVar[Mapping[str, str]]
    # By cause, or "" for any: what is wrong with a tensor, as the predicate of a sentence about it.
    symptoms: ClassVar[Mapping[str, str]] = {}

    class Args(Settings):
        pass

    def __init__(self, args: Mapping[str, Any]) -> None:
        self.args: Any = self.Args(**args)

    @classmethod
    def symptom(cls, op: str, value: float | None, expected: float | None) -> str:
        """What is wrong with a tensor, as the predicate of a sentence about it."""
        if value is None:
            return f"has an unusual {op}"
        usual = "" if expected is None else f", where about {expected:.4g} was expected"
        return f"jumped to {value:.4g}{usual}" if op == "value" else f"has {op} {value:.4g}{usual}"


class RuleMemory(BaseModel):
    """A rule's memory holds what the rule has learnt of the run as a whole, in types that JSON can hold."""

    model_config = ConfigDict(ser_json_inf_nan="constants")


class StepRule(Rule):
    """A step rule judges one rank's steps in turn. All that it learns must stand in `baselines` or `memory`.

    Those two are its state, which a checkpoint keeps. Raise `state_version` whenever their meaning changes.
    """

    state_version: ClassVar[int] = 1
    baseline_width: ClassVar[int] = 1
    # A state that holds checksums of this rank's shards would mislead another rank.
    fits_other_ranks: ClassVar[bool] = True

    class Memory(RuleMemory):
        pass

    def __init__(self, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        self.baselines = Baselines(self.baseline_width)
        self.memory: Any = self.Memory()

    def state_dict(self) -> dict[str, Any]:
        """Give the state in plain types, so that a checkpoint that holds it loads with `weights_only=True`."""
        series, memory = list(map(list, self.baselines.slot_of)), json.loads(self.memory.model_dump_json())
        return {
            "version": self.state_version,
            "series": series,
            "table": self.baselines.table.tolist(),
            "memory": memory,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a saved state. If it does not fit, raise and change nothing."""
        # The first release saved the baselines alone.
        if state.get("version", 1) != self.state_version:
            raise ValueError("another version")
        baselines = Baselines(self.baseline_width, state["series"], state["table"])
        self.baselines, self.memory = baselines, self.Memory(**state.get("memory", {}))

    def subject(self, record: StepRecord) -> StepRecord | None:
        """The rows to judge in a step. A rule about what is missing makes its own; None is for nothing to judge."""
        return record

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        """Flag rows among those that `usable` marks, and learn from the rest of them."""
        raise NotImplementedError


def usable_rows(record: StepRecord) -> np.ndarray:
    """The model's own rows, less the gradients of a step that a loss scaler skipped: those overflow by design."""
    usable = record.layout.derive(_of_the_model)
    scale = record.scalar(records.LOSS_SCALE)
    if record.scalar(records.SKIPPED) and (scale is None or scale > 1):
        return usable & ~record.layout.derive(_overflowed_rows)
    return usable


def _of_the_model(layout: Layout) -> np.ndarray:
    # Collectives carry padding, overflow flags and whatever else an engine likes.
    return layout.where(lambda kind: kind.is_of_model)


def floating_rows(layout: Layout) -> np.ndarray:
    """Token ids and masks have no size to speak of."""
    return np.array(["int" not in dtype and "bool" not in dtype for dtype in layout.dtypes], bool)


def _overflowed_rows(layout: Layout) -> np.ndarray:
    non_finite = layout.where(lambda kind: kind.is_gradient or kind.follows_gradients)
    non_finite[[row for name, row in layout.scalar_rows.items() if name in records.NORMS]] = True
    return non_finite
