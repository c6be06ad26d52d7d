"""This module reads this rank's shards of many weights or gradients in one call."""

from collections.abc import Callable, Iterable, Mapping
from operator import itemgetter, methodcaller

import torch

from trainmon.collect.buffers import RowBuffer
from trainmon.collect.model_index import ParamInfo
from trainmon.collect.sharding import ShardingTracker
from trainmon.engines.accessors import ParamAccessor
from trainmon.engines.shard_spec import LocalShard
from trainmon.stats.kernel import Scale

Fetch = Callable[[ParamAccessor], LocalShard | None]
Shards = Mapping[ParamInfo, LocalShard]

WEIGHT: Fetch = methodcaller("weight")
UPDATED_WEIGHT: Fetch = methodcaller("updated_weight")
MASTER: Fetch = methodcaller("master_weight")
LOCAL_GRADIENT: Fetch = methodcaller("local_gradient")
REDUCED_GRADIENT: Fetch = methodcaller("reduced_gradient")
CONSUMED_GRADIENT: Fetch = methodcaller("consumed_gradient")


def fetch_shards(params: Iterable[ParamInfo], fetch: Fetch) -> dict[ParamInfo, LocalShard]:
    return {param: shard for param in params if (shard := fetch(param.accessor)) is not None}


def tensors_of(shards: Shards) -> list[torch.Tensor]:
    return list(map(itemgetter(0), shards.values()))


def add_shards(
    rows: RowBuffer, sharding: ShardingTracker, kind: str, shards: Shards, scale: Scale = None, checksum: bool = False
) -> None:
    """Read `shards` into `rows` under `kind`, and note how they are sharded."""
    readings = rows.table.read_many(tensors_of(shards), scale, checksum)
    rows.add_many([param.series[kind] for param in shards], readings)
    sharding.note(kind, shards)
