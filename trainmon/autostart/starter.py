"""This module waits for a training to begin, and starts a monitor for it.

A new optimizer makes the starter watch the calls of modules. The first call with grad shows that the set-up is done,
and so does a step with a closure, which has the first call within it.
"""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from trainmon.engines.members import all_parameters
from trainmon.engines.patches import Patches
from trainmon.utils.weak import WeakSet

if TYPE_CHECKING:
    from trainmon.autostart.monitors import Monitors


class Starter:
    """The `Starter` notes each optimizer as it is made. It loads the rest of trainmon only when one is put to use."""

    def __init__(self) -> None:
        self._known: WeakSet[Optimizer] = WeakSet()
        self._new: WeakSet[Optimizer] = WeakSet()
        self._patches, self._call_patch = Patches(), Patches()
        self._monitors: Monitors | None = None
        self._step_hook: object = None
        self._awaited: set[type] = set()

    def install(self) -> None:
        # A copied or unpickled optimizer is made without `__init__`.
        for method in ("__init__", "__setstate__"):
            self._patches.after(Optimizer, method, self._note)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        """Leave a forked child alone, such as a DataLoader's worker, unless it makes an optimizer of its own."""
        self._new, self._monitors, self._awaited = WeakSet(), None, set()
        self._call_patch.remove()

    def _note(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or optimizer in self._known:
            return
        self._known.add(optimizer)
        self._new.add(optimizer)
        if self._step_hook is None:
            self._step_hook = register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))
        if not self._awaited:
            self._call_patch.wrap(nn.Module, "__call__", self._call)
        if type(optimizer) not in self._awaited:
            self._awaited.add(type(optimizer))
            self._call_patch.wrap(type(optimizer), "step", self._step)

    def _call(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_training = not torch.compiler.is_compiling() and torch.is_grad_enabled()
        if is_training and any(parameter.requires_grad for parameter in all_parameters(module)):
            self._start(module, 0)
        return call(module, *args, **kwargs)

    def _step(self, step: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and any(map(callable, (*args, *kwargs.values()))):
            self._start(None, 0)
        return step(optimizer, *args, **kwargs)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        """Start late if no call was seen, as when the whole step is compiled."""
        if optimizer in self._new:
            self._start(None, 1)

    def _start(self, running: nn.Module | None, step: int) -> None:
        optimizers, self._new, self._awaited = list(self._new), WeakSet(), set()
        self._call_patch.remove()
        try:
            from trainmon.autostart.monitors import Monitors

            self._monitors = self._monitors or Monitors()
            self._monitors.start(optimizers, running, step)
        except Exception as error:
            if os.environ.get("TRAINMON_STRICT") == "1":
                raise
            print(f"trainmon: this training is not monitored: {type(error).__name__}: {error}", file=sys.stderr)


STARTER = Starter()
