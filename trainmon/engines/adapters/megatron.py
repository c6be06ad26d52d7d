"""This module adapts megatron-core, which reduces `main_grad` bucket by bucket, during or after the backward."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from trainmon.engines.accessors import ParamAccessor, Readable, SlicedAccessor
from trainmon.engines.distributed import ranks_of
from trainmon.engines.engine import Engine, EngineListener, EngineOptimizer
from trainmon.engines.patches import Patches, is_instance
from trainmon.engines.shard_spec import LocalShard, Ranks, ShardSpec

_OPTIMIZERS = "megatron.core.optimizer.optimizer"
_DISTRIBUTED = "megatron.core.distributed"
_BUFFERS = "megatron.core.distributed.param_and_grad_buffer"


class _Accessor(SlicedAccessor):
    may_have_main_grad = True
    # With `overlap_param_gather` the other ranks' updates arrive only in the next forward.
    is_gathered_late = False

    def readable(self) -> Readable:
        return Readable.IN_HOOK if self._main_grad() is None else Readable.BEFORE_REDUCE

    def updated_weight(self) -> LocalShard | None:
        return self._stretch(self.parameter, self.start) if self.is_gathered_late else self.weight()

    def reduced_gradient(self) -> LocalShard | None:
        local = self.local_gradient()
        return local and self._stretch(local[0], self.start)

    def consumed_gradient(self) -> LocalShard | None:
        return super().consumed_gradient() or self.share_of(getattr(self.master, "decoupled_grad", None))

    def share_of(self, tensor: torch.Tensor | None) -> LocalShard | None:
        is_flat = self.master is None or self.master.shape != self.parameter.shape
        return super().share_of(tensor) if is_flat or tensor is None else (tensor, self.owned)


def _links(optimizer: Any) -> list[Any]:
    """Return the optimizers that a chained optimizer consists of, leaving out stubs."""
    chain = getattr(optimizer, "chained_optimizers", None)
    if chain is None:
        return [] if getattr(optimizer, "is_stub_optimizer", False) else [optimizer]
    return [link for part in chain for link in _links(part)]


def _parameters(link: Any) -> Iterator[torch.Tensor]:
    if hasattr(link, "model_param_gbuf_map"):
        groups = [buffer.params for buffer in link.buffers]
    elif hasattr(link, "float16_groups"):
        groups = [*link.float16_groups, *link.fp32_from_fp32_groups]
    else:
        groups = [group["params"] for group in link.param_groups]
    return (parameter for group in groups for parameter in group)


def _loss_scale(optimizer: Any) -> torch.Tensor | None:
    has_scaler = any(getattr(link, "grad_scaler", None) for link in _links(optimizer))
    return optimizer.get_loss_scale() if has_scaler else None


def _engine_optimizer(optimizer: Any) -> EngineOptimizer:
    links = _links(optimizer)
    parameters = list(dict.fromkeys(parameter for link in links for parameter in _parameters(link)))
    inner = [link.optimizer for link in links]
    return EngineOptimizer(optimizer, inner, parameters, lambda: _loss_scale(optimizer), lambda result: not result[0])


def _group(wrappers: list[Any], attribute: str, from_state: Callable[[Any], Any]) -> Ranks | None:
    group = next((vars(wrapper)[attribute] for wrapper in wrappers if attribute in vars(wrapper)), None)
    state = sys.modules["megatron.core.parallel_state"]
    if group is None and state.model_parallel_is_initialized():
        group = from_state(state)
    return None if group is None else ranks_of(group)


class MegatronAdapter(Engine):
    """`MegatronAdapter` supports megatron-core's DDP wrapper and its plain, distributed and chained optimizers."""

    wrappers = (
        (f"{_DISTRIBUTED}.data_parallel_base", "_BaseDataParallel"),
        ("megatron.core.transformer.module", "Float16Module"),
    )
    has_reducer = reduces_late = True

    @classmethod
    def find(cls, modules: list[Any], optimizers: list[Any]) -> Engine | None:
        wrappers = [module for module in modules if is_instance(module, _DISTRIBUTED, "DistributedDataParallel")]
        own = [optimizer for optimizer in optimizers if is_instance(optimizer, _OPTIMIZERS, "MegatronOptimizer")]
        return cls(wrappers, own) if wrappers or own else None

    def __init__(self, wrappers: list[Any], optimizers: list[Any]) -> None:
        self._wrappers = wrappers
        self._optimizers = {optimizer: _engine_optimizer(optimizer) for optimizer in optimizers}
        self._links: dict[int, Any] = {}
        for link in (link for optimizer in optimizers for link in _links(optimizer)):
            # Distributed optimizers may share buffers, so a parameter belongs to the optimizer that owns a slice of it.
            self._links = {id(parameter): link for parameter in _parameters(link)} | self._links
            self._links.update((id(parameter), link) for parameter in getattr(link, "model_param_group_index_map", ()))
        self.tp_ranks = _group(wrappers, "tp_group", lambda state: state.get_tensor_model_parallel_group())
        self.pp_ranks = _group(wrappers, "pp_group", lambda state: state.get_pipeline_model_parallel_group())
        data = _group(wrappers, "dp_cp_group", lambda state: state.get_data_parallel_group(with_context_parallel=True))
        instances = _group(wrappers, "inter_dist_opt_group", lambda _: None)
        self.groups = [ranks for ranks in (self.tp_ranks, data, instances) if ranks]

    def optimizer_for(self, optimizer: Any) -> Any:
        return self._optimizers.get(optimizer, optimizer)

    def accessor(self, parameter: torch.Tensor, spec: ShardSpec | None) -> ParamAccessor | None:
        link: Any = self._links.get(id(parameter))
        if link is None and "main_grad" not in vars(parameter):
            return None
        accessor = _Accessor(parameter, spec)
        if not hasattr(link, "model_param_gbuf_map"):
            accessor.own(0, parameter.numel(), (), vars(parameter).get("main_param", parameter), 0)
            return accessor
        over = ranks_of(link.data_parallel_group)
        accessor.is_gathered_late = link.ddp_config.overlap_param_gather
        if parameter in link.model_param_group_index_map:
            group, index = link.model_param_group_index_map[parameter]
            stretch = link._get_model_param_range_map(parameter)["param"]
            accessor.own(stretch.start, stretch.size, over, link.optimizer.param_groups[group]["params"][index], 0)
        else:
            accessor.own(0, 0, over, None, 0)
        return accessor

    def backward_scale(self) -> torch.Tensor | None:
        return next((wrapped.loss_scale() for wrapped in self._optimizers.values()), None)

    def attach(self, patches: Patches, listener: EngineListener) -> None:
        def start_reduction(method: Callable[..., Any], buckets: Any, *args: Any, **kwargs: Any) -> Any:
            if buckets.grad_reduce_handle is None:
                listener.on_pre_reduce(buckets.params)
            return method(buckets, *args, **kwargs)

        patches.wrap(sys.modules[_BUFFERS]._ParamAndGradBucketGroup, "start_grad_sync", start_reduction)
        for wrapper in () if self._optimizers else self._wrappers:
            patches.after(wrapper, "finish_grad_sync", lambda *_, wrapper=wrapper: listener.on_reduced(wrapper))
