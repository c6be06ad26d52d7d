"""This module defines the interface between trainmon and the adapter of a training engine."""

import gc
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from trainmon.engines.accessors import ParamAccessor
from trainmon.engines.patches import Patches, is_instance
from trainmon.engines.shard_spec import Ranks, ShardSpec


@dataclass(eq=False)
class EngineOptimizer:
    """An `EngineOptimizer` describes `outer`, the optimizer that an engine wraps around the torch optimizers `inner`.

    `outer.step` unscales and clips the gradients, and then runs `inner` unless it skips the step. `loss_scale` returns
    None if there is no loss scaler. `was_skipped` takes the result of `outer.step`.
    """

    outer: Any
    inner: list[Optimizer]
    parameters: list[torch.Tensor]
    loss_scale: Callable[[], torch.Tensor | None]
    was_skipped: Callable[[Any], bool]

    @cached_property
    def has_scaler(self) -> bool:
        return self.loss_scale() is not None

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.inner for group in optimizer.param_groups]


AnyOptimizer = Optimizer | EngineOptimizer


def groups_of(optimizer: AnyOptimizer) -> list[list[torch.Tensor]]:
    if isinstance(optimizer, EngineOptimizer):
        return [optimizer.parameters]
    return [group["params"] for group in optimizer.param_groups]


def parameters_of(optimizer: AnyOptimizer) -> list[torch.Tensor]:
    return [parameter for group in groups_of(optimizer) for parameter in group]


def states_of(optimizer: Any) -> Mapping[Any, Any]:
    """Return the optimizer's state, keyed by master tensor.

    Do not index the result: it may be a defaultdict, whose new entries would end up in the user's checkpoints.
    """
    if isinstance(optimizer, EngineOptimizer):
        return {master: state for inner in optimizer.inner for master, state in inner.state.items()}
    is_sharded = is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer")
    return (getattr(optimizer, "optim", optimizer) if is_sharded else optimizer).state


def living_optimizers() -> list[Optimizer]:
    """Return every optimizer in the process, stepped or not. The search takes as long as a full garbage collection."""
    return [one for one in gc.get_objects() if issubclass(type(one), Optimizer) and "param_groups" in vars(one)]


class EngineListener(Protocol):
    """An `EngineListener` receives the events that adapters detect in their engines."""

    def on_pre_reduce(self, parameters: Iterable[torch.Tensor]) -> None:
        """Note that the gradients of `parameters` are about to be reduced."""

    def on_reduced(self, module: nn.Module) -> None:
        """Note that the gradients of `module` are reduced and not yet clipped."""

    def on_pipeline(self, ranks: Ranks) -> None:
        """Note that the model runs as a stage of the pipeline that `ranks` form."""

    def dry_run(self) -> AbstractContextManager[None]:
        """Return a context in which the model runs only to infer shapes, and not to train."""


class Engine:
    """An `Engine` adapts a library that distributes training over ranks. The defaults describe plain PyTorch."""

    # These classes, each given as (module, name), wrap the user's model and keep it as `module`.
    wrappers: ClassVar[tuple[tuple[str, str], ...]] = ()
    # An engine with a reducer reduces gradients over data-parallel ranks, and does so late if after the backward.
    has_reducer = False
    reduces_late = False
    # The reducer works on copies, so the local gradients are intact until the backward ends.
    reduces_copies = False
    # The reducer leaves its collectives to the user's hook, and waits for them unseen as the backward ends.
    has_communication_hook = False
    # Each group contains this rank, and its ranks replicate or shard the same model.
    groups: Sequence[Ranks] = ()
    tp_ranks: Ranks | None = None
    pp_ranks: Ranks | None = None
    # The engine swaps or removes these parameters, keyed by module and name. None hides one that the engine created.
    swapped: Mapping[nn.Module, Mapping[str, ParamAccessor | None]] = {}
    # These flags say that every rank has all modules, and that later backwards add to an already reduced gradient.
    holds_whole_model = keeps_reduced_gradients = False

    @classmethod
    def find(cls, modules: list[Any], optimizers: list[Any]) -> "Engine | None":
        """Return an adapter if the user's modules and optimizers may be using the engine, and None otherwise."""
        raise NotImplementedError

    def begin_forward(self, outermost: nn.Module) -> None:
        """Note that an observed training forward begins at the module `outermost`."""

    def end_backward(self) -> None:
        """Note that a backward has ended, along with the reductions that it runs."""

    def replicated_parameters(self, groups: frozenset[Ranks]) -> Container[int] | None:
        """Return the ids of the replicated parameters, or None unless all others are known to be local to each rank."""
        return None

    def optimizer_for(self, optimizer: Any) -> Any:
        """Return the optimizer to monitor in place of `optimizer`, which the user passed."""
        return optimizer

    def own_optimizers(self) -> list[Any]:
        """Return the engine's optimizers, which are monitored if the user passed none."""
        return []

    def accessor(self, parameter: torch.Tensor, spec: ShardSpec | None) -> ParamAccessor | None:
        """Return an accessor for `parameter`, or None if the engine does not manage it."""
        return None

    def is_reducing(self) -> bool:
        """Return whether the running backward's gradients will be reduced, so that the next backward starts afresh."""
        return False

    def backward_scale(self) -> torch.Tensor | None:
        """Return the loss scale that the engine applies to a backward, or None if it applies none."""
        return None

    def attach(self, patches: Patches, listener: EngineListener) -> None: ...
