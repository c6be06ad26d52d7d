"""This module tracks, for each parameter, which optimizer holds it, and whether its gradient arrives and is cleared."""

from collections.abc import Iterable, Mapping
from operator import is_

from torch.optim import Optimizer

from trainmon.collect.buffers import StepBuffer
from trainmon.collect.collector import Collector, CollectorContext
from trainmon.collect.events import Backward, StepEnd
from trainmon.collect.model_index import ParamInfo
from trainmon.collect.stale_grads import StaleGradTracker
from trainmon.collect.step_tracker import StepState
from trainmon.collect.unused_params import UnusedParamTracker
from trainmon.engines.accessors import ParamAccessor
from trainmon.engines.autograd import in_backward, leaf_just_accumulated
from trainmon.engines.engine import AnyOptimizer, groups_of, living_optimizers, parameters_of
from trainmon.schema.loop import Groups, Key, LoopHistory, LoopReport


class LoopCollector(Collector):
    """The `LoopCollector` fills each step's `LoopReport`, from which the rules find mistakes in the training loop.

    A correct loop that sets its gradients to None costs a few set operations per step, and no read of a tensor.
    """

    component = "the checks of the loop"

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        self._optimizers = self._setup.optimizers
        self._unused = UnusedParamTracker(self._index)
        self._indexed: list[object] = []
        self._unheld: dict[ParamInfo, int] = {}
        self._held_elsewhere: set[ParamInfo] = set()
        self._searched_for: set[ParamInfo] = set()
        self._stale_grads = StaleGradTracker(self._index)
        self._has_other_optimizer: bool | None = None
        self._reset()

    def _reset(self) -> None:
        self._touched: Mapping[ParamInfo, object] = {}
        self._stepped: list[AnyOptimizer] = []
        self._cleared: list[ParamInfo] = []
        self._backwards = self._discards = 0
        self._is_in_closure = False

    def history(self) -> LoopHistory:
        """Return what has been counted over the steps so far, with the parameters given by name and stage."""
        unused, uncleared = self._unused, [param.key for param in self._stale_grads.uncleared]
        streaks = [(param.key, streak) for param, streak in unused.streaks.items()]
        unheld = [(param.key, since) for param, since in self._unheld.items()]
        reached = sorted(param.key for param in unused.with_gradient)
        return LoopHistory(streaks, reached, sorted(unused.switching), unheld, uncleared)

    def resume(self, history: LoopHistory) -> None:
        """Go on counting from a history, for the parameters that the model still has."""
        params = {param.key: param for param in self._index.params}
        self._unused.streaks = {params[key]: streak for key, streak in history.streaks if key in params}
        self._unused.with_gradient = {params[key] for key in history.with_gradient if key in params}
        self._unused.switching = set(history.switching)
        self._unheld = {params[key]: since for key, since in history.unheld if key in params}
        self._stale_grads.uncleared = {params[key]: None for key in history.uncleared if key in params}

    def set_observing(self, is_observing: bool) -> None:
        if not is_observing:
            self._stale_grads.lose_track()

    def begin_backward(self) -> None:
        # Where a parameter's hook is the backward's first, its gradient is already the new one.
        fresh = leaf_just_accumulated()
        self._stale_grads.look(self._steps.buffer.table, fresh)
        if self._touched and not self._stepped:
            self._discards += all(_is_cleared(param) for param in self._touched if param.parameter is not fresh)
            self._steps.buffer.evidence.has_discarded = self._discards > 0

    def end_reduction(self, backward: Backward) -> None:
        self._touched = {**self._touched, **backward.params} if self._touched else backward.params
        self._backwards += 1
        self._is_in_closure = self._steps.state is StepState.OPTIMIZER
        self._stale_grads.note_versions()

    def after_update(self, optimizer: AnyOptimizer) -> None:
        self._stepped.append(optimizer)
        self._note_used(optimizer)

    def _note_used(self, optimizer: AnyOptimizer) -> None:
        if isinstance(optimizer, Optimizer):  # An engine clears the gradients itself.
            held = self._index.params_of(optimizer)
            # An optimizer that steps from a gradient's hook comes before the backward's end, which fills `_touched`.
            self._steps.buffer.row_buffers += self._stale_grads.finalize(held, held if in_backward() else self._touched)

    def consume_gradients(self, optimizer: AnyOptimizer) -> None:
        if self._is_in_closure:  # Each run of a closure needs fresh gradients.
            self._note_used(optimizer)
        if self._touched and optimizer in self._optimizers:
            held = self._index.params_of(optimizer)
            if all(param.accessor.consumed_gradient() is None for param in held):
                self._cleared += filter(set(held).__contains__, self._touched)

    def end_step(self, buffer: StepBuffer, end: StepEnd) -> None:
        if end is StepEnd.DROPPED:  # The tracker's readings would otherwise pile up until an optimizer steps.
            self._stale_grads = StaleGradTracker(self._index)
        if self._stepped:
            self._refresh()
            buffer.loop = report = LoopReport(self._groups, cleared=_keys(self._cleared))
            if self._touched:
                report.unheld = self._find_unheld(buffer.step)
            # An engine or a CUDA graph may have gradients that no hook has shown.
            are_shown = all(isinstance(one, Optimizer) for one in self._optimizers)
            if self._touched or (are_shown and not self._steps.is_update_replayed):
                held = [self._held[one] for one in self._stepped if one in self._held]
                stepped = held[0] if len(held) == 1 else set().union(*held)
                calls, is_full = buffer.module_calls, self._steps.is_full
                report.missing_grads = self._unused.follow(buffer.step, stepped, self._touched, calls, is_full)
            if 0 < self._discards == self._backwards - 1 and self._is_alone():
                report.discarded = _keys(self._touched)
        self._reset()

    def _refresh(self) -> None:
        indexed: list[object] = [self._index.params, *self._optimizers, *map(self._index.params_of, self._optimizers)]
        if len(indexed) == len(self._indexed) and all(map(is_, indexed, self._indexed)):
            return
        self._indexed = indexed
        self._held = {optimizer: set(self._index.params_of(optimizer)) for optimizer in self._optimizers}
        self._all_held: set[ParamInfo] = set().union(*self._held.values())
        numbers: dict[Key, int] = {}
        eps: list[float] = []
        for optimizer in self._optimizers:
            for number, group in enumerate(groups_of(optimizer), len(eps)):
                numbers.update(dict.fromkeys((param.key for param in self._index.params_in(group)), number))
            eps += [_adams_eps(group) for group in optimizer.param_groups]
        self._groups = Groups(numbers, eps)

    def _find_unheld(self, step: int) -> dict[Key, int]:
        if not self._unheld and self._all_held.issuperset(self._touched):
            return {}
        unheld = self._touched.keys() - self._all_held - self._held_elsewhere
        # A frozen parameter gets gradients if it shares a flat parameter with trainable ones.
        unheld = {param for param in unheld if param.parameter.requires_grad}
        if unheld.difference(self._unheld, self._searched_for):
            self._searched_for |= unheld
            for optimizer in self._other_optimizers():
                self._held_elsewhere.update(self._index.params_in(parameters_of(optimizer)))
        unheld -= self._held_elsewhere
        in_order = filter(unheld.__contains__, self._touched) if unheld else ()
        self._unheld = {param: self._unheld.get(param, step) for param in in_order}
        return {param.key: since for param, since in self._unheld.items() if param.is_target}

    def _other_optimizers(self) -> list[Optimizer]:
        """Return the live optimizers that the monitor was not given.

        An optimizer that shares parameters with a monitored one has been replaced, and is left out.
        """
        others = (one for one in living_optimizers() if one not in self._optimizers)
        return [one for one in others if self._all_held.isdisjoint(self._index.params_in(parameters_of(one)))]

    def _is_alone(self) -> bool:
        """Return whether one optimizer alone trains the model. With several, a loop rightly discards some gradients."""
        if self._has_other_optimizer is None:
            self._has_other_optimizer = any(
                self._index.params_in(parameters_of(one)) for one in self._other_optimizers()
            )
        return len(self._optimizers) == 1 and not self._has_other_optimizer


def _is_cleared(param: ParamInfo) -> bool:
    """Return whether the loop has cleared a gradient. An engine that shards gradients removes them on its own."""
    return type(param.accessor) is ParamAccessor and param.accessor.local_gradient() is None


def _adams_eps(group: Mapping[str, object]) -> float:
    eps = group.get("eps")
    return eps if "betas" in group and isinstance(eps, float) else 0.0


def _keys(params: Iterable[ParamInfo]) -> list[Key]:
    return [param.key for param in params if param.is_target]
