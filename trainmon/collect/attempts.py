"""Tells the clock of each optimizer step attempt, whether it runs, takes a closure or is skipped by a scaler."""

from collections.abc import Callable
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainmon import records
from trainmon.collect.clock import Clock
from trainmon.engines import scaler as scalers
from trainmon.engines.call_stack import is_stepping_twice
from trainmon.errors import ConfigError

_PART = "the step clock"


def find_optimizers(optimizer: Any) -> list[Optimizer]:
    found = list(optimizer) if isinstance(optimizer, list | tuple) else [] if optimizer is None else [optimizer]
    for candidate in found:
        if not (isinstance(candidate, Optimizer) and hasattr(candidate, "_optimizer_step_pre_hooks")):
            name = type(candidate).__name__
            raise ConfigError(f"optimizer must be a torch.optim.Optimizer or a list of them, not {name}")
    return list(dict.fromkeys(found))


class Attempts:
    """With no optimizers given, it adopts into the list each one that steps a parameter for which `is_ours` holds."""

    def __init__(self, clock: Clock, optimizers: list[Optimizer], is_ours: Callable[[Optimizer], bool]) -> None:
        self._clock = clock
        self._optimizers = optimizers
        self._is_ours = is_ours
        self._handles: list[Any] = []
        # A subclass that calls `super().step()` runs the hooks twice, one call inside the other.
        self._depth: dict[Optimizer, int] = {}
        self._under_scaler: dict[Optimizer, bool] = {}
        guard = clock.faults.guard
        self.on_scaled = guard(_PART, self._on_scaled)
        self.before_scaler_step = guard(_PART, self._before_scaler_step)
        self.after_scaler_step = guard(_PART, self._after_scaler_step)
        for optimizer in optimizers:
            self._hook(optimizer)
        self._adopts = not optimizers
        if self._adopts:
            self._handles.append(register_optimizer_step_pre_hook(self._outside_graphs(self._adopt)))
        scalers.listen(self)

    def detach(self) -> None:
        scalers.stop_listening(self)
        for handle in self._handles:
            handle.remove()

    def _outside_graphs(self, hook: Callable[..., Any]) -> Any:
        """A compiled `optimizer.step` must call our hooks, not trace them."""
        return torch.compiler.disable(self._clock.faults.guard(_PART, hook))

    def _hook(self, optimizer: Optimizer) -> None:
        self._handles.append(optimizer.register_step_pre_hook(self._outside_graphs(self._before)))
        self._handles.append(optimizer.register_step_post_hook(self._outside_graphs(self._after)))

    def _adopt(self, optimizer: Optimizer, *_: Any) -> None:
        if self._adopts and optimizer not in self._optimizers and self._is_ours(optimizer):
            self._optimizers.append(optimizer)
            self._hook(optimizer)

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A step that raised has left its depth behind, so the call stack decides.
        if self._depth.get(optimizer) and is_stepping_twice(optimizer):
            self._depth[optimizer] += 1
            return None
        self._depth[optimizer] = 1
        if optimizer in self._under_scaler:
            self._under_scaler[optimizer] = True
        self._clock.begin_attempt(optimizer)
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watching(kwargs["closure"], optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watching(args[1], optimizer), *args[2:]), kwargs
        self._clock.tell("consume_gradients", optimizer)
        return None

    def _watching(self, closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
        tell = self._outside_graphs(self._clock.tell)

        def watched(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            tell("consume_gradients", optimizer)
            return loss

        return watched

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        if self._depth.get(optimizer):
            self._depth[optimizer] -= 1
            if not self._depth[optimizer]:
                self._clock.tell("after_update", optimizer)
                if optimizer not in self._under_scaler:
                    self._end(optimizer, None, [0.0])

    def _end(self, optimizer: Optimizer, scale: torch.Tensor | None, skipped: list[Any]) -> None:
        if self._clock.observing:
            sheet = self._clock.draft.new_sheet()
            if scale is not None:
                sheet.add_scalar(records.LOSS_SCALE, scale)
            for flag in skipped:
                sheet.add_scalar(records.SKIPPED, flag)
        self._clock.end_attempt(optimizer is self._optimizers[-1])

    def _on_scaled(self, loss: torch.Tensor, scale: torch.Tensor) -> None:
        def start_scaled_backward(_: Any) -> None:
            self._clock.backward().scale = scale

        if self._clock.observing and loss.grad_fn is not None:
            loss.grad_fn.register_prehook(self._clock.faults.guard(_PART, start_scaled_backward))

    def _before_scaler_step(self, optimizer: Optimizer) -> None:
        self._adopt(optimizer)
        if optimizer in self._optimizers:
            self._under_scaler[optimizer] = False

    def _after_scaler_step(self, optimizer: Optimizer, scaler: GradScaler | None) -> None:
        has_run = self._under_scaler.pop(optimizer, None)
        if has_run is None or scaler is None:
            return
        if not has_run:  # no hook of the optimizer's runs on a skipped step
            self._clock.begin_attempt(optimizer)
            self._clock.tell("consume_gradients", optimizer)
            self._clock.tell("after_update", optimizer)
        self._end(optimizer, *scalers.step_outcome(scaler, optimizer))
