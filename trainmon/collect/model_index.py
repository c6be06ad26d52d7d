"""This module indexes the model's modules and parameters by the user's own names, and follows changes to the model."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

from trainmon.config import MonitorConfig
from trainmon.engines.accessors import ParamAccessor
from trainmon.engines.cuda_graphs import refuses_hooks
from trainmon.engines.dtensor import mesh_device
from trainmon.engines.engine import AnyOptimizer, groups_of, parameters_of
from trainmon.engines.float8 import has_scale
from trainmon.engines.low_precision import is_coded_weight
from trainmon.engines.members import all_modules
from trainmon.engines.module_hooks import child_dicts, is_scripted
from trainmon.engines.training_setup import TrainingSetup
from trainmon.engines.wrappers import walk
from trainmon.schema import kinds
from trainmon.schema.errors import suggest
from trainmon.schema.records import Series, is_inside
from trainmon.utils.patterns import Patterns
from trainmon.utils.text import printable

# An engine may step one group of parameters at a time.
_HELD_LISTS = 256


@dataclass(eq=False)
class ModuleInfo:
    """A `ModuleInfo` describes one module. `is_entry` marks a module through which a forward is likely to begin."""

    module: nn.Module
    stage: int
    name: str
    is_wrapper: bool
    is_root: bool
    is_entry: bool
    is_target: bool
    takes_hooks: bool


class _SeriesByKind(dict[str, Series]):
    def __init__(self, name: str, stage: int) -> None:
        self._name, self._stage = name, stage

    def __missing__(self, kind: str) -> Series:
        return self.setdefault(kind, Series(kind, self._name, self._stage, 0 if kinds.spec(kind).is_per_call else None))


class ParamInfo:
    """A `ParamInfo` describes one parameter. `series[kind]` is the series under which that kind is recorded for it."""

    __slots__ = ("accessor", "is_target", "name", "parameter", "series", "stage")

    def __init__(self, accessor: ParamAccessor, stage: int, name: str, is_target: bool) -> None:
        self.accessor = accessor
        self.parameter = accessor.parameter
        self.stage = stage
        self.name = name
        self.is_target = is_target
        self.series = _SeriesByKind(name, stage)

    @property
    def key(self) -> tuple[str, int]:
        return self.name, self.stage


class _Held(NamedTuple):
    """A `_Held` caches the parameters of an optimizer. It keeps the `groups` alive, whose ids are in `outline`."""

    groups: list[list[torch.Tensor]]
    outline: list[int]
    params: list[ParamInfo]


class _Contents:
    """A `_Contents` notices whether what some live dicts hold has changed since it was made."""

    def __init__(self, tables: Iterable[dict[str, Any]]) -> None:
        self._views = [table.values() for table in tables]
        self._ids = self._list_ids()

    def _list_ids(self) -> list[int]:
        return list(map(id, chain.from_iterable(self._views)))

    def has_changed(self) -> bool:
        return self._ids != self._list_ids()

    def outline(self, matters: Callable[[Any], bool]) -> list[int | None]:
        """Return the id of each value that `matters`, and None in the place of any other."""
        return [id(value) if matters(value) else None for value in chain.from_iterable(self._views)]


class ModelIndex:
    """A `ModelIndex` lists the modules and parameters of a training setup, and marks the config's targets."""

    def __init__(self, setup: TrainingSetup, config: MonitorConfig) -> None:
        self.setup = setup
        self._targets, self._excluded = Patterns(config.targets), Patterns(config.exclude)
        self._all_modules = config.msprobe.all_xy
        self.modules: list[ModuleInfo] = []
        self.params: list[ParamInfo] = []
        self._by_id: dict[int, ParamInfo] = {}
        self._contents = self._watched = _Contents(())
        self._optimized: list[int] = []
        self._by_alias: dict[tuple[int, str], nn.Parameter] = {}
        self._latest_held: dict[int, _Held] = {}
        self._with_weights: list[int | None] = []
        self._build()

    @property
    def device(self) -> torch.device:
        """Return the device that the model runs on, or the CPU if it has no parameter."""
        return self._compute_device or next((param.parameter.device for param in self.params), torch.device("cpu"))

    def count_weights(self) -> int:
        return sum(param.parameter.numel() for param in self.params if not nn.parameter.is_lazy(param.parameter))

    def refresh(self, is_thorough: bool) -> None:
        """Rebuild the index if a module or parameter was replaced, added or removed. The check itself is cheap.

        A thorough look also finds a `main_grad` that a plain parameter has been given.
        """
        if self._contents.has_changed() or not self._follow_optimizers():
            self._build()
        elif is_thorough:
            self.is_plain = all(param.accessor.is_plain for param in self.params)

    def _follow_optimizers(self) -> bool:
        """Return whether the index still fits the optimizers. It does if they have only gained weights that it has."""
        optimized, count = self._list_optimized(), len(self._optimized)
        if optimized == self._optimized:
            return True
        if optimized[:count] != self._optimized or not self._by_tensor.keys() >= set(optimized[count:]):
            return False
        self._optimized = optimized
        return True

    def watch(self, modules: Iterable[nn.Module]) -> None:
        """Choose the modules whose children `has_watched_changed` looks at, which is far cheaper than `refresh`."""
        self._watched = _Contents(table for module in modules for table in child_dicts(module, False))
        self._with_weights = self._watched.outline(_has_weights)

    def has_watched_changed(self) -> bool:
        """Return whether those children have changed. A loop may make a loss or an activation anew at every call."""
        return self._watched.has_changed() and self._watched.outline(_has_weights) != self._with_weights

    def series_of(self, params: list[ParamInfo], kind: str) -> list[Series]:
        """Return the series of `kind` for each of `params`. The list is shared, so do not change it."""
        earlier, series = self._series.get(kind, (None, []))
        if not params:
            return []
        if earlier != params:
            self._series[kind] = _, series = params, [param.series[kind] for param in params]
        return series

    def targets_among(self, params: list[ParamInfo]) -> list[ParamInfo]:
        return params if self.targets_all else [param for param in params if param.is_target]

    def in_stage(self, params: list[ParamInfo], stage: int) -> list[ParamInfo]:
        return params if self.setup.topology.virtual_stages == 1 else [one for one in params if one.stage == stage]

    def stages_of(self, params: list[ParamInfo]) -> Iterable[int]:
        return (param.stage for param in (params[:1] if self.setup.topology.virtual_stages == 1 else params))

    def params_of(self, optimizer: AnyOptimizer) -> list[ParamInfo]:
        """Return the optimizer's parameters in the model's order. The list is shared, so do not change it."""
        # A step asks several times. `refresh` finds a tensor that was replaced within a group.
        groups = groups_of(optimizer)
        outline = [*map(id, groups), *map(len, groups)]
        if (latest := self._latest_held.get(id(optimizer))) and outline == latest.outline:
            return latest.params
        held = tuple(map(id, chain(*groups)))
        if held not in self._held:
            if not self._by_tensor.keys() >= set(held) and optimizer in self.setup.optimizers:
                self._build()
            if len(self._held) > _HELD_LISTS + len(self.setup.optimizers):
                self._held.clear()
            wanted = set(self.params_in(parameters_of(optimizer)))
            self._held[held] = [param for param in self.params if param in wanted]
        if len(self._latest_held) > len(self.setup.optimizers):
            self._latest_held.clear()
        self._latest_held[id(optimizer)] = _Held(groups, outline, self._held[held])
        return self._held[held]

    def params_in(self, tensors: Iterable[torch.Tensor]) -> list[ParamInfo]:
        """Return the indexed parameters that `tensors`, which are parameters or master weights, stand for."""
        return [param for tensor in tensors for param in self._by_tensor.get(id(tensor), ())]

    def params_within(self, root: nn.Module) -> list[ParamInfo]:
        found = (id(one) for module in all_modules(root) for _, one in self.setup.parameters_in(module))
        return [self._by_id[key] for key in dict.fromkeys(found) if key in self._by_id]

    def unmatched(self) -> list[str]:
        """Return a message for each pattern of the config that matches nothing."""
        return [
            f"{key}: {pattern.text!r} matches no module or parameter"
            + suggest(pattern.text, (name for _, name in self._names if name), count=3)
            for key, patterns in (("targets", self._targets), ("exclude", self._excluded))
            for pattern in patterns.patterns
            if not any(pattern.matches(name, stage) for stage, name in self._names)
        ]

    def _list_optimized(self) -> list[int]:
        return list(map(id, chain(*(group for optimizer in self.setup.optimizers for group in groups_of(optimizer)))))

    def _build(self) -> None:
        self._optimized = self._list_optimized()
        visited: set[nn.Module] = set()
        self.modules = []
        graphed: set[nn.Module] = set()
        coded: set[int] = set()
        aliases: dict[int, tuple[torch.Tensor | ParamAccessor, list[tuple[int, str]]]] = {}
        for stage, prefix, root in self.setup.roots:
            for raw_name, module, is_wrapper in walk(root, prefix, visited):
                name = printable(raw_name)
                is_entry = "." not in raw_name.removeprefix(prefix).removeprefix(".")
                is_target = not is_wrapper and self._selects([(stage, name)], self._all_modules)
                is_root = raw_name == prefix
                graphed.update(all_modules(module) if refuses_hooks(module) else ())
                takes_hooks = not (module in graphed or is_scripted(module))
                traits = is_wrapper, is_root, is_entry, is_target, takes_hooks
                self.modules.append(ModuleInfo(module, stage, name, *traits))
                for key, held in self.setup.parameters_in(module):
                    alias = stage, printable(f"{name}.{key}" if name else key)
                    parameter = self._by_alias.get(alias, held) if self._is_stand_in(held) else held
                    if isinstance(parameter, torch.Tensor) and self._is_stand_in(parameter) and not parameter.is_leaf:
                        continue  # The loop computes this from other weights, as weight dropout does.
                    aliases.setdefault(id(parameter), (parameter, []))[1].append(alias)
                    coded.update([id(parameter)] if is_coded_weight(module, key, parameter) else ())

        self._by_alias = {
            alias: one for one, names in aliases.values() if isinstance(one, nn.Parameter) for alias in names
        }
        earlier, self._by_id = self._by_id, {}
        taken = {name for _, names in aliases.values() for name in names}
        self._by_tensor: dict[int, list[ParamInfo]] = {}

        def enrol(parameter: torch.Tensor | ParamAccessor, names: list[tuple[int, str]]) -> None:
            param = earlier.get(key := id(parameter))
            if param is None or _has_moved(param, names, taken):
                param = ParamInfo(self.setup.accessor(parameter), *names[0], self._selects(names) and key not in coded)
            self._by_id[key] = param
            for tensor_id in {id(param.parameter), id(param.accessor.master)}:
                self._by_tensor.setdefault(tensor_id, []).append(param)

        for parameter, names in aliases.values():
            enrol(parameter, names)
        num_in_model = len(self._by_id)
        for number, optimizer in enumerate(self.setup.optimizers):
            for group_number, group in enumerate(groups_of(optimizer)):
                for index, parameter in enumerate(group):
                    if id(parameter) not in self._by_tensor:
                        aliases[id(parameter)] = parameter, [(0, f"optimizer{number}.group{group_number}.param{index}")]
                        enrol(*aliases[id(parameter)])
        self.params = list(self._by_id.values())
        # Only an optimizer holds these, such as a loss's temperature or the loop's own master weights.
        self.outside_model = set(self.params[num_in_model:])
        # These weights are packed codes, and so no targets.
        self.coded = {self._by_id[key] for key in coded}
        self.with_scales = [param for param in self.params if param.is_target and has_scale(param.parameter)]
        self._compute_device = next(_compute_devices(self.modules, self.params), None)
        self.is_plain = all(param.accessor.is_plain for param in self.params)
        self.targets_all = all(param.is_target for param in self.params)
        self._series: dict[str, tuple[list[ParamInfo], list[Series]]] = {}
        self._latest_held.clear()
        self._held: dict[tuple[int, ...], list[ParamInfo]] = {}
        self._names = [(info.stage, info.name) for info in self.modules]
        self._names += [name for _, names in aliases.values() for name in names]
        tables = (child_dicts(m.module, self.setup.has_steady_parameters(m.module)) for m in self.modules)
        self._contents = _Contents(chain.from_iterable(tables))

    def _is_stand_in(self, held: torch.Tensor | ParamAccessor) -> bool:
        """Return whether a module holds `held` in a parameter's place for one call, as under `functional_call`."""
        return not isinstance(held, nn.Parameter | ParamAccessor) and id(held) not in self._optimized

    def _selects(self, names: list[tuple[int, str]], regardless: bool = False) -> bool:
        wanted = regardless or not self._targets or any(self._targets.matches(name, stage) for stage, name in names)
        return wanted and not any(self._excluded.matches(name, stage) for stage, name in names)


def _compute_devices(modules: list[ModuleInfo], params: list[ParamInfo]) -> Iterator[torch.device]:
    """Yield the devices that FSDP names. Under its CPU offload, the parameters rest on the host."""
    named = [
        *(vars(info.module).get("compute_device") for info in modules),
        *(mesh_device(one.parameter) for one in params[:1]),
    ]
    return (device for device in named if isinstance(device, torch.device))


def _has_weights(module: nn.Module | None) -> bool:
    """Return whether `module` has parameters of its own, or children that might."""
    return module is not None and any(child_dicts(module, True))


def _has_moved(param: ParamInfo, names: list[tuple[int, str]], taken: set[tuple[int, str]]) -> bool:
    """Return whether a parameter needs a new name. It keeps the old one under pruning or a parametrization."""
    if (param.stage, param.name) in names:
        return False
    module = param.name.rpartition(".")[0]
    is_in_model = names[0] in taken
    return (param.stage, param.name) in taken or (is_in_model and not any(is_inside(name, module) for _, name in names))
