"""This module defines the base classes of rules. A step rule looks at all rows of a step at once and flags some."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict

from trainmon.schema import records
from trainmon.schema.evidence import Evidence
from trainmon.schema.findings import Severity
from trainmon.schema.records import Layout, Series, StepRecord
from trainmon.schema.validation import Settings


class Diagnosis(NamedTuple):
    """A `Diagnosis` names a mistake in the rule's own words. All that share a `cause` make one episode in a run.

    `cause` is a key of the rule's `advice`, and `series` is the tensor or scalar that shows the mistake best.
    """

    cause: str
    series: Series
    message: str
    since: int
    severity: Severity = "warning"
    explains: tuple[str, ...] = ()
    # The mistake did no lasting harm after all, so its episode becomes `info`, and `message` is added to its own.
    has_passed: bool = False
    # This is the loss of a model that guesses, where the diagnosis rests on it.
    chance: float | None = None


class Flags(NamedTuple):
    """A `Flags` lists the rows that a rule flagged, each with the statistic that shows the fault.

    `expected` is the expected value of that statistic, or NaN if there is none. `cause` is a key of the rule's `advice`
    and `symptoms`; if it is None, the causal order of the rows decides the cause. For a fault that must last before it
    counts, `since` is the step at which the fault began in each row, and `first_values` is the value at that step.
    `remark` is appended to the message if `cause` is given. `severity` replaces the rule's own.
    """

    rows: np.ndarray
    stats: np.ndarray
    expected: np.ndarray
    cause: str | None = None
    since: np.ndarray | None = None
    first_values: np.ndarray | None = None
    remark: str = ""
    severity: Severity | None = None
    diagnosis: Diagnosis | None = None


NOTHING = Flags(np.empty(0, int), np.empty(0, int), np.empty(0))
# Loops that alternate between kinds of batch, such as a GAN's real and fake ones, keep a baseline for each.
MICRO_STEP_BASELINES = 4


def _shared(series: Series) -> Series:
    return series._replace(micro_step=series.micro_step % MICRO_STEP_BASELINES) if series.micro_step else series


def _shared_series(layout: Layout) -> Sequence[Series]:
    has_more = max(filter(None, layout.fields.micro_steps), default=0) >= MICRO_STEP_BASELINES
    return list(map(_shared, layout.series)) if has_more else layout.series


class Baselines:
    """A `Baselines` holds a rule's state per series: one row of `width` numbers each, which starts as zeros.

    Micro steps that are equal modulo `MICRO_STEP_BASELINES` share a row, so the state does not grow with their number.
    """

    def __init__(self, width: int, series: Iterable[Any] = (), table: Any = (), gaps: Any = ()) -> None:
        keys = [Series(*key) for key in series]
        kept = [slot for slot, key in enumerate(keys) if key == _shared(key)]
        self.slot_of = {keys[earlier]: slot for slot, earlier in enumerate(kept)}
        self.table = np.array(table, float).reshape(len(keys), width)[kept]
        # Each series has been left out of this many sentinel or thinned steps since it was last seen.
        self.gaps = np.array(gaps, int)[kept] if len(gaps) else np.zeros(len(kept), int)
        self.slots = lru_cache(maxsize=16)(self._find_slots)

    def _find_slots(self, layout: Layout) -> np.ndarray:
        """Return the row of `table` for each row of `layout`, and add rows for new series."""
        keys = layout.derive(_shared_series)
        slots = np.fromiter(map(self.slot_of.get, keys, repeat(-1)), int, len(keys))
        if len(new := (slots < 0).nonzero()[0]):
            slots[new] = [self.slot_of.setdefault(keys[row], len(self.slot_of)) for row in new.tolist()]
            self.table = np.pad(self.table, ((0, len(self.slot_of) - len(self.table)), (0, 0)))
            self.gaps = np.pad(self.gaps, (0, len(self.slot_of) - len(self.gaps)))
        return slots

    def close_gaps(self, record: StepRecord, counts_thinned: bool) -> np.ndarray:
        """Return for each row of `record` how many steps have just left it out, and count `record` in.

        Without `counts_thinned`, a thinned step leaves out only the series that sentinel steps are known to lack.
        """
        slots = self.slots(record.layout)
        gaps = self.gaps[slots]
        if record.is_thinned and not counts_thinned:
            self.gaps[self.gaps > 0] += 1
        elif record.is_thinned or record.is_sentinel:
            self.gaps += 1
        self.gaps[slots] = 0
        return gaps


class Rule:
    """A `Rule` detects one kind of fault. Its class attributes say how its findings are folded and described."""

    name: ClassVar[str]
    severity: ClassVar[Severity] = "warning"
    is_default: ClassVar[bool] = True
    # The rule has something to check only if a run has rows of at least one of these kinds.
    needs: ClassVar[tuple[str, ...]] = ()
    # Findings with at most this many quiet steps between them form one episode.
    patience: ClassVar[int] = 10
    # If true, the rule's findings have no causes and no consequences among those of other rules.
    stands_alone: ClassVar[bool] = False
    # If true, a rule that stands alone still makes one incident of what several ranks find at the same time.
    is_job_wide: ClassVar[bool] = False
    # Unless this is "never", the rule uses data that no CSV file holds, so a rescan keeps its live findings.
    needs_live: ClassVar[Literal["never", "partly", "wholly"]] = "never"
    # If true, a run can go on with the fault, so past `patience` it explains only the rules that list it in `follows`.
    is_lasting: ClassVar[bool] = False
    # If true, the fault builds up over many steps, so the phase in which it shows does not locate it.
    is_gradual: ClassVar[bool] = False
    # The faults of these rules explain this rule's findings for as long as they go on.
    follows: ClassVar[tuple[str, ...]] = ()
    # If true, the fault is a mistake in the set-up, not in the numbers, so only the rules in `follows` explain it.
    is_mistake: ClassVar[bool] = False
    # If true, an episode stays `info` unless it does harm, and all that stay so make one incident.
    may_pass: ClassVar[bool] = False
    advice: ClassVar[Mapping[str, str]]
    # Each template says what is wrong with a tensor, as a predicate. Its key is a cause, or "" for any cause.
    symptoms: ClassVar[Mapping[str, str]] = {}

    class Args(Settings):
        """A subclass of `Args` declares the arguments that a config can give to the rule."""

    def __init__(self, args: Mapping[str, Any]) -> None:
        self.args: Any = self.Args(**args)

    @classmethod
    def is_harmless(cls, severity: Severity) -> bool:
        """Return whether an episode or an incident of this severity is a fault that may pass, and has done no harm."""
        return cls.may_pass and severity == "info"

    @classmethod
    def symptom(cls, op: str, value: float | None, expected: float | None) -> str:
        """Say what is wrong with a tensor, as the predicate of a sentence. A template in `symptoms` overrides this."""
        if value is None:
            return f"has an unusual {op}"
        usual = "" if expected is None else f", where about {expected:.4g} was expected"
        return f"jumped to {value:.4g}{usual}" if op == "value" else f"has {op} {value:.4g}{usual}"


class RuleMemory(BaseModel):
    """A rule's memory holds what the rule has learnt of the run as a whole, in types that JSON can hold."""

    model_config = ConfigDict(ser_json_inf_nan="constants")
    # Rules set dozens of fields at each step, and pydantic's own method takes ten times as long.
    __setattr__ = object.__setattr__


