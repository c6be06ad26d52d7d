"""DeepSpeed. But for ZeRO 0 in fp32, its optimizer wraps the user's, which then steps flat fp32 masters."""

import sys
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch

from trainmon.engines.distributed import ranks_of
from trainmon.engines.engine import Driver, Engine, Listener
from trainmon.engines.holding import Holding, SlicedHolding, added
from trainmon.engines.patches import Patches, is_instance
from trainmon.engines.placement import Piece, Placement, whole
from trainmon.errors import ConfigError

_BASES = "deepspeed.runtime.base_optimizer"


class _Holding(SlicedHolding):
    """ZeRO 0 in 16-bit: every rank has all of it."""

    needs_first_hook = True

    def local_gradient(self) -> Piece | None:
        marks = vars(self.parameter)
        wider = marks.get("grad_accum")
        return self._piece(added(marks.get("_hp_grad") if wider is None else wider, self.parameter.grad))

    def reduced_gradient(self) -> Piece | None:
        return self._piece(self.parameter.grad)


class _SharedState(_Holding):
    """ZeRO 1 and 2: the weight is whole, and the rest is shared out."""

    def __init__(self, parameter: Any, placed: Placement | None, master: torch.Tensor) -> None:
        super().__init__(parameter, placed)
        self._mapping = mapping = parameter._hp_mapping
        over = ranks_of(parameter._dp_group)
        if mapping is None:
            self.own(0, 0, over, None, 0)
        else:
            stretch = mapping.lp_fragment_address
            self.own(stretch.start, stretch.numel, over, master, mapping.hp_fragment_address.start)

    def reduced_gradient(self) -> Piece | None:
        if self.master is None:
            return None
        gradient = self._mapping.get_lp_grad_fragment(vars(self.parameter)["_index_in_param_group"])
        return self._stretch(gradient, 0 if gradient.numel() == self.owned.size else self.start)


class _SharedWeight(_Holding):
    """ZeRO 3: each rank has an equal stretch of everything, and the last ones are padded."""

    def __init__(self, parameter: Any, placed: Placement | None, place: tuple[Any, int, int] | None) -> None:
        super().__init__(parameter, placed or whole(parameter.ds_shape))
        self._place = place
        length = parameter.ds_tensor.ds_numel
        start = length * torch.distributed.get_rank(parameter.ds_process_group)
        size = min(length, max(0, parameter.ds_numel - start))
        master, offset = None, 0
        if place is not None:
            zero, group, _ = place
            master, offset = (
                zero.fp32_partitioned_groups_flat[group],
                zero.grad_position[zero.get_param_id(parameter)][1],
            )
        self.own(start, size, ranks_of(parameter.ds_process_group), master, offset)

    def weight(self) -> Piece | None:
        return self._stretch(vars(self.parameter)["ds_tensor"], 0)

    def reduced_gradient(self) -> Piece | None:
        if self._place is None:
            return None
        zero, group, index = self._place
        return (
            self.consumed_gradient()
            if zero.offload_optimizer
            else self._stretch(zero.averaged_gradients[group][index], 0)
        )


def _model_groups(optimizer: Any) -> list[list[torch.Tensor]]:
    return next(
        vars(optimizer)[name] for name in ("bit16_groups", "bf16_groups", "fp16_groups") if name in vars(optimizer)
    )


def _loss_scale(optimizer: Any) -> torch.Tensor | None:
    if not any(parameter.dtype is torch.float16 for group in _model_groups(optimizer) for parameter in group[:1]):
        return None
    return torch.tensor(float(optimizer.loss_scale), device="cpu")


