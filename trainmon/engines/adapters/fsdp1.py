"""This module adapts FSDP1 (`FullyShardedDataParallel`), which shards one flat tensor of parameters per unit."""

from itertools import accumulate
from typing import Any

import torch
from torch import nn

from trainmon.engines.accessors import ParamAccessor, SlicedAccessor
from trainmon.engines.distributed import ranks_of
from trainmon.engines.engine import Engine
from trainmon.engines.patches import is_instance
from trainmon.engines.shard_spec import LocalShard, whole


class _Accessor(SlicedAccessor):
    needs_first_hook = True  # A unit's parameters share one leaf, so their hooks cannot all be last.

    def __init__(self, handle: Any, index: int, in_unsharded: int) -> None:
        self._flat = flat = handle.flat_param
        self._in_unsharded = in_unsharded
        is_original = flat._params is not None
        # The unit knows only the local shard of a tensor-parallel parameter.
        self._whole = whole(flat._shapes[index])._replace(is_own=flat._param_extensions[index] is not None)
        super().__init__(flat._params[index] if is_original else flat, self._whole)
        shard = flat._shard_param_infos[index]
        self._in_shard = shard.offset_in_shard or 0
        over = ranks_of(handle.process_group) if handle.uses_sharded_strategy else ()
        offset = 0 if is_original else self._in_shard
        self.own(shard.intra_param_start_idx or 0, shard.numel_in_shard or 0, over, self.parameter, offset)

    def leaf(self) -> torch.Tensor:
        return self._flat

    def weight(self) -> LocalShard | None:
        return self._stretch(getattr(self._flat, "_local_shard", self._flat), self._in_shard)

    def local_gradient(self) -> LocalShard | None:
        if self._flat.grad is None or not self.parameter.requires_grad:
            return None
        flat = self._flat.grad.detach().narrow(0, self._in_unsharded, self._whole.size)
        return flat.view(self._whole.shape), self._whole

    def reduced_gradient(self) -> LocalShard | None:
        return self.consumed_gradient()


class FSDP1Adapter(Engine):
    """`FSDP1Adapter` locates each original parameter in its unit's flat parameter, and hides the flat parameter."""

    has_reducer = True

    @classmethod
    def find(cls, modules: list[Any], optimizers: list[Any]) -> Engine | None:
        wrappers = (one for one in modules if is_instance(one, "torch.distributed.fsdp", "FullyShardedDataParallel"))
        units = [wrapper for wrapper in wrappers if wrapper._handle is not None]
        return cls(units) if units else None

    def __init__(self, units: list[Any]) -> None:
        self._units = units
        groups = (group for unit in units for group in (unit.process_group, getattr(unit, "_inter_node_pg", None)))
        self.groups = [ranks_of(group) for group in dict.fromkeys(groups) if group is not None]
        swapped: dict[nn.Module, dict[str, ParamAccessor | None]] = {}
        for unit in units:
            flat = unit._handle.flat_param
            starts = accumulate(flat._numels_with_padding, initial=0)
            real = [start for start, is_padding in zip(starts, flat._is_padding_mask, strict=False) if not is_padding]
            for index, (info, start) in enumerate(zip(flat._param_infos, real, strict=True)):
                swapped.setdefault(info.module, {})[info.param_name] = _Accessor(unit._handle, index, start)
            for tied in flat._shared_param_infos:
                swapped.setdefault(tied.module, {})[tied.param_name] = swapped[tied.prim_module][tied.prim_param_name]
            swapped.setdefault(unit.module, {})["_flat_param"] = None
            swapped.setdefault(unit._fsdp_wrapped_module, {})["_flat_param"] = None
        self.swapped = swapped

    def is_reducing(self) -> bool:
        return any(unit._sync_gradients for unit in self._units)