class StepRule(Rule):
    """A `StepRule` checks one rank's steps in order.

    A rule must keep all that it learns in `baselines` or `memory`, because a checkpoint saves only those two. Increase
    `state_version` whenever their meaning changes.
    """

    state_version: ClassVar[int] = 1
    baseline_width: ClassVar[int] = 1
    # A state that holds checksums of this rank's shards would mislead another rank.
    fits_other_ranks: ClassVar[bool] = True
    # If true, sentinel steps never have the rows that the rule needs.
    needs_full_steps: ClassVar[bool] = False

    class Memory(RuleMemory):
        """A subclass of `Memory` declares the state that the rule keeps for the whole run, not per series."""

    def __init__(self, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        self.baselines = Baselines(self.baseline_width)
        self.memory: Any = self.Memory()

    def state_dict(self) -> dict[str, Any]:
        """Return the state in plain types, so that a checkpoint that holds it loads with `weights_only=True`."""
        series, memory = list(map(list, self.baselines.slot_of)), json.loads(self.memory.model_dump_json())
        table = self.baselines.table.tolist()
        gaps = {"gaps": self.baselines.gaps.tolist()} if self.baselines.gaps.any() else {}
        return {"version": self.state_version, "series": series, "table": table, "memory": memory, **gaps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a saved state. If the state does not fit, raise an exception and change nothing."""
        # The first release saved the baselines alone.
        if state.get("version", 1) != self.state_version:
            raise ValueError("another version")
        baselines = Baselines(self.baseline_width, state["series"], state["table"], state.get("gaps", ()))
        self.baselines, self.memory = baselines, self.Memory(**state.get("memory", {}))

    def subject(self, record: StepRecord) -> StepRecord | None:
        """Return the record to check in this step, or None to skip the step.

        A rule about missing tensors overrides this method to build a record of its own.
        """
        return record

    def skips_sentinel_steps(self) -> bool:
        """Return whether a sentinel step could show the rule nothing now, not even that its fault has ended."""
        return self.needs_full_steps

    def is_suspicious(self, record: StepRecord) -> bool:
        """Return whether the steps after `record` should be full. Under a budget, this is asked after each step."""
        return False

    def note_checkpoint(self, record: StepRecord) -> None:
        """Learn the weights and the optimizer's state that a checkpoint holds, if steps need not have shown them."""

    def last_subject(self, step: int, evidence: Evidence) -> StepRecord | None:
        """Return a record to check once the run has ended with `step`, or None. `evidence` is of what came after it."""
        return None

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        """Flag the faulty rows among those that `usable` marks, and learn from the other usable rows."""
        raise NotImplementedError


def usable_rows(record: StepRecord) -> np.ndarray:
    """Mark the rows that rules may check, which are those of the model.

    If a loss scaler skipped the step, the gradients and what derives from them are left out, because they overflow by
    design. They are kept once the scale has fallen to 1 or less.
    """
    usable = record.layout.derive(_of_the_model)
    scale = record.scalar(records.LOSS_SCALE)
    if record.scalar(records.SKIPPED) and (scale is None or scale > 1):
        return usable & ~record.layout.derive(_overflowed_rows)
    return usable


def _of_the_model(layout: Layout) -> np.ndarray:
    # Collectives are left out because they carry padding, overflow flags and other data of an engine's own.
    return layout.where(lambda kind: kind.is_of_model)


def floating_rows(layout: Layout) -> np.ndarray:
    """Mark the rows whose dtype is neither integer nor bool. The magnitude of token ids and masks means nothing."""
    return records.each(lambda dtype: "int" not in dtype and "bool" not in dtype, layout.dtypes)


def _overflowed_rows(layout: Layout) -> np.ndarray:
    non_finite = layout.where(lambda kind: kind.is_gradient or kind.follows_gradients)
    non_finite[[row for name, row in layout.scalar_rows.items() if name in records.NORMS]] = True
    return non_finite
