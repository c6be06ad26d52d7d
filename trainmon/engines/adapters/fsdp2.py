"""This module adapts FSDP2 (`fully_shard`), which swaps a module's DTensor shards for unsharded tensors as it runs."""

from typing import Any

import torch
from torch import nn

from trainmon.engines.accessors import DTensorAccessor, ParamAccessor, added
from trainmon.engines.engine import Engine
from trainmon.engines.patches import is_instance
from trainmon.engines.shard_spec import LocalShard


class _Accessor(DTensorAccessor):
    def __init__(self, managed: Any) -> None:
        super().__init__(managed.sharded_param)
        self._managed = managed

    def leaf(self) -> torch.Tensor | None:
        return getattr(self._managed, "_unsharded_param", None)  # The first forward creates the leaf.

    def local_gradient(self) -> LocalShard | None:
        leaf = self.leaf()
        shard = self._shard(None if leaf is None else leaf.grad)
        earlier = self._shard(self._managed.unsharded_accumulated_grad)
        total = added(earlier and earlier[0], shard and shard[0])
        return None if total is None or shard is None else (total, shard[1])

    def reduced_gradient(self) -> LocalShard | None:
        return self._shard(self.parameter.grad)


class FSDP2Adapter(Engine):
    """`FSDP2Adapter` reads local gradients from the unsharded parameters, and all else from the sharded DTensors."""

    has_reducer = True

    @classmethod
    def find(cls, modules: list[Any], optimizers: list[Any]) -> Engine | None:
        states = (one._get_fsdp_state() for one in modules if is_instance(one, "torch.distributed.fsdp", "FSDPModule"))
        units = [unit for state in dict.fromkeys(states) for unit in _units_of(state) if unit is not None]
        return cls(units) if units else None

    def __init__(self, units: list[Any]) -> None:
        self._units = units
        swapped: dict[nn.Module, dict[str, ParamAccessor | None]] = {}
        for managed in (managed for unit in units for managed in unit.fsdp_params):
            accessor, info = _Accessor(managed), managed._module_info
            modules, names = [info.module, *info.shared_modules], [info.param_name, *info.shared_param_names]
            for module, name in zip(modules, names, strict=True):
                swapped.setdefault(module, {})[name] = accessor
        self.swapped = swapped

    def is_reducing(self) -> bool:
        return any(unit.reduce_grads for unit in self._units)


def _units_of(state: Any) -> list[Any]:
    return state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
