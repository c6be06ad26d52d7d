"""This module reads this rank's shards of many weights or gradients in one call."""

from collections.abc import Callable, Collection, Iterator
from itertools import compress, repeat
from operator import attrgetter, is_not, methodcaller
from typing import Any, NamedTuple

import torch

from trainmon.collect.buffers import RowBuffer
from trainmon.collect.model_index import ModelIndex, ParamInfo
from trainmon.collect.sharding import ShardingTracker
from trainmon.engines.accessors import ParamAccessor
from trainmon.engines.shard_spec import LocalShard, ShardSpec
from trainmon.stats.kernel import Scale


class Fetch(NamedTuple):
    """A `Fetch` finds a tensor of a parameter. `of_plain` does so with no call of Python, if no engine is involved."""

    of_accessor: Callable[[ParamAccessor], LocalShard | None]
    of_plain: Callable[[ParamInfo], torch.Tensor | None]


_PARAMETER, _GRADIENT = attrgetter("parameter"), attrgetter("parameter.grad")
WEIGHT = Fetch(methodcaller("weight"), _PARAMETER)
UPDATED_WEIGHT = Fetch(methodcaller("updated_weight"), _PARAMETER)
MASTER = Fetch(methodcaller("master_weight"), _PARAMETER)
LOCAL_GRADIENT = Fetch(methodcaller("local_gradient"), _GRADIENT)
REDUCED_GRADIENT = Fetch(methodcaller("reduced_gradient"), _GRADIENT)
CONSUMED_GRADIENT = Fetch(methodcaller("consumed_gradient"), _GRADIENT)


class Shards(NamedTuple):
    """`Shards` lists parameters, this rank's tensor of each, and the part of the whole that this tensor is."""

    params: list[ParamInfo]
    tensors: list[Any]
    specs: list[ShardSpec | None]

    def where(self, is_kept: list[bool]) -> "Shards":
        return self if all(is_kept) else Shards(*(list(compress(column, is_kept)) for column in self))  # type: ignore[arg-type]


def fetch_shards(index: ModelIndex, params: list[ParamInfo], fetch: Fetch) -> Shards:
    """Return the shards of those of `params` for which this rank has the tensor."""
    if index.is_plain:
        found = Shards(params, list(map(fetch.of_plain, params)), [None] * len(params))
    else:
        pairs = [fetch.of_accessor(param.accessor) or (None, None) for param in params]
        found = Shards(params, [tensor for tensor, _ in pairs], [spec for _, spec in pairs])
    return found.where(list(map(is_not, found.tensors, repeat(None))))


def add_shards(
    rows: RowBuffer,
    index: ModelIndex,
    sharding: ShardingTracker,
    kind: str,
    shards: Shards,
    scale: Scale = None,
    checksum: bool = False,
) -> None:
    """Read `shards` into `rows` under `kind`, and note how they are sharded."""
    rows.add_many(index.series_of(shards.params, kind), rows.table.read_many(shards.tensors, scale, checksum))
    sharding.note(kind, shards.params, shards.specs)


def with_gradient(params: Collection[ParamInfo]) -> Iterator[ParamInfo]:
    """Yield those of `params` whose `grad` is not None."""
    return compress(params, map(is_not, map(_GRADIENT, params), repeat(None)))
