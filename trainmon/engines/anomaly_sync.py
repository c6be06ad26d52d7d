"""Lets all ranks learn of what one has found, at the cost of one small all-reduce."""

from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainmon.engines.distributed import default_store, has_peers

T = TypeVar("T")


class AnomalySync:
    def __init__(self, launch_id: str, is_member: bool) -> None:
        self.is_member = is_member and has_peers()
        self._key = f"trainmon/{launch_id}/anomaly_sync"
        if self.is_member:
            default_store().add(f"{self._key}/members", 1)

    @cached_property
    def is_complete(self) -> bool:
        """Whether every rank has joined; a collective would else hang. The first to ask decides for all."""
        if not self.is_member:
            return False
        has_all = default_store().add(f"{self._key}/members", 0) == dist.get_world_size()
        return bool(default_store().compare_set(f"{self._key}/is_complete", "", str(has_all)) == b"True")

    def gather_if_any(self, own: list[T]) -> list[T]:
        """All ranks' items; or this rank's, where not all have joined."""
        if not self.is_complete:
            return own
        count = torch.tensor([len(own)], device=dist.distributed_c10d._get_object_coll_device())
        dist.all_reduce(count)
        if not count.item():
            return []
        lists: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(lists, own)
        return [item for items in lists for item in items]
