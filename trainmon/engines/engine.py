"""What an adapter tells of its engine. The defaults are those of plain PyTorch."""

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
    """An engine's optimizer. Its `step` unscales and clips, and then runs torch optimizers on master weights or not."""

    outer: Any
    inner: list[Optimizer]
    parameters: list[torch.Tensor]
    # None where there is no loss scaler.
    loss_scale: Callable[[], torch.Tensor | None]
    # Given what `step` returned.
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


def states_of(optimizer: Any) -> Mapping[Any, Any]:
    """By master. It may be a defaultdict: indexing it would add entries to the user's checkpoints."""
    if isinstance(optimizer, EngineOptimizer):
        return {master: state for inner in optimizer.inner for master, state in inner.state.items()}
    is_sharded = is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer")
    return (getattr(optimizer, "optim", optimizer) if is_sharded else optimizer).state


def living_optimizers() -> list[Optimizer]:
    """All in the process, also those that have not stepped yet. It takes as long as a full garbage collection."""
    return [one for one in gc.get_objects() if issubclass(type(one), Optimizer) and "param_groups" in vars(one)]


class EngineListener(Protocol):
    def on_pre_reduce(self, parameters: Iterable[torch.Tensor]) -> None:
        """Their gradients are about to be reduced."""

    def on_reduced(self, module: nn.Module) -> None:
        """Its gradients are reduced and not yet clipped."""

    def on_pipeline(self, ranks: Ranks) -> None:
        """The model runs as a stage of this pipeline."""

    def dry_run(self) -> AbstractContextManager[None]:
        """Within it, the model runs only to show its shapes."""


class Engine:
    """An engine is a library that spreads training over ranks. Its adapter overrides what differs from plain PyTorch."""

    # These classes, by module and name, wrap the user's model and keep it as `module`.
    wrappers: ClassVar[tuple[tuple[str, str], ...]] = ()
    # Whether it reduces gradients over data-parallel ranks; and if so, whether later than the end of a backward.
    has_reducer = False
    reduces_late = False
    # The groups, each with this rank in it, whose ranks hold the same model or share it out.
    groups: Sequence[Ranks] = ()
    tp_ranks: Ranks | None = None
    pp_ranks: Ranks | None = None
    # Per module, the parameters that the engine swaps or takes out of it, by name. None hides one of its own making.
    swapped: Mapping[nn.Module, Mapping[str, ParamAccessor | None]] = {}
    # Whether every rank has all the modules; and whether a reduced gradient stays, for later backwards to add to.
    holds_whole_model = keeps_reduced_gradients = False

    @classmethod
    def find(cls, modules: list[Any], optimizers: list[Any]) -> "Engine | None":
        """Give an adapter if the user's modules and optimizers show the engine to be in use."""
        raise NotImplementedError

    def begin_forward(self, outermost: nn.Module) -> None:
        """Note that an observed training forward begins at this module."""

    def end_backward(self) -> None:
        """Note that a backward has ended, with its reductions."""

    def replicated_parameters(self, groups: frozenset[Ranks]) -> Container[int] | None:
        """Give the ids of the parameters that the ranks keep equal, if the engine knows all others to be each rank's own."""
        return None

    def optimizer_for(self, optimizer: Any) -> Any:
        """What to follow in place of an optimizer that the user gave."""
        return optimizer

    def own_optimizers(self) -> list[Any]:
        """For a user who gave none."""
        return []

    def accessor(self, parameter: torch.Tensor, spec: ShardSpec | None) -> ParamAccessor | None:
        return None

    def is_reducing(self) -> bool:
        """Whether the gradients of the running backward go to a reduction, and the next one starts afresh."""
        return False

    def backward_scale(self) -> torch.Tensor | None:
        return None

    def attach(self, patches: Patches, listener: EngineListener) -> None: ...
