"""This module describes which part of a whole tensor a rank holds."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

Ranks = tuple[int, ...]


class ShardSpec(NamedTuple):
    """A `ShardSpec` describes a rank's part, with `size` elements, of a tensor whose global shape is `shape`.

    Ranks with the same `part` hold replicas, and different parts do not overlap. The whole tensor is the part "". The
    ranks `split_over`, which include this rank, hold the parts. If `partial` names a pending reduction, the local
    tensor is one of that reduction's `terms` terms.
    """

    shape: tuple[int, ...]
    size: int
    part: str = ""
    split_over: frozenset[int] = frozenset()
    partial: str = ""
    terms: int = 1
    # A tensor is a rank's own if other ranks have a different tensor under its name, as they do for an expert.
    is_own: bool = False
    # A tensor is borrowed if another pipeline stage also holds it and counts it.
    is_borrowed: bool = False

    def sliced(self, start: int, size: int, over: Iterable[int]) -> "ShardSpec":
        """Return the spec of `size` elements from `start` within this part, which the ranks `over` shard further."""
        part = self.part if size == self.size else f"{self.part} [{start}:{start + size}]".lstrip()
        return self._replace(size=size, part=part, split_over=self.split_over.union(over))


# A local shard pairs a plain tensor on this rank with its spec. A spec of None means that the tensor is whole.
LocalShard = tuple[torch.Tensor, ShardSpec | None]


def whole(shape: Sequence[int]) -> ShardSpec:
    """Return the spec of an unsharded tensor."""
    return ShardSpec(tuple(shape), math.prod(shape))


def marked_spec(parameter: torch.Tensor, tp_ranks: Sequence[int] | None, rank: int) -> ShardSpec | None:
    """Return the spec that a parameter's attributes imply, or None for an ordinary parameter.

    Megatron, DeepSpeed and msProbe share these attributes by convention.
    """
    marks = vars(parameter)
    spec = whole(marks.get("ds_shape", ()) or (() if torch.nn.parameter.is_lazy(parameter) else parameter.shape))
    if marks.get("allreduce") is False or (marks.get("tensor_model_parallel") and tp_ranks is None):
        return spec._replace(is_own=True)
    if marks.get("tensor_model_parallel") and tp_ranks and len(tp_ranks) > 1:
        shape = list(spec.shape or (1,))
        shape[marks.get("partition_dim", 0)] *= len(tp_ranks)
        part = f"{tp_ranks.index(rank)}/{len(tp_ranks)}"
        spec = spec._replace(shape=tuple(shape), part=part, split_over=frozenset(tp_ranks))
    is_borrowed = marks.get("shared") is True
    return spec._replace(is_borrowed=is_borrowed) if spec.part or is_borrowed else None
