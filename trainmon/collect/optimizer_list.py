"""This module decides what becomes of an optimizer that steps although it is not among the monitored ones."""

from collections.abc import Callable

from torch.optim import Optimizer

from trainmon.collect.model_index import ModelIndex
from trainmon.collect.step_tracker import StepTracker
from trainmon.engines.autograd import in_backward
from trainmon.engines.engine import AnyOptimizer, living_optimizers, parameters_of
from trainmon.utils.weak import WeakSet

# What lasts for this many steps is a phase of the training. An optimizer that first steps after so many belongs to a
# new one, whereas an earlier one, such as a GAN's other optimizer, was left out on purpose.
PHASE_STEPS = 8


def _held_by(optimizer: AnyOptimizer) -> frozenset[int]:
    return frozenset(map(id, parameters_of(optimizer)))


class OptimizerList:
    """An `OptimizerList` keeps the list `optimizers` current, and knows which of them ends a step.

    An unlisted optimizer that steps a listed optimizer's parameters takes its place. The listed one has then been
    rebuilt, or is a wrapper whose `step` is not used. Optimizers that share only some weights and take turns, as an
    InfoGAN's do, are all listed. Any other optimizer of the model joins if `adopts`, or after `PHASE_STEPS`.
    """

    def __init__(self, optimizers: list[AnyOptimizer], steps: StepTracker, index: Callable[[], ModelIndex]) -> None:
        self._optimizers, self._steps, self._index = optimizers, steps, index
        self.adopts = not optimizers
        self._is_complete = bool(optimizers)
        self._has_overlaps = False
        self._num_steps = self._changed_at = 0
        self._unrelated: WeakSet[Optimizer] = WeakSet()
        # These optimizers have been listed at some time in the current phase, and are in the order in which they came.
        self._of_phase: WeakSet[AnyOptimizer] = WeakSet()
        steps.look_ahead(len(optimizers) != 1)

    @property
    def _awaits_turns(self) -> bool:
        """Return whether more optimizers may follow in the first step, even if each weight has one already."""
        return self._has_overlaps and not self._steps.has_ended_a_step

    def count_step(self, optimizer: AnyOptimizer) -> bool:
        """Note that a listed optimizer is done, and return whether no other follows within the training step."""
        self._num_steps += optimizer is self._optimizers[0]
        return self._is_complete and optimizer is self._optimizers[-1] and not self._awaits_turns

    def admit(self, optimizer: Optimizer) -> bool:
        """List an unlisted optimizer that is about to step, if it belongs to the run. Return whether it does."""
        if optimizer in self._unrelated:
            return False
        held = _held_by(optimizer)
        if in_backward() and not self.adopts:
            self._drop_placeholders(held)
        sharing = {one: own for one in self._optimizers if held & (own := _held_by(one))}
        if not (sharing or ((self.adopts or self._num_steps >= PHASE_STEPS) and held & self._trainable())):
            self._unrelated.add(optimizer)
            return False
        if not self._optimizers:
            self._has_overlaps = self._do_optimizers_overlap()
        takes_turns = self._note_arrival(optimizer) or self._awaits_turns
        if not sharing or (takes_turns and held not in sharing.values()):
            self._join(optimizer)
            return True
        replaced = max(sharing, key=lambda one: len(held & sharing[one]) / len(held | sharing[one]))
        self._optimizers[self._optimizers.index(replaced)] = optimizer
        self._steps.count_as_stepped(optimizer, [replaced])
        return True

    def _drop_placeholders(self, held: frozenset[int]) -> None:
        """Go on as if no optimizer had been passed, if `held` has trainable weights and the listed ones have none.

        A trainer whose optimizers step within the backward gives its loop and its callbacks a dummy.
        """
        trainable = self._trainable()
        if held & trainable and all(trainable.isdisjoint(_held_by(one)) for one in self._optimizers):
            self._optimizers.clear()
            self.adopts = True

    def _do_optimizers_overlap(self) -> bool:
        """Return whether any two of the process's optimizers share some of the model's weights, but not all."""
        distinct = set(map(frozenset(self._trainable()).intersection, map(_held_by, living_optimizers())))
        return sum(map(len, distinct)) > len(set().union(*distinct))

    def _note_arrival(self, optimizer: Optimizer) -> bool:
        """Add `optimizer` to those of the current phase, and return whether it was among them."""
        if self._num_steps - self._changed_at > PHASE_STEPS:
            self._of_phase = WeakSet()
        is_back, self._changed_at = optimizer in self._of_phase, self._num_steps
        for one in (*self._optimizers, optimizer):
            self._of_phase.add(one)
        return is_back

    def _join(self, optimizer: Optimizer) -> None:
        place = {one: number for number, one in enumerate(self._of_phase)}.__getitem__
        later = [one for one in self._optimizers if place(one) > place(optimizer)]
        self._optimizers.append(optimizer)
        if later:  # The optimizer is back, so the loop has come round.
            self._optimizers.sort(key=place)
            self._steps.count_as_stepped(optimizer, later)
        # While a parameter has no optimizer, more may come, so a step ends only when an optimizer steps again.
        self._is_complete = self._trainable() <= set().union(*map(_held_by, self._optimizers))
        self._steps.look_ahead(len(self._optimizers) > 1 or not self._is_complete or self._awaits_turns)

    def _trainable(self) -> set[int]:
        self._index().refresh(False)  # A sentinel step may not yet know of new weights.
        return {id(param.parameter) for param in self._index().params if param.parameter.requires_grad}
