"""The modules and parameters under watch, by the user's own names, kept current as the model changes."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainmon.config import MonitorConfig
from trainmon.engines.engine import Stepper, groups_of
from trainmon.engines.holding import Holding
from trainmon.engines.module_hooks import member_tables
from trainmon.engines.stack import Stack
from trainmon.engines.wrappers import walk
from trainmon.errors import suggest
from trainmon.patterns import Patterns
from trainmon.records import EVIDENCE_KINDS, Series
from trainmon.text import printable

# An engine may step one group of parameters at a time.
_HELD_LISTS = 256


@dataclass(eq=False)
class Member:
    """A module. `is_entry` marks those through which a forward is likely to begin."""

    module: nn.Module
    stage: int
    name: str
    is_wrapper: bool
    is_root: bool
    is_entry: bool
    is_target: bool


class _SeriesByKind(dict[str, Series]):
    def __init__(self, name: str, stage: int) -> None:
        self._name, self._stage = name, stage

    def __missing__(self, kind: str) -> Series:
        return self.setdefault(kind, Series(kind, self._name, self._stage, 0 if kind in EVIDENCE_KINDS else None))


class Weight:
    __slots__ = ("holding", "is_target", "name", "parameter", "series", "stage")

    def __init__(self, holding: Holding, stage: int, name: str, is_target: bool) -> None:
        self.holding = holding
        self.parameter = holding.parameter
        self.stage = stage
        self.name = name
        self.is_target = is_target
        self.series = _SeriesByKind(name, stage)

    @property
    def key(self) -> tuple[str, int]:
        return self.name, self.stage


class Roster:
    def __init__(self, stack: Stack, config: MonitorConfig) -> None:
        self.stack = stack
        self._targets, self._excluded = Patterns(config.targets), Patterns(config.exclude)
        self._all_modules = config.msprobe.all_xy
        self.members: list[Member] = []
        self.weights: list[Weight] = []
        self._by_id: dict[int, Weight] = {}
        self._build()

    @property
    def has_ddp(self) -> bool:
        return any(isinstance(member.module, DistributedDataParallel) for member in self.members)

    def refresh(self) -> None:
        """Follow replaced, added and removed modules and parameters. Cheap when there are none."""
        if self._contents != self._list_contents():
            self._build()

    def weights_of(self, optimizer: Stepper) -> list[Weight]:
        """In the model's order. The list is shared: do not change it."""
        held = tuple(map(id, chain(*groups_of(optimizer))))
        if held not in self._held:
            if not self._by_tensor.keys() >= set(held) and optimizer in self.stack.optimizers:
                self._build()
            if len(self._held) > _HELD_LISTS:
                self._held.clear()
            wanted = set(self.weights_in(chain(*groups_of(optimizer))))
            self._held[held] = [weight for weight in self.weights if weight in wanted]
        return self._held[held]

    def weights_in(self, tensors: Iterable[torch.Tensor]) -> list[Weight]:
        """Those that these parameters or masters stand for."""
        return [weight for tensor in tensors for weight in self._by_tensor.get(id(tensor), ())]

    def weights_within(self, root: nn.Module) -> list[Weight]:
        found = (id(one) for module in root.modules() for _, one in self.stack.parameters_in(module))
        return [self._by_id[key] for key in dict.fromkeys(found) if key in self._by_id]

    def unmatched(self) -> list[str]:
        """A message for each pattern of the config that matches nothing."""
        return [
            f"{key}: {pattern.text!r} matches no module or parameter"
            + suggest(pattern.text, (name for _, name in self._names if name), count=3)
            for key, patterns in (("targets", self._targets), ("exclude", self._excluded))
            for pattern in patterns.patterns
            if not any(pattern.matches(name, stage) for stage, name in self._names)
        ]

    def _list_contents(self) -> list[int]:
        groups = [group for optimizer in self.stack.optimizers for group in groups_of(optimizer)]
        return list(map(id, chain(chain.from_iterable(self._views), *groups)))

    def _build(self) -> None:
        visited: set[nn.Module] = set()
        self.members = []
        aliases: dict[int, tuple[torch.Tensor | Holding, list[tuple[int, str]]]] = {}
        for stage, prefix, root in self.stack.roots:
            for raw_name, module, is_wrapper in walk(root, prefix, visited):
                name = printable(raw_name)
                is_entry = "." not in raw_name.removeprefix(prefix).removeprefix(".")
                is_target = not is_wrapper and self._selects([(stage, name)], self._all_modules)
                self.members.append(Member(module, stage, name, is_wrapper, raw_name == prefix, is_entry, is_target))
                for key, parameter in self.stack.parameters_in(module):
                    alias = stage, printable(f"{name}.{key}" if name else key)
                    aliases.setdefault(id(parameter), (parameter, []))[1].append(alias)

        earlier, self._by_id = self._by_id, {}
        self._by_tensor: dict[int, list[Weight]] = {}

        def enrol(parameter: torch.Tensor | Holding, names: list[tuple[int, str]]) -> None:
            # A parameter keeps its Weight, and with it its name, for as long as it is there.
            key = id(parameter)
            weight = earlier.get(key) or Weight(self.stack.holding(parameter), *names[0], self._selects(names))
            self._by_id[key] = weight
            for tensor_id in {id(weight.parameter), id(weight.holding.master)}:
                self._by_tensor.setdefault(tensor_id, []).append(weight)

        for parameter, names in aliases.values():
            enrol(parameter, names)
        for number, optimizer in enumerate(self.stack.optimizers):
            for group_number, group in enumerate(groups_of(optimizer)):
                for index, parameter in enumerate(group):
                    if id(parameter) not in self._by_tensor:
                        aliases[id(parameter)] = parameter, [(0, f"optimizer{number}.group{group_number}.param{index}")]
                        enrol(*aliases[id(parameter)])
        self.weights = list(self._by_id.values())
        self._held: dict[tuple[int, ...], list[Weight]] = {}
        self._names = [(member.stage, member.name) for member in self.members]
        self._names += [name for _, names in aliases.values() for name in names]
        tables = (member_tables(m.module, self.stack.has_steady_parameters(m.module)) for m in self.members)
        self._views = [table.values() for own in tables for table in own]
        self._contents = self._list_contents()

    def _selects(self, names: list[tuple[int, str]], regardless: bool = False) -> bool:
        wanted = regardless or not self._targets or any(self._targets.matches(name, stage) for stage, name in names)
        return wanted and not any(self._excluded.matches(name, stage) for stage, name in names)
