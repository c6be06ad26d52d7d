"""Reads weight gradients: before reduction, after it for `grad_norm`, and as the optimizer consumes them."""

from collections.abc import Iterable
from itertools import repeat
from types import MethodType
from typing import Any

import torch

from trainmon import records
from trainmon.collect import pieces
from trainmon.collect.clock import Backward, Clock, Collector
from trainmon.collect.draft import NORM_PART, NORM_SHARE, Draft, Sheet, moments
from trainmon.collect.gradient_hooks import GradientHooks
from trainmon.collect.ledger import Ledger
from trainmon.collect.roster import Roster, Weight
from trainmon.collect.spread import Spread
from trainmon.engines.autograd import in_backward, shape_of
from trainmon.engines.distributed import has_peers, is_distributed
from trainmon.engines.engine import Driver, Stepper
from trainmon.engines.holding import Readable
from trainmon.engines.placement import Placement
from trainmon.engines.scaler import scale_left_in_gradients
from trainmon.stats.kernel import Scale
from trainmon.stats.table import Readings, StatTable

# table, row, moment, shape, dtype, placement
_Reading = tuple[StatTable, int, int, Any, Any, Placement | None]


class GradientCollector(Collector):
    """Any backward may be the step's last, and clipping may follow it unannounced, so each one is read.

    An optimizer's attempt keeps the latest reading of each of its parameters.
    """

    part = "gradients"

    def __init__(self, clock: Clock, roster: Roster, ledger: Ledger, spread: Spread, facts: dict[str, Any]) -> None:
        self._clock = clock
        self._roster = roster
        self._stack = roster.stack
        self._ledger = ledger
        self._spread = spread
        self._facts = facts
        self._per_micro_step = "micro_gradients" in clock.config.collect
        self._is_wanted = "gradients" in clock.config.collect or self._per_micro_step
        self._micro_step_of: dict[Weight, int] = {}
        self._handed_over: set[Weight] = set()
        accumulated = clock.faults.guard(self.part, self._on_accumulated)
        self._hooks = GradientHooks(lambda weight: MethodType(accumulated, weight))
        self._touched: dict[Weight, int] = {}
        self._touched_earlier: dict[Weight, int] = {}
        self._unreduced: dict[Weight, _Reading] = {}
        self._for_norm: dict[Weight, _Reading] = {}
        self._has_norm = False
        self._scale: Scale = None
        self._consumed: dict[tuple[object, ...], list[Sheet]] = {}
        self._settled: set[Weight] = set()
        self._micro_steps_reduced: list[bool] = []
        self._last_reduced: list[Sheet] = []
        self._is_norm_partial = False
        self.begin_step()

    def begin_step(self) -> None:
        weights = self._roster.weights
        self._hooks.follow(weights)
        self._read_in_hook: set[Weight] = set()
        self._read_after_backward = weights
        self._read_at_handover: list[Weight] = []
        # A reducer may divide or overwrite a gradient right after its hook.
        if self._is_wanted and is_distributed():
            when = {weight: weight.holding.readable() for weight in weights}
            self._read_in_hook = {weight for weight in weights if when[weight] is Readable.IN_HOOK}
            self._read_after_backward = [weight for weight in weights if when[weight] is Readable.AFTER_BACKWARD]
            self._read_at_handover = [weight for weight in weights if when[weight] is Readable.AT_HANDOVER]
        self._has_shards = has_peers() and any(weight.holding.is_split for weight in weights)

    @property
    def _is_norm_shared(self) -> bool:
        return self._has_shards or len(self._stack.topology.pp_ranks) > 1

    def set_observing(self, is_observing: bool) -> None:
        self._hooks.set_active(is_observing)

    def begin_backward(self) -> None:
        self._hooks.catch_up()

    def _on_accumulated(self, weight: Weight, leaf: torch.Tensor) -> None:
        if not self._clock.observing:
            return
        backward = self._clock.backward()
        backward.reached_weights = True
        backward.stages.add(weight.stage)
        self._touched[weight] = moment = next(moments)
        if weight in self._read_in_hook and (piece := weight.holding.local_gradient()) is not None:
            table, (gradient, placed) = self._clock.draft.table, piece
            row = table.read(gradient, backward.scale)
            self._unreduced[weight] = table, row, moment, shape_of(gradient), gradient.dtype, placed

    def end_backward(self, backward: Backward) -> None:
        touched, self._touched, self._scale = self._touched, {}, backward.scale
        backward.weights = touched
        self._touched_earlier = {**self._touched_earlier, **touched} if self._touched_earlier else touched
        if not self._is_wanted:
            return
        # A gradient that this backward left alone still goes to the optimizer, and may have been zeroed since.
        waiting = [weight for weight in self._read_after_backward if weight not in self._settled or weight in touched]
        self._unreduced.update(self._read(waiting, pieces.LOCAL_GRADIENT, touched))
        if self._per_micro_step:
            self._add_sums_so_far(touched)
        # After an earlier reduction every rank holds any rank's NaN; only what they handed to that one tells whose.
        self._clock.draft.sheets += self._last_reduced
        self._last_reduced = []
        self._micro_steps_reduced.append(self._ledger.ddp_reduces or self._stack.is_reducing())
        if self._micro_steps_reduced[-1]:
            self._last_reduced = self._sheets(records.GRAD_UNREDUCED_EARLIER, self._unreduced, _targets(touched))
            for sheet in self._last_reduced:
                sheet.micro_step = self._clock.draft.micro_steps[min(backward.stages)]

    def _add_sums_so_far(self, touched: dict[Weight, int]) -> None:
        unread = [weight for weight in self._read_at_handover if weight not in self._handed_over]
        self._unreduced.update(self._read(unread, pieces.LOCAL_GRADIENT, touched))
        self._handed_over.clear()
        self._micro_step_of.update({weight: self._clock.draft.micro_steps[weight.stage] for weight in touched})
        self._clock.draft.sheets += self._unreduced_sheets(list(touched))

    def before_handover(self, parameters: Iterable[torch.Tensor]) -> None:
        if self._is_wanted:
            self._scale = self._clock.backward().scale if in_backward() else self._scale
            weights = self._roster.weights_in(parameters)
            self._handed_over.update(weights if self._per_micro_step else ())
            self._unreduced.update(self._read(weights, pieces.LOCAL_GRADIENT, self._touched_earlier | self._touched))

    def end_reduction(self, backward: Backward) -> None:
        self._ledger.end_backward()
        if not self._is_wanted or self._stack.reduces_late:
            return
        if self._micro_steps_reduced[-1]:
            self.after_late_reduction(self._roster.weights)
        else:
            self._take_as_final()

    def _take_as_final(self) -> None:
        self._has_norm = not has_peers() or (self._stack.needs_no_reduction and not self._spread.has_ddp)
        self._for_norm = self._unreduced if self._has_norm else {}

    def after_late_reduction(self, weights: list[Weight]) -> None:
        if self._is_wanted and self._unreduced:
            self._has_norm = True
            self._for_norm = {**self._for_norm, **self._read(weights, pieces.REDUCED_GRADIENT)}

    def _read(
        self, weights: Iterable[Weight], fetch: pieces.Fetch, moment_of: dict[Weight, int] | None = None
    ) -> dict[Weight, _Reading]:
        table, found = self._clock.draft.table, pieces.pieces_of(weights, fetch)
        rows, shapes, dtypes = table.read_many(pieces.tensors_of(found), self._scale)
        when = map((moment_of or {}).get, found, moments)
        placements = [placed for _, placed in found.values()]
        return dict(zip(found, zip(repeat(table), rows, when, shapes, dtypes, placements), strict=True))

    def consume_gradients(self, optimizer: Stepper) -> None:
        if not self._is_wanted:
            return
        held = self._roster.weights_of(optimizer)
        # Of a closure that runs many times, the last run stands. An engine may step one group at a time.
        key = optimizer, *held[:1]
        for sheet in self._consumed.get(key, ()):
            sheet.keep([])
        gradients = pieces.pieces_of(held, pieces.CONSUMED_GRADIENT)
        if in_backward():  # the optimizer steps from a gradient hook, and frees the gradient before ours runs
            self._scale = self._clock.backward().scale
            self._unreduced.update(self._read(gradients, pieces.LOCAL_GRADIENT))
            self._take_as_final()
        reduced = Sheet(self._clock.draft.table)
        self._consumed[key] = [*self._settle(list(gradients)), reduced]
        kept = {weight: piece for weight, piece in gradients.items() if weight.is_target}
        if has_peers():
            kept = {weight: piece for weight, piece in kept.items() if self._is_recorded(weight, piece[1])}
        pieces.add_pieces(reduced, self._spread, records.GRAD_REDUCED, kept, scale_left_in_gradients(optimizer))
        self._clock.draft.sheets += self._consumed[key]

    def _is_recorded(self, weight: Weight, placed: Placement | None) -> bool:
        return weight.is_target and not self._spread.is_duplicate(placed)

    def skip_update(self, optimizer: Driver) -> None:
        """The engine has cleared the gradients by now, so the reading from before its step stands."""
        weights = [weight for weight in self._roster.weights_of(optimizer) if weight in self._for_norm]
        kept = [weight for weight in weights if self._is_recorded(weight, self._for_norm[weight][-1])]
        self._note(records.GRAD_REDUCED, self._for_norm, kept)
        self._clock.draft.sheets += self._settle(weights) + self._sheets(records.GRAD_REDUCED, self._for_norm, kept)

    def _settle(self, weights: list[Weight]) -> list[Sheet]:
        self._settled.update(weights)
        self._last_reduced = []
        if weights and not self._has_norm and self._clock.is_kept:
            self._is_norm_partial = True
            if self._unreduced:
                self._clock.faults.not_observed(_NO_REDUCTION, records.GRAD_NORM)
            else:
                self._clock.faults.not_observed(_NO_BACKWARD, records.GRAD_UNREDUCED, records.GRAD_NORM)
        return self._unreduced_sheets(weights) + self._norm_sheets(weights)

    def _unreduced_sheets(self, weights: list[Weight]) -> list[Sheet]:
        self._note(records.GRAD_UNREDUCED, self._unreduced, targets := _targets(weights))
        sheets = self._sheets(records.GRAD_UNREDUCED, self._unreduced, targets)
        if self._per_micro_step:
            latest = {weight.series[records.GRAD_UNREDUCED]: self._micro_step_of.get(weight, 0) for weight in targets}
            for sheet in sheets:
                sheet.series = [series._replace(micro_step=latest[series]) for series in sheet.series]
        return sheets

    def _norm_sheets(self, weights: list[Weight]) -> list[Sheet]:
        if not self._is_norm_shared:
            return self._sheets(NORM_PART, self._for_norm, weights)
        placed = {weight: self._for_norm[weight][-1] for weight in weights if weight in self._for_norm}
        if any(one is not None and (one.partial or one.is_own) for one in placed.values()):
            self._is_norm_partial = True
            self._clock.faults.not_observed(_NOT_SHARDS, records.GRAD_NORM)
        counted = [weight for weight in placed if not self._spread.is_counted_elsewhere(placed[weight])]
        return self._sheets(NORM_SHARE, self._for_norm, counted)

    def _note(self, kind: str, readings: dict[Weight, _Reading], weights: list[Weight]) -> None:
        if has_peers():
            self._spread.note(kind, {weight: readings[weight] for weight in weights if weight in readings})

    @staticmethod
    def _sheets(kind: str, readings: dict[Weight, _Reading], weights: Iterable[Weight]) -> list[Sheet]:
        chosen = [weight for weight in weights if weight in readings]
        if not chosen:
            return []
        tables, rows, when, shapes, dtypes, _ = zip(*map(readings.__getitem__, chosen), strict=True)
        sheets = [Sheet(table) for table in dict.fromkeys(tables)]
        for sheet in sheets:
            sheet.add_many([weight.series[kind] for weight in chosen], Readings(rows, shapes, dtypes), when)
            if len(sheets) > 1:
                sheet.keep([table is sheet.table for table in tables])
        return sheets

    def unconsumed(self) -> list[Sheet]:
        """The readings of parameters that no optimizer has taken on this rank in this step."""
        rest = [weight for weight in self._unreduced if weight not in self._settled]
        return self._unreduced_sheets(rest) + ([] if self._settled else self._norm_sheets(rest))

    def split_step(self, draft: Draft) -> None:
        if self._is_norm_partial:
            self._is_norm_partial = False
            draft.drop(NORM_PART, NORM_SHARE)
        elif self._has_norm and self._is_norm_shared:
            draft.new_sheet().add_scalar("", 0.0, NORM_SHARE)  # the reader needs a part from every rank
        del self._micro_steps_reduced[:-1]
        self._consumed.clear()
        self._settled.clear()

    def end_step(self, draft: Draft, is_last: bool) -> None:
        draft.sheets += self.unconsumed()
        if self._micro_steps_reduced:
            since = "the micro steps since the previous reduction" + ", added to its result" * self._spread.has_ddp
            self._facts["grad_unreduced_covers"] = since if any(self._micro_steps_reduced[:-1]) else "all micro steps"
        self._touched, self._touched_earlier, self._unreduced, self._for_norm = {}, {}, {}, {}
        self._micro_steps_reduced, self._last_reduced, self._micro_step_of = [], [], {}
        self._handed_over.clear()
        self.split_step(draft)
        self._has_norm = False

    def detach(self) -> None:
        self._hooks.follow([])


_NO_REDUCTION = "no known engine reduced the gradients, so their sum is unknown"
_NO_BACKWARD = "no backward filled the gradients"
_NOT_SHARDS = "some gradients are partial sums or experts', so the ranks' parts do not add up to it"


def _targets(weights: Iterable[Weight]) -> list[Weight]:
    return [weight for weight in weights if weight.is_target]