class _DeepSpeed(Engine):
    has_reducer = reduces_late = True

    def __init__(self, engines: list[Any], wrappers: list[Any]) -> None:
        self._engines = engines
        self._drivers = {
            wrapper: Driver(
                wrapper,
                [inner for inner in (wrapper.optimizer, vars(wrapper).get("backup_optimizer")) if inner is not None],
                [parameter for group in _model_groups(wrapper) for parameter in group],
                lambda wrapper=wrapper: _loss_scale(wrapper),  # type: ignore[misc]
                lambda _, wrapper=wrapper: bool(getattr(wrapper, "overflow", False)),  # type: ignore[misc]
            )
            for wrapper in wrappers
        }
        self._places = {id(parameter): place for wrapper in wrappers for parameter, place in _places(wrapper)}
        groups = [engine.seq_data_parallel_group for engine in engines]
        groups += [wrapper.dp_process_group for wrapper in wrappers if "dp_process_group" in vars(wrapper)]
        self.groups = [ranks_of(group) for group in groups]

    def own_optimizers(self) -> list[Any]:
        return [engine for engine in self._engines if engine.basic_optimizer is not None]

    def stepper(self, optimizer: Any) -> Any:
        outer = optimizer.optimizer if optimizer in self._engines else optimizer
        return next((driver for driver in self._drivers.values() if outer in (driver.outer, *driver.inner)), outer)

    def holding(self, parameter: torch.Tensor, placed: Placement | None) -> Holding | None:
        place = self._places.get(id(parameter))
        if "ds_tensor" in vars(parameter):
            return _SharedWeight(parameter, placed, place and place[:3])
        if place is None:
            return None
        wrapper, group, index, offset = place
        own = vars(wrapper)
        if "_hp_mapping" in vars(parameter):
            masters = own.get("single_partition_of_fp32_groups") or own["fp32_groups_flat_partition"]
            return _SharedState(parameter, placed, masters[group])
        holding = _Holding(parameter, placed)
        master, offset = (
            (own["fp32_groups"][group][index], 0) if "fp32_groups" in own else (own["fp32_groups_flat"][group], offset)
        )
        holding.own(0, parameter.numel(), (), master, offset)
        return holding

    def is_reducing(self) -> bool:
        return any(
            vars(wrapper).get("partition_gradients", "grad_position" in vars(wrapper)) for wrapper in self._drivers
        )

    def backward_scale(self) -> torch.Tensor | None:
        # The versions that have `scale_if_loss` scale the loss for no optimizer that lacks it.
        scales_all = not hasattr(sys.modules[_BASES].ZeROOptimizer, "scale_if_loss")
        return next((_loss_scale(one) for one in self._drivers if scales_all or hasattr(one, "scale_if_loss")), None)

    def attach(self, patches: Patches, listener: Listener) -> None:
        for engine in (engine for engine in self._engines if engine.optimizer not in self._drivers):

            def on_reduced(*_: Any, engine: Any = engine) -> None:
                if engine.is_gradient_accumulation_boundary():
                    listener.on_reduced(engine)

            patches.after(engine, "allreduce_gradients", on_reduced)


def _places(wrapper: Any) -> Iterator[tuple[torch.Tensor, tuple[Any, int, int, int]]]:
    """Each parameter's optimizer, group, index in that, and offset in the group laid flat."""
    for number, group in enumerate(_model_groups(wrapper)):
        offsets = accumulate((parameter.numel() for parameter in group), initial=0)
        for index, (parameter, offset) in enumerate(zip(group, offsets, strict=False)):
            yield parameter, (wrapper, number, index, offset)


def find(modules: list[Any], optimizers: list[Any]) -> Engine | None:
    if "deepspeed" not in sys.modules:
        return None
    given = [*modules, *optimizers]
    engines = list(dict.fromkeys(one for one in given if is_instance(one, "deepspeed", "DeepSpeedEngine")))
    outer = dict.fromkeys([*optimizers, *(engine.optimizer for engine in engines)])
    wrappers = [one for one in outer if is_instance(one, _BASES, "DeepSpeedOptimizer")]
    if engines or wrappers:
        return _DeepSpeed(engines, wrappers)
    marks = (vars(parameter) for module in modules for parameter in module.parameters(recurse=False))
    if any("_hp_mapping" in own or ("ds_tensor" in own and optimizers) for own in marks):
        raise ConfigError("this model is trained by DeepSpeed: pass the engine that deepspeed.initialize returned")
    return None
