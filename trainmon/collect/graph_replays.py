"""This module learns what a CUDA graph holds as it is captured, and reports that to the tracker at each replay."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch

from trainmon.collect.events import StepListener
from trainmon.collect.optimizer_hooks import OptimizerHooks
from trainmon.collect.step_tracker import StepState, StepTracker
from trainmon.config import MonitorConfig
from trainmon.engines import cuda_graphs, loss_graph
from trainmon.engines.autograd import version_of
from trainmon.engines.engine import AnyOptimizer, parameters_of
from trainmon.engines.patches import Patches
from trainmon.schema import kinds, records
from trainmon.schema.error_boundary import ErrorBoundary
from trainmon.stats.kernel import Scale

COMPONENT = "CUDA graphs"
# This many replays of graphs whose capture was not seen, within one step, suggest that they hold the optimizer.
MAX_UNKNOWN_REPLAYS = 256
_WITHIN_PASSES = {
    "activations": (kinds.ACTV,),
    "activation_gradients": (kinds.ACTV_GRAD,),
    "gradients": (kinds.GRAD_UNREDUCED, records.GRAD_NORM),
    "micro_gradients": (kinds.GRAD_UNREDUCED,),
    "collectives": ("collectives",),
}


class _Contents:
    """`_Contents` holds the parts of training that a graph runs. Each replay writes anew to the tensors here."""

    def __init__(self) -> None:
        self.losses: list[tuple[torch.Tensor, Scale]] = []
        # Each optimizer maps to its loss scale and to the flags that say whether its step was skipped.
        self.updates: dict[AnyOptimizer, tuple[Any, list[Any]]] = {}
        self._gradients: list[tuple[torch.Tensor, weakref.ref[torch.Tensor], int | None]] = []
        self._scale: Scale = None
        self._keeps_gradients = True

    def on_scaled(self, scale: torch.Tensor) -> None:
        self._scale = scale

    def on_root(self, root: torch.Tensor | None) -> None:
        if root is not None:
            self.losses.append((root.detach(), self._scale))
        self._scale = None

    def on_gradients(self, optimizer: AnyOptimizer) -> None:
        held = ((one, one.grad) for one in parameters_of(optimizer))
        self._gradients += [(one, weakref.ref(grad), version_of(grad)) for one, grad in held if grad is not None]

    def on_update(self, optimizer: AnyOptimizer, scale: Any, skipped: list[Any]) -> None:
        self.updates[optimizer] = scale, skipped
        self._keeps_gradients &= scale is None  # Whether the optimizer has unscaled them is its own secret.

    def on_zero_grad(self, optimizer: AnyOptimizer, *_: Any) -> None:
        """Note that an optimizer clears its gradients. It does so with a foreach op, which leaves their versions."""
        self._keeps_gradients &= optimizer not in self.updates

    def finish(self) -> None:
        self._keeps_gradients &= all(
            one.grad is not None and version_of(one.grad) == version for one, _, version in self._gradients
        )

    def has_gradients(self) -> bool:
        """Return whether a replay leaves in `.grad` the gradients that its optimizers have used."""
        return self._keeps_gradients and all(one.grad is kept() is not None for one, kept, _ in self._gradients)


class GraphReplays:
    """`GraphReplays` records what a replay leaves behind: the loss, gradients, weights and optimizer state."""

    def __init__(
        self,
        steps: StepTracker,
        errors: ErrorBoundary,
        optimizer_hooks: OptimizerHooks,
        config: Callable[[], MonitorConfig],
        drain: Callable[[], None],
    ) -> None:
        self._steps, self._errors, self._optimizer_hooks = steps, errors, optimizer_hooks
        self._config, self._drain = config, drain
        self._graphs: weakref.WeakKeyDictionary[Any, _Contents] = weakref.WeakKeyDictionary()
        self._capture = contextlib.ExitStack()
        self._scales: dict[int, torch.Tensor] = {}
        self._unknown_replays = -1, 0
        self.dry_run = steps.dry_run
        self.before_capture = errors.guard(COMPONENT, self._before_capture)
        self.after_capture = self._after_capture  # The dry run has to end even if the component is off.
        self.before_replay = errors.hook(COMPONENT, self._before_replay)
        self.after_replay = errors.hook(COMPONENT, self._after_replay)
        self._patches = Patches()
        errors.guard(COMPONENT, cuda_graphs.watch_graphs)(self._patches, self)

    def detach(self) -> None:
        self._patches.remove()

    def _before_capture(self, graph: Any) -> None:
        # The worker asks the device whether its copies are done, which would invalidate the capture.
        self._drain()
        self._steps.count_capture()
        self._capture.enter_context(self._steps.dry_run())
        contents = self._graphs[graph] = _Contents()
        self._capture.enter_context(self._optimizer_hooks.recorded_by(contents))
        self._capture.callback(self._errors.guard(COMPONENT, contents.finish))
        self._capture.callback((patches := Patches()).remove)
        patches.after(torch.optim.Optimizer, "zero_grad", contents.on_zero_grad)
        loss_graph.watch_roots(patches, self._errors.guard(COMPONENT, contents.on_root))

    def _after_capture(self, graph: Any) -> None:
        self._capture.close()

    def _training_in(self, graph: Any) -> _Contents | None:
        contents = self._graphs.get(graph)
        is_training = contents is not None and bool(contents.losses or contents.updates)
        return contents if is_training and self._steps.state not in (StepState.DRY_RUN, StepState.CLOSED) else None

    def _before_replay(self, graph: Any) -> None:
        self._steps.count_forward()
        if graph not in self._graphs:
            self._count_unknown()
        if (contents := self._training_in(graph)) is None:
            return
        for optimizer in contents.updates:
            self._steps.begin_optimizer_step(optimizer, is_replayed=True)
        self._steps.mark(records.OTHER, True)  # The replay is no part of the time between steps.
        # The graph may also hold the scaler's update, after which the scale is no longer the one that was used.
        scales = [scale for _, scale in contents.losses] + [scale for scale, _ in contents.updates.values()]
        tensors = {id(one): one for one in scales if isinstance(one, torch.Tensor) and self._steps.takes_scalars}
        self._scales = {key: one.clone() for key, one in tensors.items()}

    def _count_unknown(self) -> None:
        step, count = self._unknown_replays
        self._unknown_replays = _, count = self._steps.buffer.step, count + 1 if step == self._steps.buffer.step else 1
        if count == MAX_UNKNOWN_REPLAYS:
            reason = "they were captured before set_monitor, so what they hold is unknown; call set_monitor first"
            self._errors.not_observed(reason, "steps within CUDA graphs")

    def _after_replay(self, graph: Any) -> None:
        if (contents := self._training_in(graph)) is None:
            return
        steps, scales = self._steps, self._scales
        for root, scale in contents.losses:
            steps.replayed_backward(root, scales.get(id(scale), scale))
        has_gradients = steps.observing and contents.has_gradients()
        if steps.observing:
            self._name_the_rest(contents, has_gradients)
        for optimizer, (scale, skipped) in contents.updates.items():
            if has_gradients:
                steps.dispatch(StepListener.consume_gradients, optimizer)
            steps.dispatch(StepListener.after_update, optimizer)
            self._optimizer_hooks.end(optimizer, scales.get(id(scale), scale), skipped)

    def _name_the_rest(self, contents: _Contents, has_gradients: bool) -> None:
        config = self._config()
        if contents.losses:
            hidden = [kind for source in config.collect for kind in _WITHIN_PASSES.get(source, ())]
            self._errors.not_observed("a CUDA graph replays the forward and the backward", *hidden)
        if contents.updates and set(config.alert.action) - {"log"}:
            self._errors.not_observed("a CUDA graph replays the optimizer's step", "alert.action")
        if not has_gradients and "gradients" in config.collect:
            self._errors.not_observed("a CUDA graph scales or clears the gradients", kinds.GRAD_REDUCED)
