"""Reads weight gradients: before reduction, after it for `grad_norm`, and as the optimizer consumes them."""

from collections.abc import Iterable
from itertools import repeat
from types import MethodType
from typing import Any

import torch

from trainmon import records
from trainmon.collect.clock import Backward, Clock, Collector
from trainmon.collect.draft import NORM_PART, Draft, Sheet, moments
from trainmon.collect.ledger import Ledger
from trainmon.collect.roster import Roster, Weight
from trainmon.engines.autograd import AccumulationHook, in_backward
from trainmon.engines.distributed import has_peers, is_distributed
from trainmon.engines.scaler import scale_left_in_gradients
from trainmon.stats.table import Readings, StatTable

# table, row, moment, shape, dtype
_Reading = tuple[StatTable, int, int, Any, Any]


class GradientCollector(Collector):
    """Any backward may be the step's last, and clipping may follow it unannounced, so each one is read.

    An optimizer's attempt keeps the latest reading of each of its parameters.
    """

    part = "gradients"

    def __init__(self, clock: Clock, roster: Roster, ledger: Ledger, facts: dict[str, Any]) -> None:
        self._clock = clock
        self._roster = roster
        self._ledger = ledger
        self._facts = facts
        self._is_wanted = "gradients" in clock.config.collect
        self._accumulated = clock.faults.guard(self.part, self._on_accumulated)
        self._hooks: dict[Weight, AccumulationHook] = {}
        self._has_hooks_on = True
        self._touched: dict[Weight, int] = {}
        self._unreduced: dict[Weight, _Reading] = {}
        self._for_norm: dict[Weight, _Reading] = {}
        self._consumed: dict[torch.optim.Optimizer, list[Sheet]] = {}
        self._settled: set[Weight] = set()
        self._micro_steps_reduced: list[bool] = []
        self._last_reduced: list[Sheet] = []
        self._is_norm_partial = False
        self.begin_step()

    def begin_step(self) -> None:
        # A reducer may divide or overwrite a gradient right after its hook, so with one about, the hook reads it.
        self._reads_in_hook = self._is_wanted and is_distributed()
        for weight in self._hooks.keys() - self._roster.weights:
            self._hooks.pop(weight).remove()
        for weight in self._roster.weights:
            hook = self._hooks.get(weight)
            if hook is None or not hook.is_in_place():
                if hook is not None:
                    self._hooks.pop(weight).remove()
                if AccumulationHook.fits(weight.parameter):
                    self._hooks[weight] = AccumulationHook(weight.parameter, MethodType(self._accumulated, weight))

    def set_observing(self, is_observing: bool) -> None:
        if is_observing != self._has_hooks_on:
            self._has_hooks_on = is_observing
            for hook in self._hooks.values():
                hook.set_active(is_observing)

    def _on_accumulated(self, weight: Weight, parameter: torch.Tensor) -> None:
        if not self._clock.observing:
            return
        backward = self._clock.backward()
        backward.reached_weights = True
        backward.stages.add(weight.stage)
        self._touched[weight] = moment = next(moments)
        if self._reads_in_hook and (gradient := parameter.grad) is not None:
            table = self._clock.draft.table
            row = table.read(gradient, backward.scale)
            self._unreduced[weight] = table, row, moment, gradient.shape, gradient.dtype

    def end_backward(self, backward: Backward) -> None:
        touched, self._touched = self._touched, {}
        if self._is_wanted and not self._reads_in_hook:
            # A gradient that this backward left alone still goes to the optimizer, and may have been zeroed since.
            waiting = [weight for weight in self._roster.weights if weight not in self._settled]
            self._unreduced.update(self._read({**dict(zip(waiting, moments, strict=False)), **touched}, backward))
        # After an earlier reduction every rank holds any rank's NaN; only what they handed to that one tells whose.
        self._clock.draft.sheets += self._last_reduced
        self._last_reduced = []
        if self._ledger.ddp_reduces and self._is_wanted:
            self._last_reduced = self._sheets(records.GRAD_UNREDUCED_EARLIER, self._unreduced, touched)
            for sheet in self._last_reduced:
                sheet.micro_step = self._clock.draft.micro_steps[min(backward.stages)]

    def end_reduction(self, backward: Backward) -> None:
        self._ledger.end_backward()
        if not self._is_wanted:
            return
        self._micro_steps_reduced.append(bool(self._ledger.ddp_reduces))
        if self._ledger.ddp_reduces:
            self._for_norm = self._read(dict(zip(self._roster.weights, moments, strict=False)), backward)
        else:
            self._for_norm = {} if has_peers() else self._unreduced

    def _read(self, moment_of: dict[Weight, int], backward: Backward) -> dict[Weight, _Reading]:
        table = self._clock.draft.table
        gradients = _gradients_of(moment_of)
        rows, shapes, dtypes = table.read_many(list(gradients.values()), backward.scale)
        return dict(
            zip(gradients, zip(repeat(table), rows, map(moment_of.__getitem__, gradients), shapes, dtypes), strict=True)
        )

    def consume_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._is_wanted:
            return
        draft = self._clock.draft
        # Of a closure that runs many times, the last run stands.
        for sheet in self._consumed.get(optimizer, ()):
            sheet.keep([])
        gradients = _gradients_of(self._roster.weights_of(optimizer))
        weights = list(gradients)
        if in_backward():  # the optimizer steps from a gradient hook, and frees the gradient before ours runs
            self._unreduced.update(self._read(dict(zip(weights, moments, strict=False)), self._clock.backward()))
            self._for_norm = {} if has_peers() else self._unreduced
        sheets = self._sheets_of(weights)
        self._settled.update(weights)
        self._last_reduced = []
        targets = [weight for weight in weights if weight.is_target]
        reduced = Sheet(draft.table)
        readings = draft.table.read_many([gradients[weight] for weight in targets], scale_left_in_gradients(optimizer))
        reduced.add_many([weight.series[records.GRAD_REDUCED] for weight in targets], readings)
        self._consumed[optimizer] = [*sheets, reduced]
        draft.sheets += self._consumed[optimizer]
        if weights and not self._for_norm and self._clock.is_kept:
            self._explain_missing()
            self._is_norm_partial = True

    def _explain_missing(self) -> None:
        if self._unreduced:
            self._clock.faults.not_observed("DDP did not reduce the gradients, so their sum is unknown", "grad_norm")
        else:
            self._clock.faults.not_observed("no backward filled the gradients", records.GRAD_UNREDUCED, "grad_norm")

    def _sheets_of(self, weights: list[Weight]) -> list[Sheet]:
        return self._sheets(records.GRAD_UNREDUCED, self._unreduced, weights) + self._sheets(
            NORM_PART, self._for_norm, weights
        )

    @staticmethod
    def _sheets(kind: str, readings: dict[Weight, _Reading], weights: Iterable[Weight]) -> list[Sheet]:
        chosen = [weight for weight in weights if weight in readings and (weight.is_target or kind == NORM_PART)]
        if not chosen:
            return []
        tables, rows, when, shapes, dtypes = zip(*map(readings.__getitem__, chosen), strict=True)
        sheets = [Sheet(table) for table in dict.fromkeys(tables)]
        for sheet in sheets:
            sheet.add_many([weight.series[kind] for weight in chosen], Readings(rows, shapes, dtypes), when)
            if len(sheets) > 1:
                sheet.keep([table is sheet.table for table in tables])
        return sheets

    def unconsumed(self) -> list[Sheet]:
        """The readings of parameters that no optimizer has taken in this step."""
        rest = [weight for weight in self._unreduced if weight not in self._settled]
        return self._sheets(records.GRAD_UNREDUCED, self._unreduced, rest) if self._settled else self._sheets_of(rest)

    def split_step(self, draft: Draft) -> None:
        if self._is_norm_partial:
            self._is_norm_partial = False
            draft.drop(NORM_PART)
        del self._micro_steps_reduced[:-1]
        self._consumed.clear()
        self._settled.clear()

    def end_step(self, draft: Draft, is_last: bool) -> None:
        draft.sheets += self.unconsumed()
        if self._micro_steps_reduced:
            self._facts["grad_unreduced_covers"] = (
                "the micro steps since the previous reduction, added to its result"
                if any(self._micro_steps_reduced[:-1])
                else "all micro steps"
            )
        self._touched, self._unreduced, self._for_norm = {}, {}, {}
        self._micro_steps_reduced, self._last_reduced = [], []
        self.split_step(draft)

    def detach(self) -> None:
        for handle in self._hooks.values():
            handle.remove()
        self._hooks.clear()


def _gradients_of(weights: Iterable[Weight]) -> dict[Weight, torch.Tensor]:
    return {weight: gradient for weight in weights if (gradient := weight.parameter.grad) is not None}
