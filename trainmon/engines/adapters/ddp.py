"""This module adapts `DistributedDataParallel`, which reduces the gradients at the end of a backward."""

import weakref
from collections.abc import Container
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from trainmon.engines import private
from trainmon.engines.distributed import is_distributed, ranks_of
from trainmon.engines.engine import Engine
from trainmon.engines.members import all_modules
from trainmon.engines.shard_spec import Ranks

_active_ddp = private.find(
    "torch.nn.parallel:DistributedDataParallel._get_active_ddp_module",
    "a DDP wrapper that was not passed",
    lambda: None,
)


class DDPAdapter(Engine):
    """`DDPAdapter` finds DDP wrappers as they run, since users often pass the monitor the wrapped module."""

    wrappers = ("torch.nn.parallel", "DistributedDataParallel"), ("torch.nn.parallel", "DataParallel")

    @classmethod
    def find(cls, modules: list[Any], optimizers: list[Any]) -> Engine:
        return cls(modules)

    def __init__(self, modules: list[Any]) -> None:
        self.holds_whole_model = any(isinstance(module, DistributedDataParallel) for module in modules)
        self._within = WeakIdKeyDictionary()
        self._known: set[int] = set()
        # The ids of the parameters that the wrappers replicate are keyed by the size of the wrapper's process group.
        self._replicated: dict[int, set[int]] = {}
        # For each wrapper that has run since the last backward, this dict records whether it ran outside `no_sync`.
        self._syncs: dict[int, bool] = {}
        self._is_after_backward = False
        # A wrapper that the monitor was given declares replicas, even if the loop bypasses it.
        for module in modules:
            if isinstance(module, DistributedDataParallel):
                self._register(module)

    def _register(self, ddp: DistributedDataParallel) -> None:
        self._known.add(id(ddp))
        self.reduces_copies = not ddp.gradient_as_bucket_view and (self.reduces_copies or not self.has_reducer)
        self.has_reducer = self.keeps_reduced_gradients = True
        self.groups = [*self.groups, ranks := ranks_of(ddp.process_group)]
        kept = (id(one) for name, one in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore)
        self._replicated.setdefault(len(ranks), set()).update(kept)

    def _wrappers_of(self, outermost: nn.Module) -> list[DistributedDataParallel]:
        around = _active_ddp()
        if around is not None or not is_distributed():
            return [] if around is None else [around]
        if outermost not in self._within:
            found = (one for one in all_modules(outermost) if isinstance(one, DistributedDataParallel))
            self._within[outermost] = list(map(weakref.ref, found))
        return [ddp for reference in self._within[outermost] if (ddp := reference()) is not None]

    def begin_forward(self, outermost: nn.Module) -> None:
        for ddp in self._wrappers_of(outermost):
            if self._is_after_backward:
                self._syncs, self._is_after_backward = {}, False
            self._syncs[id(ddp)] = ddp.require_backward_grad_sync
            self.has_communication_hook |= bool(getattr(ddp, "_comm_hooks", ()))
            if id(ddp) not in self._known:
                self._register(ddp)

    def end_backward(self) -> None:
        self._is_after_backward = True

    def is_reducing(self) -> bool:
        return any(self._syncs.values())

    def replicated_parameters(self, groups: frozenset[Ranks]) -> Container[int] | None:
        # Under DDP alone, a parameter that is replicated on fewer ranks or on none is an expert or a local head.
        return self._replicated[max(self._replicated)] if self.groups and groups.issubset(self.groups) else None
