"""This module learns the order in which a steady backward reaches the parameters, so that most need no hook."""

from trainmon.collect.buffers import seq_counter
from trainmon.collect.gradient_hooks import GradientHooks
from trainmon.collect.model_index import ParamInfo
from trainmon.collect.shards import with_gradient

# Hooks are lifted after this many steps whose backwards were all alike. One parameter in KEPT_EVERY keeps its hook.
STEADY_STEPS, KEPT_EVERY = 8, 32


class GradientOrder:
    """A `GradientOrder` lifts most gradient hooks while every backward is alike, and stands in for them.

    The loop must set its gradients to None, since a gradient then shows that the step has reached its parameter.
    """

    def __init__(self, hooks: GradientHooks) -> None:
        self._hooks = hooks
        self._steady_steps = 0
        self._has_backward = self._has_forward = False
        self._learn([])

    def _learn(self, order: list[ParamInfo]) -> None:
        self._order, self._kept = order, [*order[:-1:KEPT_EVERY], *order[-1:]]
        self._spare = frozenset(order).difference(self._kept)

    def _doubt(self) -> None:
        self._steady_steps = 0
        self._hooks.lift(frozenset())

    def begin_step(self, may_lift: bool) -> None:
        self._steady_steps = self._steady_steps + 1 if self._has_backward else 0
        self._has_backward = False
        self._hooks.lift(self._spare if may_lift and self._steady_steps > STEADY_STEPS else frozenset())

    def note_forward(self) -> None:
        self._has_forward = True

    def before_backward(self) -> None:
        """Put the hooks back for a backward with no forward of its own, such as a penalty's on a few weights."""
        if not self._has_forward:
            self._doubt()
        self._has_forward = False

    def begin_backward(self) -> None:
        if not self._has_backward and self._order and self._order[-1].parameter.grad is not None:
            self._steady_steps = 0

    def complete(self, noted: dict[ParamInfo, int]) -> dict[ParamInfo, int]:
        """Return the `seq` of each parameter that a backward has reached, given those whose hooks have run."""
        self._has_backward = True
        if not self._hooks.lifted:
            if (order := list(noted)) != self._order or (order and order[0].parameter.grad is None):
                self._learn(order)
                self._doubt()
            return noted
        touched = dict(zip(with_gradient(self._order), seq_counter, strict=False))
        if list(noted) == self._kept and len(touched) == len(self._order):
            return touched
        self._doubt()
        if noted.keys() <= touched.keys():
            return touched
        # The place of a newly trained parameter is unknown, and a backward mostly runs against the model's order.
        guessed = (param for param in reversed(self._hooks.followed) if param in noted or param in touched)
        return dict(zip(guessed, seq_counter, strict=False))
