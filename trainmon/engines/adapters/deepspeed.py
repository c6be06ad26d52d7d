"""This module adapts DeepSpeed, which wraps the user's optimizer to step fp32 masters, except under ZeRO 0 in fp32."""

import sys
from itertools import accumulate, chain
from typing import Any

import torch

from trainmon.engines.accessors import ParamAccessor, SlicedAccessor, added
from trainmon.engines.distributed import ranks_of
from trainmon.engines.engine import Engine, EngineListener, EngineOptimizer
from trainmon.engines.members import own_parameters
from trainmon.engines.patches import Patches, is_instance
from trainmon.engines.shard_spec import LocalShard, ShardSpec, whole
from trainmon.schema.errors import ConfigError

_BASES = "deepspeed.runtime.base_optimizer"
_MODEL_GROUPS = ("bit16_groups", "bf16_groups", "fp16_groups")


def _wait_for_device() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


class _Group:
    """A `_Group` reads one parameter group of a DeepSpeed optimizer, whose attribute names vary by class."""

    def __init__(self, wrapper: Any, number: int) -> None:
        self.wrapper, self._number = wrapper, number
        self.parameters = self.own(*_MODEL_GROUPS)
        self.starts = list(accumulate((parameter.numel() for parameter in self.parameters), initial=0))
        self._chunk_at: dict[int, int] = {}

    def own(self, *names: str) -> Any:
        """Return this group's entry in the first of the lists `names` that the optimizer has, or else None."""
        return next((vars(self.wrapper)[name][self._number] for name in names if name in vars(self.wrapper)), None)

    @property
    def master(self) -> torch.Tensor:
        names = "single_partition_of_fp32_groups", "fp32_groups_flat_partition", "fp32_partitioned_groups_flat"
        return self.own(*names, "fp32_groups_flat")

    def reduced_gradient(self, offset: int) -> tuple[torch.Tensor | None, int]:
        """Return the tensor that holds the reduced gradient for `offset` in the master, and the offset within it."""
        if vars(self.wrapper).get("cpu_offload") or vars(self.wrapper).get("offload_optimizer"):
            # The copies to the host do not block, and DeepSpeed waits for them only within its step.
            getattr(self.wrapper, "_wait_for_offload_copies", _wait_for_device)()
            return self.master.grad, offset
        if (flat := self.own("fp32_groups_gradient_flat_partition")) is not None:
            return flat, offset
        chunks = self.wrapper.averaged_gradients.get(self._number)
        if chunks and not self._chunk_at:
            starts = accumulate((chunk.numel() for chunk in chunks), initial=0)
            self._chunk_at = {start: index for index, start in enumerate(starts)}
        return chunks[self._chunk_at[offset]] if chunks else None, 0


class _Replica(SlicedAccessor):
    """A `_Replica` serves a parameter under ZeRO 0 in 16 bits, where every rank holds the whole parameter."""

    needs_first_hook = True

    def local_gradient(self) -> LocalShard | None:
        marks = vars(self.parameter)
        wider = marks.get("grad_accum")
        return self._shard(added(marks.get("_hp_grad") if wider is None else wider, self.parameter.grad))

    def reduced_gradient(self) -> LocalShard | None:
        return self._shard(self.parameter.grad)


class _Shared(_Replica):
    """A `_Shared` serves a parameter under ZeRO 1 to 3, which shard the reduced gradient and the optimizer state."""

    group: _Group

    def reduced_gradient(self) -> LocalShard | None:
        return None if self.master is None else self._stretch(*self.group.reduced_gradient(self.offset))


class _SharedWeight(_Shared):
    """A `_SharedWeight` serves a parameter under ZeRO 3, which also shards the weight."""

    def weight(self) -> LocalShard | None:
        return self._stretch(vars(self.parameter)["ds_tensor"], 0)


def _zero_0(parameter: torch.Tensor, spec: ShardSpec | None, group: _Group, index: int) -> ParamAccessor:
    accessor, masters = _Replica(parameter, spec), group.own("fp32_groups")
    place = (group.master, group.starts[index]) if masters is None else (masters[index], 0)
    accessor.own(0, parameter.numel(), (), *place)
    return accessor


def _zero_1_or_2(parameter: torch.Tensor, spec: ShardSpec | None, group: _Group) -> ParamAccessor:
    """Build an accessor for ZeRO 1 or 2, where each rank owns an equal slice of the group's flat weight tensor.

    The slice is computed from storage offsets, since DeepSpeed's `_hp_mapping` is wrong under `round_robin_gradients`.
    """
    flat, ranks = group.own("bit16_groups_flat", "bf16_groups_flat"), group.own("real_dp_process_group")
    length = flat.numel() // ranks.size()
    at = int(parameter.storage_offset() - flat.storage_offset()) - length * ranks.rank()
    first, stop = max(at, 0), min(at + parameter.numel(), length)
    accessor = _Shared(parameter, spec)
    accessor.group = group
    accessor.own(first - at, max(0, stop - first), ranks_of(ranks), group.master, first)
    return accessor


