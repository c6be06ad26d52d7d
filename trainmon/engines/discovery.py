"""This module finds, among all objects of the process, what a script would have passed to `set_monitor`."""

import gc
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from trainmon.engines.engine import parameters_of
from trainmon.engines.members import all_modules, all_parameters
from trainmon.engines.patches import is_class_of
from trainmon.engines.wrappers import wrapped_by

_DEEPSPEED = "deepspeed", "DeepSpeedEngine"
_MEGATRON_MODEL = "megatron.core.distributed", "DistributedDataParallel"
_MEGATRON_OPTIMIZER = "megatron.core.optimizer.optimizer", "MegatronOptimizer"
_STAGE = "torch.distributed.pipelining.stage", "_PipelineStageBase"


class Training(NamedTuple):
    """A `Training` has the arguments for `set_monitor`, and the outermost modules that `model` consists of."""

    model: Any
    optimizer: Any
    roots: list[nn.Module]


class Census:
    """A `Census` lists the live modules and the engines' objects. Taking one costs two full garbage collections."""

    def __init__(self) -> None:
        gc.collect()  # A model that the script has dropped must not be found.
        objects = gc.get_objects()
        # `isinstance` would ask each object for its `__class__`, which wakes lazy proxies.
        self._by_class: dict[type, list[Any]] = {kind: [] for kind in set(map(type, objects))}
        for one in objects:
            self._by_class[type(one)].append(one)
        modules = (one for kind, own in self._by_class.items() if issubclass(kind, nn.Module) for one in own)
        self.modules = [module for module in modules if "_modules" in vars(module)]

    def instances(self, module: str, name: str) -> list[Any]:
        return [one for kind, own in self._by_class.items() if is_class_of(kind, module, name) for one in own]

    def training(self, optimizers: list[Optimizer], running: nn.Module | None) -> Training | None:
        """Return the models that `optimizers` train, or None. `running` is a module that is about to be called."""
        # These two engines replace the parameters in their optimizers by flat copies.
        for engine in self.instances(*_DEEPSPEED):
            if engine.basic_optimizer in optimizers:
                return Training(engine, None, [engine])
        if (own := _outermost(self.instances(*_MEGATRON_OPTIMIZER))) and (chunks := self.instances(*_MEGATRON_MODEL)):
            chunks.sort(key=lambda chunk: max(getattr(one, "vp_stage", None) or 0 for one in all_modules(chunk)))
            return Training(chunks, own, chunks)

        held = {optimizer: _held_by(optimizer) for optimizer in _outermost(optimizers)}
        roots = self._roots([number for own in held.values() for number in own], running)
        found = {id(parameter) for root in roots for parameter in all_parameters(root)}
        used = [optimizer for optimizer, own in held.items() if not found.isdisjoint(own)]
        if not used:
            return None
        # Several optimizers are left to the monitor, which adopts each as it first steps, and so learns their order.
        optimizer = used[0] if len(used) == 1 else None
        if stages := [stage for stage in self.instances(*_STAGE) if stage.submod in roots]:
            stages.sort(key=lambda stage: stage.stage_index)
            return Training(stages, used, [stage.submod for stage in stages])
        return Training(roots[0] if len(roots) == 1 else _named(roots), optimizer, roots)

    def _roots(self, held: list[int], running: nn.Module | None) -> list[nn.Module]:
        """Return the fewest outermost modules that have the parameters `held`, in the order of those."""
        inner = {id(child) for module in self.modules for child in module.children()}
        place = dict(zip(reversed(held), range(len(held), 0, -1), strict=True))
        owned = {
            root: own
            for root in self.modules
            if id(root) not in inner and (own := place.keys() & map(id, all_parameters(root)))
        }

        def merit(root: nn.Module) -> tuple[object, ...]:
            modules = list(all_modules(root))
            return len(owned[root]), any(module is running for module in modules), len(modules)

        chosen, covered = [], set[int]()
        for root in sorted(owned, key=merit, reverse=True):
            if not owned[root] <= covered:
                chosen.append(root)
                covered |= owned[root]
        return sorted(chosen, key=lambda root: min(map(place.__getitem__, owned[root])))


def _held_by(optimizer: Optimizer) -> list[int]:
    return list(map(id, parameters_of(optimizer)))


def _outermost(optimizers: Collection[Any]) -> list[Any]:
    """Leave out the optimizers that another one holds, and steps."""
    values = [value for optimizer in optimizers for value in vars(optimizer).values()]
    inner = {id(one) for value in values for one in (value if isinstance(value, list) else [value])}
    return [optimizer for optimizer in optimizers if id(optimizer) not in inner]


def _named(roots: Iterable[nn.Module]) -> dict[str, nn.Module]:
    """Name each model by its class, so that every rank and every run has the same names."""
    named: dict[str, nn.Module] = {}
    for root in roots:
        own = root
        while (inner := wrapped_by(own)) is not None:
            own = inner
        name = type(own).__name__
        named[next(one for one in (name, *(f"{name}_{n}" for n in range(2, len(named) + 2))) if one not in named)] = (
            root
        )
    return named
