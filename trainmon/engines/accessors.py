"""Accessors find a parameter's weight, gradients and optimizer state on this rank, wherever its engine keeps them."""

from enum import Enum

import torch

from trainmon.engines.dispatch import has_own_storage
from trainmon.engines.dtensor import is_split, local_shard
from trainmon.engines.float8 import decoded
from trainmon.engines.shard_spec import LocalShard, ShardSpec, whole


class Readable(Enum):
    """A `Readable` names the time at which a parameter's local gradient is complete and not yet reduced."""

    IN_HOOK = 0
    AFTER_BACKWARD = 1
    BEFORE_REDUCE = 2


class ParamAccessor:
    """A `ParamAccessor` finds the tensors of a parameter as plain PyTorch keeps them.

    A method returns None if this rank does not have the tensor. `master` is the tensor that a torch optimizer steps for
    the parameter. `is_split` is true if other ranks hold other elements of the reduced gradient, or other experts under
    the same name. `needs_first_hook` is true if the engine removes the gradient in a hook of its own.
    """

    is_split = False
    needs_first_hook = False
    may_have_main_grad = False

    def __init__(self, parameter: torch.Tensor, spec: ShardSpec | None = None) -> None:
        self.parameter = parameter
        self.master: torch.Tensor | None = parameter
        self.spec = spec
        self.is_split = spec is not None and (spec.is_own or bool(spec.part))

    @property
    def is_plain(self) -> bool:
        """Return whether the weight is the whole parameter, and every gradient is its `grad`."""
        return type(self) is ParamAccessor and self.spec is None and self._main_grad() is None

    def readable(self) -> Readable:
        """Return when to read the local gradient in a distributed job, where a reduction may overwrite it."""
        return Readable.IN_HOOK if self._main_grad() is None else Readable.AFTER_BACKWARD

    def leaf(self) -> torch.Tensor | None:
        """Return the leaf tensor into which autograd accumulates the parameter's gradient."""
        return self.parameter

    def _shard(self, tensor: torch.Tensor | None) -> LocalShard | None:
        return None if tensor is None else (tensor, self.spec)

    def _main_grad(self) -> torch.Tensor | None:
        return vars(self.parameter).get("main_grad") if self.may_have_main_grad else None

    def weight(self) -> LocalShard | None:
        return self._shard(self.parameter)

    def updated_weight(self) -> LocalShard | None:
        """Return the elements of the weight that are up to date right after an optimizer step."""
        return self.weight()

    def master_weight(self) -> LocalShard | None:
        return self.share_of(self.master)

    def local_gradient(self) -> LocalShard | None:
        """Return the gradient that this rank has accumulated. `readable` says when it is still unreduced."""
        main = self._main_grad()
        return self._shard(self.parameter.grad if main is None else main)

    def reduced_gradient(self) -> LocalShard | None:
        """Return the gradient after its reduction and before clipping, with any loss scale still in it."""
        return self.local_gradient()

    def consumed_gradient(self) -> LocalShard | None:
        """Return the gradient that the torch optimizer reads in its step."""
        gradient = self.parameter.grad
        return self._shard(self._main_grad() if gradient is None else gradient)

    def share_of(self, tensor: torch.Tensor | None) -> LocalShard | None:
        """Return this parameter's elements of `tensor`, which is the master or a tensor of its optimizer state."""
        return self._shard(tensor)


class DTensorAccessor(ParamAccessor):
    """A `DTensorAccessor` finds the local tensors of a DTensor parameter."""

    def __init__(self, parameter: torch.Tensor) -> None:
        super().__init__(parameter)
        self.is_split = is_split(parameter)

    def _shard(self, tensor: torch.Tensor | None) -> LocalShard | None:
        return None if tensor is None else local_shard(tensor)


class SlicedAccessor(ParamAccessor):
    """A `SlicedAccessor` serves a parameter whose optimizer steps a flat master.

    This rank's slice, if it has one, begins at `start` in the flattened parameter and at `offset` in the master.
    """

    def __init__(self, parameter: torch.Tensor, spec: ShardSpec | None) -> None:
        super().__init__(parameter, spec)
        self.master = None
        self.owned = spec or whole(parameter.shape)
        self.start = self.offset = 0

    def own(self, start: int, size: int, over: tuple[int, ...], master: torch.Tensor | None, offset: int) -> None:
        """Record that the ranks `over` shard the parameter, and that this rank owns `size` elements from `start`."""
        self.owned = self.owned.sliced(start, size, over)
        self.start, self.master, self.offset = start, master if size else None, offset
        self.is_split |= len(over) > 1

    def _stretch(self, tensor: torch.Tensor | None, offset: int) -> LocalShard | None:
        size = self.owned.size
        if tensor is None or not size or tensor.numel() < offset + size:
            return None
        if has_own_storage(tensor := decoded(tensor)):
            return tensor, self.owned  # A quantized subclass may refuse a reshape. Its row names the reason.
        return tensor.detach().reshape(-1)[offset : offset + size], self.owned

    def consumed_gradient(self) -> LocalShard | None:
        return None if self.master is None else self.share_of(self.master.grad)

    def share_of(self, tensor: torch.Tensor | None) -> LocalShard | None:
        if tensor is None or self.master is None or tensor.numel() != self.master.numel():
            return None
        return self._stretch(tensor, self.offset)


def added(accumulated: torch.Tensor | None, gradient: torch.Tensor | None) -> torch.Tensor | None:
    """Return what an engine's accumulation buffer will hold once the engine has added `gradient` to it."""
    if accumulated is None or gradient is None:
        return gradient if accumulated is None else accumulated
    return accumulated.detach().view(gradient.shape) + gradient.detach()
