"""Where a rank keeps one parameter's weight, gradients and optimizer state. Each method may find none."""

from enum import Enum

import torch

from trainmon.engines.dtensor import is_split, local_shard
from trainmon.engines.shard_spec import LocalShard, ShardSpec, whole


class Readable(Enum):
    """When a parameter's local gradient is complete, and no reduction has touched it yet."""

    IN_HOOK = 0
    AFTER_BACKWARD = 1
    BEFORE_REDUCE = 2


class ParamAccessor:
    """A parameter as plain PyTorch keeps it. `master` is the tensor that a torch optimizer steps in its place."""

    # Whether other ranks have other elements of its reduced gradient, or other experts under its name.
    is_split = False
    # Whether the engine takes the gradient away in a hook of its own.
    needs_first_hook = False
    may_have_main_grad = False

    def __init__(self, parameter: torch.Tensor, spec: ShardSpec | None = None) -> None:
        self.parameter = parameter
        self.master: torch.Tensor | None = parameter
        self.spec = spec
        self.is_split = spec is not None and (spec.is_own or bool(spec.part))

    def readable(self) -> Readable:
        """With a reducer about."""
        return Readable.IN_HOOK if self._main_grad() is None else Readable.AFTER_BACKWARD

    def leaf(self) -> torch.Tensor | None:
        """The tensor whose gradient autograd accumulates."""
        return self.parameter

    def _shard(self, tensor: torch.Tensor | None) -> LocalShard | None:
        return None if tensor is None else (tensor, self.spec)

    def _main_grad(self) -> torch.Tensor | None:
        return vars(self.parameter).get("main_grad") if self.may_have_main_grad else None

    def weight(self) -> LocalShard | None:
        return self._shard(self.parameter)

    def updated_weight(self) -> LocalShard | None:
        return self.weight()

    def master_weight(self) -> LocalShard | None:
        return self.share_of(self.master)

    def local_gradient(self) -> LocalShard | None:
        main = self._main_grad()
        return self._shard(self.parameter.grad if main is None else main)

    def reduced_gradient(self) -> LocalShard | None:
        """Before clipping, with any loss scale still in it."""
        return self.local_gradient()

    def consumed_gradient(self) -> LocalShard | None:
        gradient = self.parameter.grad
        return self._shard(self._main_grad() if gradient is None else gradient)

    def share_of(self, tensor: torch.Tensor | None) -> LocalShard | None:
        """This parameter's share of the master, or of a tensor of its state."""
        return self._shard(tensor)


class DTensorAccessor(ParamAccessor):
    def __init__(self, parameter: torch.Tensor) -> None:
        super().__init__(parameter)
        self.is_split = is_split(parameter)

    def _shard(self, tensor: torch.Tensor | None) -> LocalShard | None:
        return None if tensor is None else local_shard(tensor)


class SlicedAccessor(ParamAccessor):
    """The optimizer steps a flat master, in which this rank's stretch of the parameter, if any, is at `offset`."""

    def __init__(self, parameter: torch.Tensor, spec: ShardSpec | None) -> None:
        super().__init__(parameter, spec)
        self.master = None
        self.owned = spec or whole(parameter.shape)
        self.start = self.offset = 0

    def own(self, start: int, size: int, over: tuple[int, ...], master: torch.Tensor | None, offset: int) -> None:
        """The ranks `over` share the parameter out, and this one has `size` elements from `start`."""
        self.owned = self.owned.sliced(start, size, over)
        self.start, self.master, self.offset = start, master if size else None, offset
        self.is_split |= len(over) > 1

    def _stretch(self, tensor: torch.Tensor | None, offset: int) -> LocalShard | None:
        size = self.owned.size
        if tensor is None or not size or tensor.numel() < offset + size:
            return None
        return tensor.detach().reshape(-1)[offset : offset + size], self.owned

    def consumed_gradient(self) -> LocalShard | None:
        return None if self.master is None else self.share_of(self.master.grad)

    def share_of(self, tensor: torch.Tensor | None) -> LocalShard | None:
        if tensor is None or self.master is None or tensor.numel() != self.master.numel():
            return None
        return self._stretch(tensor, self.offset)


def added(accumulated: torch.Tensor | None, gradient: torch.Tensor | None) -> torch.Tensor | None:
    """What a buffer of a wider dtype will hold once the engine has added this backward's gradient to it."""
    if accumulated is None or gradient is None:
        return gradient if accumulated is None else accumulated
    return accumulated.detach().view(gradient.shape) + gradient.detach()
