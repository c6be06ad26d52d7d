"""This module reports each optimizer step to the step tracker, also one with a closure or one that a scaler skips."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from trainmon.collect.buffers import LOSS_TERM, NORM_TERM, SHARDED_NORM_TERM
from trainmon.collect.events import StepListener
from trainmon.collect.model_index import ModelIndex
from trainmon.collect.optimizer_list import OptimizerList
from trainmon.collect.step_tracker import COMPONENT, StepTracker
from trainmon.engines import scaler as scalers
from trainmon.engines.call_stack import is_stepping_twice
from trainmon.engines.engine import AnyOptimizer, EngineOptimizer
from trainmon.engines.optimizer_handles import hook_all_optimizers, remove_hook
from trainmon.engines.patches import Patches
from trainmon.engines.training_setup import TrainingSetup
from trainmon.schema import kinds, records
from trainmon.schema.error_boundary import ErrorBoundary

# A check gets the optimizer that is about to run, whether a scaler is in use, and a function that ends the step.
Check = Callable[[AnyOptimizer, bool, Callable[[], None]], None]


class Recorder(Protocol):
    """A `Recorder` is told what scalers and optimizers do during the capture of a CUDA graph."""

    def on_scaled(self, scale: torch.Tensor) -> None: ...

    def on_gradients(self, optimizer: AnyOptimizer) -> None: ...

    def on_update(self, optimizer: AnyOptimizer, scale: Any, skipped: list[Any]) -> None: ...


class OptimizerHooks:
    """`OptimizerHooks` hooks the optimizers in `setup.optimizers` and their scalers, and notices unlisted ones."""

    def __init__(
        self,
        steps: StepTracker,
        errors: ErrorBoundary,
        setup: TrainingSetup,
        index: Callable[[], ModelIndex],
        check: Check,
    ) -> None:
        self._steps, self._errors, self._index, self._check = steps, errors, index, check
        self._optimizers = optimizers = setup.optimizers
        self.listed = OptimizerList(optimizers, steps, index)
        self._since_scaler_update: set[int] = set()
        self._handles: dict[AnyOptimizer, list[Any]] = {}
        # A subclass that calls `super().step()` runs the hooks twice, one call inside the other.
        self._depth: dict[AnyOptimizer, int] = {}
        self._under_scaler: dict[Optimizer, bool] = {}  # Each optimizer within `scaler.step` maps to whether it ran.
        self._recorder: Recorder | None = None
        guard = self._errors.hook
        self.on_scaled = guard(COMPONENT, self._on_scaled)
        self.before_scaler_step = guard(COMPONENT, self._before_scaler_step)
        self.after_scaler_step = guard(COMPONENT, self._after_scaler_step)
        self.before_scaler_update = guard(COMPONENT, self._before_scaler_update)
        for optimizer in optimizers:
            self._hook(optimizer)
        self._before_any_optimizer = guard(COMPONENT, self._adopt)
        self._remove_global_hook = hook_all_optimizers(self._before_any_optimizer)
        scalers.listen(self)

    def detach(self) -> None:
        scalers.stop_listening(self)
        self._remove_global_hook()
        for optimizer in list(self._handles):
            self._unhook(optimizer)

    @contextlib.contextmanager
    def recorded_by(self, recorder: Recorder) -> Iterator[None]:
        self._recorder = recorder
        try:
            yield
        finally:
            self._recorder = None

    def _outside_graphs(self, hook: Callable[..., Any]) -> Any:
        """Guard `hook`, and make a compiled `optimizer.step` call it instead of tracing it."""
        return torch.compiler.disable(self._errors.hook(COMPONENT, hook))

    def _hook(self, optimizer: AnyOptimizer) -> None:
        if isinstance(optimizer, EngineOptimizer):
            patches = Patches()
            patches.wrap(optimizer.outer, "step", partial(self._engine_step, optimizer))
            consume = self._outside_graphs(partial(self._before_inner_step, optimizer))
            self._handles[optimizer] = [patches, *(inner.register_step_pre_hook(consume) for inner in optimizer.inner)]
            return
        self._handles[optimizer] = [
            optimizer.register_step_pre_hook(self._outside_graphs(self._before)),
            optimizer.register_step_post_hook(self._outside_graphs(self._after)),
        ]

    def _unhook(self, optimizer: AnyOptimizer) -> None:
        self._depth.pop(optimizer, None)
        for handle in self._handles.pop(optimizer):
            handle.remove() if isinstance(handle, Patches) else remove_hook(handle)

    def _adopt(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer in self._handles:
            return
        if running := [one for one, depth in self._depth.items() if depth]:
            if isinstance(running[0], Optimizer):
                self._steps.dispatch(StepListener.before_inner_update, optimizer)
        elif self.listed.admit(optimizer):
            for replaced in self._handles.keys() - self._optimizers:
                self._unhook(replaced)
            self._hook(optimizer)

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A step that raised has left its depth behind, so the call stack decides.
        if self._depth.get(optimizer) and is_stepping_twice(optimizer):
            self._depth[optimizer] += 1
            return None
        self._depth[optimizer] = 1
        self._since_scaler_update.add(id(optimizer))
        if optimizer in self._under_scaler:
            self._under_scaler[optimizer] = True
        self._steps.begin_optimizer_step(optimizer)
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watching(kwargs["closure"], optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watching(args[1], optimizer), *args[2:]), kwargs
        self._consume(optimizer)
        return None

    def _consume(self, optimizer: Optimizer) -> None:
        if self._recorder is not None:
            self._recorder.on_gradients(optimizer)
        self._steps.dispatch(StepListener.consume_gradients, optimizer)
        self._check(optimizer, optimizer in self._under_scaler, self._abandon)

    def _before_inner_step(self, wrapped: EngineOptimizer, inner: Optimizer, _: Any, kwargs: dict[str, Any]) -> None:
        with scalers.stepping_with(inner, kwargs):
            self._steps.dispatch(StepListener.consume_gradients, inner)
        if wrapped.has_scaler:  # The engine's scaler has let this step through.
            self._check(inner, True, self._abandon)

    def _abandon(self) -> None:
        self._depth.clear()
        self._steps.end_step()

    def _watching(self, closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
        consume = self._outside_graphs(self._consume)

        def watched(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            consume(optimizer)
            return loss

        return watched

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        if self._depth.get(optimizer):
            self._depth[optimizer] -= 1
            if not self._depth[optimizer]:
                self._steps.dispatch(StepListener.after_update, optimizer)
                if optimizer not in self._under_scaler:
                    self.end(optimizer, None, [0.0])

    def _engine_step(self, wrapped: EngineOptimizer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        scale = self._outside_graphs(self._before_engine_step)(wrapped)
        self._depth[wrapped] = 1
        try:
            result = step(*args, **kwargs)
        finally:
            self._depth[wrapped] = 0
        self._outside_graphs(self._after_engine_step)(wrapped, scale, result)
        return result

    def _before_engine_step(self, wrapped: EngineOptimizer) -> torch.Tensor | None:
        self._steps.begin_optimizer_step(wrapped)
        if self._steps.observing:
            params = self._index().params_of(wrapped)
            self._steps.dispatch(StepListener.after_late_reduction, params)
        if not wrapped.has_scaler:  # DeepSpeed would skip a bad step, and no inner optimizer would run.
            self._check(wrapped, False, self._abandon)
        return wrapped.loss_scale() if self._steps.takes_scalars else None

    def _after_engine_step(self, wrapped: EngineOptimizer, scale: torch.Tensor | None, result: Any) -> None:
        was_skipped = wrapped.was_skipped(result)
        if was_skipped:
            self._steps.dispatch(StepListener.skip_update, wrapped)
        self._steps.dispatch(StepListener.after_update, wrapped)
        # Rules excuse a skipped step only if its loss scale is over 1, and a skip without a scaler has no excuse.
        self.end(wrapped, 1.0 if scale is None and was_skipped else scale, [float(was_skipped)])

    def end(self, optimizer: AnyOptimizer, scale: torch.Tensor | float | None, skipped: list[Any]) -> None:
        """Record the outcome of an optimizer's step, and end the training step if no other optimizer follows."""
        if self._recorder is not None:
            self._recorder.on_update(optimizer, scale, skipped)
        if self._steps.takes_scalars:
            rows = self._steps.buffer.optimizer_scalars
            if scale is not None:
                rows.add_scalar(records.LOSS_SCALE, scale)
            for flag in skipped:
                rows.add_scalar(records.SKIPPED, flag)
        self._steps.end_optimizer_step(self.listed.count_step(optimizer))

    def _on_scaled(self, loss: torch.Tensor, scale: torch.Tensor) -> None:
        def start_scaled_backward(_: Any) -> None:
            self._steps.backward().scale = scale

        if self._recorder is not None:
            self._recorder.on_scaled(scale)
        elif self._steps.observing and loss.grad_fn is not None:
            loss.grad_fn.register_prehook(self._errors.guard(COMPONENT, start_scaled_backward))

    def _before_scaler_step(self, optimizer: Optimizer) -> None:
        self._adopt(optimizer)
        if optimizer in self._optimizers:
            self._under_scaler[optimizer] = False

    def _after_scaler_step(self, optimizer: Optimizer, scaler: GradScaler | None) -> None:
        has_run = self._under_scaler.pop(optimizer, None)
        if has_run is None or scaler is None:
            return
        self._end_under_scaler(optimizer, has_run, *scalers.step_outcome(scaler, optimizer))

    def _before_scaler_update(self, scaler: GradScaler) -> None:
        """Record a skipped step where the loop has unscaled the gradients and then left out the optimizer's step."""
        stepped, self._since_scaler_update = self._since_scaler_update, set()
        for optimizer in [one for one in self._optimizers if isinstance(one, Optimizer)]:
            if id(optimizer) not in stepped and scalers.is_unscaled_only(scaler, optimizer):
                self._end_under_scaler(optimizer, False, scalers.step_outcome(scaler, optimizer)[0], [1.0])

    def _end_under_scaler(self, optimizer: Optimizer, has_run: bool, scale: Any, skipped: list[Any]) -> None:
        steps = self._steps
        if not has_run:  # None of the optimizer's hooks runs on a skipped step.
            steps.begin_optimizer_step(optimizer)
            steps.dispatch(StepListener.consume_gradients, optimizer)
            steps.dispatch(StepListener.after_update, optimizer)
        if steps.buffer.has_unscaled_backward and len(self._optimizers) == 1:
            steps.assume_scale(scale)
            evidence = kinds.where(lambda kind: kind.explains and kind.is_gradient)
            steps.buffer.drop(*evidence, kinds.ACTV_GRAD, kinds.GRAD_UNREDUCED, LOSS_TERM, NORM_TERM, SHARDED_NORM_TERM)
            reason = "a backward did not begin at the scaled loss; from now on such a one is taken to be scaled"
            self._errors.not_observed(reason, f"gradients before the optimizer at step {steps.buffer.step}")
        self.end(optimizer, scale, skipped)
