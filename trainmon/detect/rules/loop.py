"""This module defines the rules about mistakes in the training loop.

They are `not_in_optimizer`, `no_gradient` and `stale_gradient`.
"""

from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from trainmon.detect.rule import Flags, RuleMemory, StepRule
from trainmon.schema import kinds, records
from trainmon.schema.loop import Key, LoopReport, MissingGradStreak
from trainmon.schema.names import sharding_key
from trainmon.schema.records import Layout, Series, StepRecord, split_slot
from trainmon.schema.validation import Positive, Settings


class Suspects(NamedTuple):
    """A `Suspects` lists the parameters that a loop rule flags in one step, all for the same `cause`.

    `since` gives the step at which each parameter's fault began, and `norms` gives its gradient norm, if known.
    """

    cause: str
    since: Mapping[Key, int]
    norms: Mapping[Key, float]


class LoopRule(StepRule):
    """A `LoopRule` checks what the training loop did with each parameter.

    A faulty parameter may have no row in the step, so the rule builds a record of its suspects and flags every unmuted
    row of that record.
    """

    needs = (kinds.GRAD_UNREDUCED, kinds.GRAD_REDUCED)
    needs_live = "wholly"
    is_lasting = is_mistake = needs_full_steps = True
    fits_other_ranks = False

    class Memory(RuleMemory):
        """The memory keeps each suspect's first checksum, under `<stage>:<name>`, and which weights changed."""

        checksums: dict[str, float] = Field(default_factory=dict)
        changed: set[Key] = Field(default_factory=set)

    def suspects(self, record: StepRecord, loop: LoopReport) -> Suspects | None:
        """Return the parameters to flag in this step, or None."""
        raise NotImplementedError

    def subject(self, record: StepRecord) -> StepRecord | None:
        found = record.loop and self.suspects(record, record.loop)
        if not found or not found.since:
            return None
        self._found, count = found, len(found.since)
        layout = records.shared_layout(tuple(Series(kinds.GRAD_UNREDUCED, *key) for key in found.since), ("",) * count)
        values, present = np.zeros((count, len(records.STATS))), np.zeros((count, len(records.STATS)), bool)
        values[:, records.NORM] = [found.norms.get(key, 0.0) for key in found.since]
        present[:, records.NORM] = [key in found.norms for key in found.since]
        return StepRecord(record.step, layout, values, present, [None] * count, np.arange(count))

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        rows, since = np.flatnonzero(usable), np.array(list(self._found.since.values()))
        nothing = np.full(len(rows), np.nan)
        return Flags(rows, np.full(len(rows), records.NORM), nothing, self._found.cause, since[rows])

    def unchanged(self, record: StepRecord, keys: Iterable[Key]) -> list[Key]:
        """Return the `keys` whose weights have not changed since they were first suspected.

        A weight that changes is updated by other means, such as a moving average, and is not at fault.
        """
        rows, kept = record.layout.derive(_weight_rows), []
        for key in (key for key in keys if key not in self.memory.changed):
            checksum = record.values[rows[key], records.CHECKSUM] if key in rows else 0.0
            if self.memory.checksums.setdefault(sharding_key(key[1], key[0]), checksum) == checksum:
                kept.append(key)
            else:
                self.memory.changed.add(key)
        return kept

    def forget_all_but(self, keys: Mapping[Key, object]) -> None:
        """Drop the stored checksums of the parameters that are not in `keys`."""
        for gone in self.memory.checksums.keys() - {sharding_key(stage, name) for name, stage in keys}:
            del self.memory.checksums[gone]


def _weight_rows(layout: Layout) -> dict[Key, int]:
    return layout.rows_by_key(kinds.PARAM_ORIGIN)


class NotInOptimizer(LoopRule):
    """`NotInOptimizer` flags a parameter that gets gradients but is in no optimizer."""

    name = "not_in_optimizer"
    symptoms: ClassVar = {"": "is computed at every step, but no optimizer holds that parameter, so it never changes"}
    advice: ClassVar = {
        "": "Build the optimizer after the model is final, or add the parameter with add_param_group. If it is meant "
        "to stay as it is, set requires_grad=False."
    }

    def is_suspicious(self, record: StepRecord) -> bool:
        return bool(record.loop and record.loop.unheld)

    def suspects(self, record: StepRecord, loop: LoopReport) -> Suspects | None:
        self.forget_all_but(loop.unheld)
        if not loop.unheld:
            return None
        keys = [key for key in self.unchanged(record, loop.unheld) if record.step >= loop.unheld[key] + 2]
        return Suspects("", {key: loop.unheld[key] for key in keys}, {})


