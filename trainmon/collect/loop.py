"""Follows what the loop does with each parameter: who holds it, whether it gets a gradient, and who clears that."""

from collections.abc import Iterable, Mapping

import torch
from torch.optim import Optimizer

from trainmon.collect.clock import Backward, Clock, Collector
from trainmon.collect.draft import Draft
from trainmon.collect.droughts import Droughts
from trainmon.collect.ledger import Ledger
from trainmon.collect.leftovers import Leftovers
from trainmon.collect.roster import Roster, Weight
from trainmon.engines.autograd import leaf_just_accumulated
from trainmon.engines.engine import Stepper, groups_of, living_optimizers
from trainmon.engines.holding import Holding
from trainmon.loop_facts import Groups, Key, LoopFacts


class LoopCollector(Collector):
    """A sound loop costs it a few set operations per step, and no read of a tensor."""

    part = "the checks of the loop"

    def __init__(self, clock: Clock, roster: Roster, ledger: Ledger) -> None:
        self._clock = clock
        self._roster = roster
        self._ledger = ledger
        self._optimizers = roster.stack.optimizers
        self._droughts = Droughts(roster)
        self._indexed: tuple[object, list[Stepper]] = None, []
        self._unheld: dict[Weight, int] = {}
        self._held_elsewhere: set[Weight] = set()
        self._leftovers = Leftovers()
        self._has_rival: bool | None = None
        self._reset()

    def _reset(self) -> None:
        self._touched: Mapping[Weight, object] = {}
        self._stepped: list[Stepper] = []
        self._cleared: list[Weight] = []
        self._backwards = self._discards = 0
        self._ledger.calls.clear()

    def set_observing(self, is_observing: bool) -> None:
        if not is_observing:
            self._leftovers.lose_track()

    def begin_backward(self) -> None:
        # Where a parameter's hook is the backward's first, its gradient is already the new one.
        fresh = leaf_just_accumulated()
        self._leftovers.look(self._clock.draft.table, fresh)
        if self._touched and not self._stepped:
            self._discards += all(_is_cleared(weight) for weight in self._touched if weight.parameter is not fresh)

    def end_reduction(self, backward: Backward) -> None:
        self._touched = {**self._touched, **backward.weights} if self._touched else backward.weights
        self._backwards += 1
        self._leftovers.note_versions()

    def after_update(self, optimizer: Stepper) -> None:
        self._stepped.append(optimizer)
        if isinstance(optimizer, Optimizer):  # an engine clears gradients itself
            self._clock.draft.sheets += self._leftovers.settle(self._roster.weights_of(optimizer))

    def consume_gradients(self, optimizer: Stepper) -> None:
        if optimizer in self._optimizers and self._touched:
            held = self._roster.weights_of(optimizer)
            if all(weight.holding.consumed_gradient() is None for weight in held):
                self._cleared += filter(set(held).__contains__, self._touched)

    def split_step(self, draft: Draft) -> None:
        self.end_step(draft, is_last=False)

    def end_step(self, draft: Draft, is_last: bool) -> None:
        if self._stepped:
            self._index()
            draft.loop = facts = LoopFacts(self._groups, cleared=_keys(self._cleared))
            if self._touched:
                facts.unheld = self._find_unheld(draft.step)
            # An engine may have gradients that no hook has shown.
            if self._touched or all(isinstance(one, Optimizer) for one in self._optimizers):
                stepped = set().union(*(self._held[one] for one in self._stepped if one in self._held))
                facts.droughts = self._droughts.follow(draft.step, stepped, self._touched, self._ledger.calls)
            if 0 < self._discards == self._backwards - 1 and self._is_alone():
                facts.discarded = _keys(self._touched)
        self._reset()

    def _index(self) -> None:
        if self._indexed[0] is self._roster.weights and self._indexed[1] == self._optimizers:
            return
        self._indexed = self._roster.weights, list(self._optimizers)
        self._held = {optimizer: set(self._roster.weights_of(optimizer)) for optimizer in self._optimizers}
        self._all_held: set[Weight] = set().union(*self._held.values())
        numbers: dict[Key, int] = {}
        eps: list[float] = []
        for optimizer in self._optimizers:
            for number, group in enumerate(groups_of(optimizer), len(eps)):
                numbers.update(dict.fromkeys((weight.key for weight in self._roster.weights_in(group)), number))
            eps += [_adams_eps(group) for group in optimizer.param_groups]
        self._groups = Groups(numbers, eps)

    def _find_unheld(self, step: int) -> dict[Key, int]:
        unheld = self._touched.keys() - self._all_held - self._held_elsewhere
        # A frozen one gets gradients where it shares a flat parameter with others.
        unheld = {weight for weight in unheld if weight.parameter.requires_grad}
        if unheld - self._unheld.keys():
            for optimizer in self._other_optimizers():
                self._held_elsewhere.update(self._roster.weights_in(_parameters(optimizer)))
        unheld -= self._held_elsewhere
        in_order = filter(unheld.__contains__, self._touched) if unheld else ()
        self._unheld = {weight: self._unheld.get(weight, step) for weight in in_order}
        return {weight.key: since for weight, since in self._unheld.items() if weight.is_target}

    def _other_optimizers(self) -> list[Optimizer]:
        """Those that the monitor was not given. One that shares parameters with a given one has been replaced."""
        others = (one for one in living_optimizers() if one not in self._optimizers)
        return [one for one in others if self._all_held.isdisjoint(self._roster.weights_in(_parameters(one)))]

    def _is_alone(self) -> bool:
        """A backward for another optimizer leaves gradients here that are rightly thrown away."""
        if self._has_rival is None:
            self._has_rival = any(self._roster.weights_in(_parameters(one)) for one in self._other_optimizers())
        return len(self._optimizers) == 1 and not self._has_rival


def _is_cleared(weight: Weight) -> bool:
    """An engine that shards gradients takes them away itself."""
    return type(weight.holding) is Holding and weight.holding.local_gradient() is None


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in groups_of(optimizer) for parameter in group]


def _adams_eps(group: Mapping[str, object]) -> float:
    eps = group.get("eps")
    return eps if "betas" in group and isinstance(eps, float) else 0.0


def _keys(weights: Iterable[Weight]) -> list[Key]:
    return [weight.key for weight in weights if weight.is_target]
