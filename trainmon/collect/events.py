"""This module defines the events of a step, which the step tracker dispatches to its listeners."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch.optim import Optimizer

from trainmon.collect.buffers import StepBuffer
from trainmon.collect.forward import Forward
from trainmon.collect.model_index import ModuleInfo, ParamInfo
from trainmon.collect.slots import Slots
from trainmon.engines.engine import AnyOptimizer, EngineOptimizer


@dataclass(eq=False)
class Backward:
    """A `Backward` is one backward pass, together with the passes that reentrant checkpointing nests in it."""

    number: int
    scale: torch.Tensor | None = None
    stages: set[int] = field(default_factory=set)
    reached_params: bool = False
    # This field holds `training` of the outermost module of each forward that the pass has reached.
    modes: set[bool] = field(default_factory=set)
    # When the pass ends, this field holds the parameters whose gradients it accumulated, in that order.
    params: Mapping[ParamInfo, object] = field(default_factory=dict)
    ends_step: bool = False

    @property
    def grade(self) -> int:
        """Return how like training the pass is: 2 if it reached parameters, 1 if only in eval mode, and else 0."""
        return self.reached_params * (1 if self.modes == {False} else 2)


class StepEnd(Enum):
    """A `StepEnd` says how a step has come to its end."""

    FINISHED = auto()
    # The step turned out to have ended at its last optimizer step, and the next one is already under way.
    SPLIT = auto()
    # The monitor closes on a step that did not finish.
    CLOSING = auto()
    # Very many backward passes have run with no optimizer. They are left out, and the step begins anew.
    DROPPED = auto()


class StepListener:
    """A `StepListener` gets a step's events in the order below. Only `set_observing` comes on unobserved steps too."""

    # An error in a listener turns off the component of this name, and no other.
    component: str
    # If true, the listener takes a sentinel step for one that is not observed.
    needs_full_steps = False

    def set_observing(self, is_observing: bool) -> None:
        """Learn, between steps, whether the next step is observed. A new listener starts out observing."""

    def begin_step(self) -> None:
        """Prepare for a step, as its first forward, backward or optimizer step begins."""

    def on_phase(self, phase: str, is_entering: bool) -> None:
        """Note that a phase of `records.PHASES` begins or ends. This event comes throughout the step."""

    def on_inputs(self, forward: Forward, module: ModuleInfo, inputs: Slots) -> None:
        """Look at what the outermost module of a forward with grad is given."""

    def on_outputs(self, forward: Forward, outputs: Slots) -> None:
        """Look at what the outermost module of a forward with grad has returned."""

    def begin_evaluation(self, module: ModuleInfo, inputs: Slots) -> None:
        """Note that `module` is called without grad, and within no other module. This event may come at any time."""

    def end_evaluation(self, module: ModuleInfo, outputs: Slots) -> None:
        """Look at what that call has returned."""

    def before_backward(self) -> None:
        """Note that the loop calls `backward` or `grad`, which may or may not reach the model."""

    def begin_backward(self) -> None:
        """Prepare for a backward pass, as its first hook runs."""

    def before_reduce(self, parameters: Iterable[torch.Tensor]) -> None:
        """Look at gradients that an engine is about to reduce, within the backward or after it."""

    def end_backward(self, backward: Backward) -> None:
        """Look at the result of a backward pass, before any reduction has finished."""

    def end_reduction(self, backward: Backward) -> None:
        """Look at the gradients once the reductions that end with the backward, such as DDP's, are done."""

    def after_replay(self, root: torch.Tensor, scale: torch.Tensor | None) -> None:
        """Look at the root of a backward that a CUDA graph has replayed. This event comes in place of those above."""

    def after_late_reduction(self, params: list[ParamInfo]) -> None:
        """Look at gradients that an engine has reduced after the backward, and has not clipped yet."""

    def before_update(self, optimizer: AnyOptimizer) -> None:
        """Look at the weights before the optimizer, or its closure, runs."""

    def consume_gradients(self, optimizer: AnyOptimizer) -> None:
        """Look at the gradients as the optimizer will use them."""

    def before_inner_update(self, inner: Optimizer) -> None:
        """Note that an unlisted optimizer steps within the step of a listed one that is no engine's."""

    def skip_update(self, optimizer: EngineOptimizer) -> None:
        """Note that an engine's optimizer has skipped its step. This event comes in place of `consume_gradients`."""

    def after_update(self, optimizer: AnyOptimizer) -> None:
        """Look at the weights and the state that the optimizer has left."""

    def end_step(self, buffer: StepBuffer, end: StepEnd) -> None:
        """Add the step's remaining rows to its buffer, and forget the step."""
