"""Keeps a hook on the leaf in which each weight's gradient accumulates."""

from collections.abc import Callable

import torch

from trainmon.collect.roster import Weight
from trainmon.engines.autograd import AccumulationHook


class GradientHooks:
    def __init__(self, hook_for: Callable[[Weight], Callable[[torch.Tensor], None]]) -> None:
        self._hook_for = hook_for
        self._hooks: dict[Weight, AccumulationHook] = {}
        self._leafless: list[Weight] = []
        self._is_active = True

    def follow(self, weights: list[Weight]) -> None:
        for weight in self._hooks.keys() - weights:
            self._hooks.pop(weight).remove()
        self._put_on(weights)

    def catch_up(self) -> None:
        """An engine may make a leaf only in the first forward."""
        self._put_on(self._leafless)

    def _put_on(self, weights: list[Weight]) -> None:
        self._leafless = []
        for weight in weights:
            hook = self._hooks.get(weight)
            if hook is None or not hook.is_in_place():
                if hook is not None:
                    self._hooks.pop(weight).remove()
                leaf = weight.holding.leaf()
                if leaf is None:
                    self._leafless.append(weight)
                elif AccumulationHook.fits(leaf):
                    self._hooks[weight] = AccumulationHook(
                        leaf, self._hook_for(weight), weight.holding.needs_first_hook
                    )

    def set_active(self, is_active: bool) -> None:
        if is_active != self._is_active:
            self._is_active = is_active
            for hook in self._hooks.values():
                hook.set_active(is_active)
