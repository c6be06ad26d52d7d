"""This module chooses the moment at which each weight gradient is read, before the loop or an engine takes it away."""

import torch

from trainmon.collect.model_index import ParamInfo
from trainmon.collect.step_tracker import StepTracker
from trainmon.engines.accessors import Readable
from trainmon.engines.autograd import version_of
from trainmon.engines.distributed import is_distributed
from trainmon.engines.training_setup import TrainingSetup


class Witness:
    """A `Witness` notes a backward's first gradient, whose fate shows what happens to all before that backward ends."""

    def __init__(self, leaf: torch.Tensor) -> None:
        self._leaf = leaf
        self._mark = self._take_mark()

    def _take_mark(self) -> object:
        gradient = self._leaf.grad
        return None if gradient is None else (id(gradient), version_of(gradient))

    @property
    def was_missing(self) -> bool:
        """Return whether the gradient was gone by the time that our hook ran."""
        return self._mark is None

    @property
    def has_changed(self) -> bool:
        """Return whether the gradient has been replaced since, or changed in place."""
        return self._mark != self._take_mark()

    @property
    def is_freed(self) -> bool:
        return self._mark is not None and self._leaf.grad is None


class GradientSchedule:
    """A `GradientSchedule` sorts the parameters by when their gradients are read. One read of them all is cheapest.

    Those in `waited_for` are read after the backward although a reducer might change them earlier.
    """

    def __init__(self, steps: StepTracker, setup: TrainingSetup, is_wanted: bool) -> None:
        self._steps, self._setup, self._is_wanted = steps, setup, is_wanted
        self._are_changed_early = self.are_freed_early = False
        self.choose([])

    def choose(self, params: list[ParamInfo]) -> None:
        self.in_hook: set[ParamInfo] = set()
        self.waited_for: set[ParamInfo] = set()
        self.after_backward = params
        self.before_reduce: list[ParamInfo] = []
        # A reducer may divide or overwrite a gradient right after its hook.
        if self._is_wanted and is_distributed():
            when = {param: param.accessor.readable() for param in params}
            is_on_trial = self._steps.is_early and self._steps.is_full
            can_wait = self._setup.spares_local_gradients and not (is_on_trial or self._are_changed_early)
            in_hook = {param for param in params if when[param] is Readable.IN_HOOK}
            self.in_hook, self.waited_for = (set(), in_hook) if can_wait else (in_hook, set())
            if not self._steps.is_full:  # A launch for each parameter is too dear for a sentinel step.
                self.in_hook = set()
            later = (param for param in params if when[param] is Readable.AFTER_BACKWARD or param in self.waited_for)
            self.after_backward = list(later)
            self.before_reduce = [param for param in params if when[param] is Readable.BEFORE_REDUCE]
        if self.are_freed_early:
            self.in_hook = set(params)

    def stop_waiting(self) -> None:
        """Wait for no gradient again, since a reducer has changed one before the backward's end."""
        self._are_changed_early = True
        self.after_backward = [param for param in self.after_backward if param not in self.waited_for]
