"""Which part of a whole tensor a rank has."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

Ranks = tuple[int, ...]


class ShardSpec(NamedTuple):
    """Ranks with the same `part` have replicas; different parts do not overlap. All of the tensor is the part ""."""

    shape: tuple[int, ...]
    size: int
    part: str = ""
    # The ranks, this one included, that have other parts.
    split_over: frozenset[int] = frozenset()
    # The reduction that is still to be done, if this is only one of its terms.
    partial: str = ""
    terms: int = 1
    # Other ranks have another tensor under this name, as they do of an expert.
    is_own: bool = False
    # Another pipeline stage has it too, and counts it.
    is_borrowed: bool = False

    def sliced(self, start: int, size: int, over: Iterable[int]) -> "ShardSpec":
        """A stretch of this part's elements, where the ranks `over` share them out."""
        part = self.part if size == self.size else f"{self.part} [{start}:{start + size}]".lstrip()
        return self._replace(size=size, part=part, split_over=self.split_over.union(over))


# A plain tensor on this rank. With no placement it is whole.
LocalShard = tuple[torch.Tensor, ShardSpec | None]


def whole(shape: Sequence[int]) -> ShardSpec:
    return ShardSpec(tuple(shape), math.prod(shape))


def marked_spec(parameter: torch.Tensor, tp_ranks: Sequence[int] | None, rank: int) -> ShardSpec | None:
    """What a parameter's attributes say, by the convention that Megatron, DeepSpeed and msProbe share."""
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