def _zero_3(parameter: Any, spec: ShardSpec | None, group: _Group | None) -> ParamAccessor:
    """Build an accessor for ZeRO 3, where each rank owns an equal slice of each parameter, padded at the end.

    `group` is None for a frozen parameter.
    """
    ranks, length = parameter.ds_process_group, parameter.ds_tensor.ds_numel
    start = length * torch.distributed.get_rank(ranks)
    accessor, master, offset = _SharedWeight(parameter, spec or whole(parameter.ds_shape)), None, 0
    if group is not None:
        accessor.group, zero = group, group.wrapper
        master, offset = group.master, zero.grad_position[zero.get_param_id(parameter)][1]
    accessor.own(start, min(length, max(0, parameter.ds_numel - start)), ranks_of(ranks), master, offset)
    return accessor


def _groups_of(wrapper: Any) -> list[_Group]:
    groups = next(vars(wrapper)[name] for name in _MODEL_GROUPS if name in vars(wrapper))
    return [_Group(wrapper, number) for number in range(len(groups))]


def _engine_optimizer(wrapper: Any, groups: list[_Group]) -> EngineOptimizer:
    parameters = [parameter for group in groups for parameter in group.parameters]
    has_scaler = any(parameter.dtype is torch.float16 for parameter in parameters)
    return EngineOptimizer(
        wrapper,
        [inner for inner in (wrapper.optimizer, vars(wrapper).get("backup_optimizer")) if inner is not None],
        parameters,
        lambda: torch.tensor(float(wrapper.loss_scale), device="cpu") if has_scaler else None,
        lambda _: bool(getattr(wrapper, "overflow", False)),
    )


class DeepSpeedAdapter(Engine):
    """`DeepSpeedAdapter` supports DeepSpeed engines and their optimizers under ZeRO stages 0 to 3."""

    wrappers = (("deepspeed", "DeepSpeedEngine"),)
    has_reducer = reduces_late = True

    @classmethod
    def find(cls, modules: list[Any], optimizers: list[Any]) -> Engine | None:
        if "deepspeed" not in sys.modules:
            return None
        given = [*modules, *optimizers]
        engines = list(dict.fromkeys(one for one in given if is_instance(one, "deepspeed", "DeepSpeedEngine")))
        outer = dict.fromkeys([*optimizers, *(engine.optimizer for engine in engines)])
        wrappers = [one for one in outer if is_instance(one, _BASES, "DeepSpeedOptimizer")]
        if engines or wrappers:
            return cls(engines, wrappers)
        marks = (vars(parameter) for module in modules for _, parameter in own_parameters(module))
        if any("_hp_mapping" in own or ("ds_tensor" in own and optimizers) for own in marks):
            raise ConfigError("this model is trained by DeepSpeed: pass the engine that deepspeed.initialize returned")
        return None

    def __init__(self, engines: list[Any], wrappers: list[Any]) -> None:
        self._engines = engines
        groups = {wrapper: _groups_of(wrapper) for wrapper in wrappers}
        self._optimizers = {wrapper: _engine_optimizer(wrapper, own) for wrapper, own in groups.items()}
        self._places = {
            id(parameter): (group, index)
            for group in chain(*groups.values())
            for index, parameter in enumerate(group.parameters)
        }
        owners = [*engines, *(one.deepspeed for one in wrappers if vars(one).get("deepspeed") is not None)]
        self.groups = [ranks_of(engine.seq_data_parallel_group) for engine in owners]
        self.groups += [ranks_of(one.dp_process_group) for one in wrappers if "dp_process_group" in vars(one)]

    def own_optimizers(self) -> list[Any]:
        return [engine for engine in self._engines if engine.basic_optimizer is not None]

    def optimizer_for(self, optimizer: Any) -> Any:
        outer = optimizer.optimizer if optimizer in self._engines else optimizer
        found = (wrapped for wrapped in self._optimizers.values() if outer in (wrapped.outer, *wrapped.inner))
        return next(found, outer)

    def accessor(self, parameter: torch.Tensor, spec: ShardSpec | None) -> ParamAccessor | None:
        group, index = self._places.get(id(parameter), (None, 0))
        if "ds_tensor" in vars(parameter):
            return _zero_3(parameter, spec, group)
        if group is None:
            return None
        is_shared = "real_dp_process_group" in vars(group.wrapper)
        return _zero_1_or_2(parameter, spec, group) if is_shared else _zero_0(parameter, spec, group, index)

    def is_reducing(self) -> bool:
        """Return whether an optimizer uses ZeRO 2 or 3, which reduce the gradients of every backward."""
        return any(vars(one).get("partition_gradients", "grad_position" in vars(one)) for one in self._optimizers)

    def backward_scale(self) -> torch.Tensor | None:
        # DeepSpeed versions that have `scale_if_loss` scale the loss only for optimizers with that method.
        scales_all = not hasattr(sys.modules[_BASES].ZeROOptimizer, "scale_if_loss")
        scaled = (one for one in self._optimizers.values() if scales_all or hasattr(one.outer, "scale_if_loss"))
        return next((wrapped.loss_scale() for wrapped in scaled), None)

    def attach(self, patches: Patches, listener: EngineListener) -> None:
        for engine in (engine for engine in self._engines if engine.optimizer not in self._optimizers):

            def on_reduced(*_: Any, engine: Any = engine) -> None:
                if engine.is_gradient_accumulation_boundary():
                    listener.on_reduced(engine)

            patches.after(engine, "allreduce_gradients", on_reduced)