class NoGradient(LoopRule):
    """`NoGradient` flags a trainable parameter that is in an optimizer but gets no gradient."""

    name = "no_gradient"
    follows = ("not_in_optimizer", "router_collapse")
    symptoms: ClassVar = {
        "cut": "is never computed, though its module runs and an optimizer holds the parameter",
        "unused": "is never computed, though an optimizer holds the parameter",
    }
    advice: ClassVar = {
        "cut": "Follow this module's output towards the loss, and look for a detach(), .data, .item(), no_grad or a "
        "new tensor made from it. A reentrant checkpoint whose inputs need no grad does the same: pass "
        "use_reentrant=False. If it is meant to stay as it is, set requires_grad=False.",
        "unused": "Check that the forward uses it, and not a copy or a replacement. If it is meant to stay as it is, "
        "set requires_grad=False.",
    }

    class Args(Settings):
        """`steps` is the shortest streak without a gradient that is flagged. Doubtful cases need a multiple of it."""

        steps: Positive = 10

    def is_suspicious(self, record: StepRecord) -> bool:
        """Return whether full steps, which count the calls of all modules, could lead to a finding."""
        streaks = record.loop.missing_grads.items() if record.loop else ()
        # An expert or a dropped layer often misses a step or two.
        doubtful = (one for key, one in streaks if one.steps > 2 and key not in self.memory.changed)
        return any(
            not one.is_alternative
            and (one.is_in_leaf or not one.has_had_gradient)
            and (one.calls or one.steps <= self.args.steps)
            for one in doubtful
        )

    def suspects(self, record: StepRecord, loop: LoopReport) -> Suspects | None:
        self.forget_all_but(loop.missing_grads)
        if not loop.missing_grads:
            return None
        consumed = record.layout.rows_by_kind.get(kinds.GRAD_REDUCED, np.empty(0, int))
        # Momentum and weight decay go on changing a weight whose gradient was left at zero.
        zeroed = {record.layout.series[row][1:3] for row in consumed[record.values[consumed, records.NORM] == 0]}
        cut = zeroed.union(self.unchanged(record, (key for key in loop.missing_grads if key not in zeroed)))
        missing = {
            key: streak for key, streak in loop.missing_grads.items() if key in cut and self._is_too_long(streak)
        }
        called = {key: streak.since for key, streak in missing.items() if streak.calls}
        return (
            Suspects("cut", called, {})
            if called
            else Suspects("unused", {key: missing[key].since for key in missing}, {})
        )

    def _is_too_long(self, streak: MissingGradStreak) -> bool:
        """Return whether to flag `streak`. The less certain it is that the parameter was used, the longer the wait."""
        if streak.is_alternative:
            return False
        if streak.has_had_gradient:
            return streak.is_in_leaf and streak.calls >= 2 * self.args.steps
        return streak.calls >= (1 if streak.is_in_leaf else 5) * self.args.steps or streak.steps >= 20 * self.args.steps


class StaleGradient(LoopRule):
    """`StaleGradient` flags gradients that show a missing or misplaced `zero_grad()`."""

    name = "stale_gradient"
    # This fault corrupts every update, so it may explain any other fault while it goes on.
    is_lasting = False
    symptoms: ClassVar = {
        "carried": "still held what the last step had used, with norm {value:.4g}, when this step's was added to it",
        "cleared": "was cleared between the backward and the optimizer's step, which so had nothing to use",
        "discarded": "is cleared after each micro step, so the optimizer gets only the last one's",
    }
    advice: ClassVar = {
        "carried": "Call optimizer.zero_grad() once per step. With model.zero_grad(), check that the model holds all "
        "of the optimizer's parameters. With a closure, call it inside the closure.",
        "cleared": "Call zero_grad() before the backward or after the step, not between them.",
        "discarded": "Move zero_grad() out of the accumulation loop.",
    }

    class Memory(RuleMemory):
        """`last` holds the current cause and its first step, since a loop may clear gradients once to skip a batch."""

        last: tuple[str, int] = "", 0

    def skips_sentinel_steps(self) -> bool:
        return bool(self.memory.last[0])

    def is_suspicious(self, record: StepRecord) -> bool:
        return bool(self.memory.last[0] or (record.loop and (record.loop.cleared or record.loop.discarded)))

    def suspects(self, record: StepRecord, loop: LoopReport) -> Suspects | None:
        if carried := {key: norm for key, norm in loop.carried.items() if 0 < norm < np.inf}:
            return Suspects("carried", dict.fromkeys(carried, record.step), carried)
        if record.is_sentinel:
            return None
        cause, keys = "cleared", loop.cleared or _zeroed(record)
        if not keys and loop.discarded and _has_several_batches(record):
            cause, keys = "discarded", loop.discarded
        if not keys or record.scalar(records.SKIPPED):
            self.memory.last = "", 0
            return None
        if self.memory.last[0] != cause:
            self.memory.last = cause, record.step
            return None
        return Suspects(cause, dict.fromkeys(keys, self.memory.last[1]), {})


def _zeroed(record: StepRecord) -> list[Key]:
    """Return the parameters that had nonzero local gradients, if the optimizer then got nothing but zeros."""
    consumed, local = record.layout.derive(_gradient_rows)
    if record.values[consumed, records.NORM].any():
        return []
    is_same_piece = record.values[local, records.NUMEL] == record.values[consumed, records.NUMEL]
    rows = local[(local >= 0) & is_same_piece & (record.values[local, records.NORM] > 0)]
    return [record.layout.series[row][1:3] for row in rows[np.argsort(record.seq[rows])].tolist()]


def _gradient_rows(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    consumed = np.flatnonzero(layout.mask(kinds.GRAD_REDUCED))
    return consumed, layout.rows_like(consumed, kinds.GRAD_UNREDUCED)


def _has_several_batches(record: StepRecord) -> bool:
    """Return whether the model got different inputs in this step, none of which has a gradient.

    Sharpness-aware minimisation, gradient surgery and adversarial attacks on the input also clear gradients between
    backward passes, and must not be taken for broken gradient accumulation.
    """
    batches: dict[str, set[float]] = {}
    for row, series in enumerate(record.layout.series):
        if series.kind in (kinds.ACTV, kinds.ACTV_GRAD) and split_slot(series.name) == ("", "input"):
            if series.kind == kinds.ACTV_GRAD:
                return False
            if not series.call:
                batches.setdefault(series.name, set()).add(record.values[row, records.NORM])
    return any(len(norms) > 1 for norms in batches.values())
