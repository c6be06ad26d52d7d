"""This module adapts `torch.distributed.pipelining`."""

import sys
from collections.abc import Callable
from typing import Any

from trainmon.engines.distributed import has_peers, ranks_of
from trainmon.engines.engine import Engine, EngineListener
from trainmon.engines.members import all_modules, all_parameters
from trainmon.engines.patches import Patches, is_instance

_STAGES = "torch.distributed.pipelining.stage"


def module_of(stage: Any) -> Any:
    """Return the module of a pipeline stage, or the argument itself if it is not a stage."""
    return stage.submod if is_instance(stage, _STAGES, "_PipelineStageBase") else stage


class PipeliningAdapter(Engine):
    """`PipeliningAdapter` patches the stage classes, since users pass modules that hold no reference to their stage."""

    @classmethod
    def find(cls, modules: list[Any], optimizers: list[Any]) -> Engine | None:
        return cls(modules) if is_possible() else None

    def __init__(self, modules: list[Any]) -> None:
        self._modules = set(modules)
        self._is_ours: dict[int, bool] = {}

    def attach(self, patches: Patches, listener: EngineListener) -> None:
        def is_ours(stage: Any) -> bool:
            if id(stage.submod) not in self._is_ours:
                self._is_ours[id(stage.submod)] = found = not self._modules.isdisjoint(all_modules(stage.submod))
                if found:
                    # The schedule divides the gradients by the number of micro batches after the last backward.
                    self.reduces_late = True
                    listener.on_pipeline(ranks_of(stage.group))
            return self._is_ours[id(stage.submod)]

        def infer_shapes(method: Callable[..., Any], stage: Any, *args: Any, **kwargs: Any) -> Any:
            with listener.dry_run():
                return method(stage, *args, **kwargs)

        def forward(method: Callable[..., Any], stage: Any, *args: Any, **kwargs: Any) -> Any:
            is_ours(stage)
            return method(stage, *args, **kwargs)

        def after_scaling(stage: Any, *_: Any) -> None:
            if is_ours(stage):
                listener.on_reduced(stage.submod)

        def reduce(method: Callable[..., Any], stage: Any, grad_scale_factor: int) -> None:
            method(stage, grad_scale_factor)
            if grad_scale_factor == 1:  # With any other factor, the method has called `scale_grads`.
                after_scaling(stage)

        def after_weight_backward(stage: Any, *_: Any) -> None:
            if is_ours(stage):  # Zero-bubble schedules assign the gradients, so no hook runs.
                listener.on_pre_reduce(all_parameters(stage.submod))

        stages = sys.modules[_STAGES]
        patches.after(stages._PipelineStageBase, "backward_weight_one_chunk", after_weight_backward)
        patches.wrap(stages.PipelineStage, "_prepare_forward_infra", infer_shapes)
        patches.wrap(stages.PipelineStage, "_prepare_backward_infra", infer_shapes)
        patches.wrap(stages._PipelineStageBase, "forward_one_chunk", forward)
        patches.after(stages._PipelineStageBase, "scale_grads", after_scaling)
        if hasattr(stages._PipelineStageBase, "perform_reduce_grad"):
            patches.wrap(stages._PipelineStageBase, "perform_reduce_grad", reduce)


def is_possible() -> bool:
    """Return whether a pipeline may be in use, because its package is imported and the job has several ranks."""
    return _STAGES in sys.modules and has_peers()
