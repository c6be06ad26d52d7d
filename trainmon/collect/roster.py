"""The modules and parameters under watch, by the user's own names, kept current as the model changes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainmon.config import MonitorConfig
from trainmon.engines.module_hooks import member_tables
from trainmon.engines.wrappers import walk
from trainmon.errors import ConfigError, suggest
from trainmon.patterns import Patterns
from trainmon.records import EVIDENCE_KINDS, Series
from trainmon.text import printable

# virtual stage, name, module
Root = tuple[int, str, nn.Module]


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
    __slots__ = ("is_target", "name", "parameter", "series", "stage")

    def __init__(self, parameter: torch.Tensor, stage: int, name: str, is_target: bool) -> None:
        self.parameter = parameter
        self.stage = stage
        self.name = name
        self.is_target = is_target
        self.series = _SeriesByKind(name, stage)


def find_roots(model: Any) -> list[Root]:
    roots: list[Root]
    if isinstance(model, Mapping):
        roots = [(0, str(key), module) for key, module in model.items()]
    elif isinstance(model, list | tuple):
        roots = [(stage, "", module) for stage, module in enumerate(model)]
    else:
        roots = [(0, "", model)]
    strangers = [type(module).__name__ for _, _, module in roots if not isinstance(module, nn.Module)]
    if strangers or not roots:
        found = strangers[0] if strangers else f"an empty {type(model).__name__}"
        raise ConfigError(f"model must be a torch.nn.Module, or a list or dict of them, not {found}")
    return roots


class Roster:
    def __init__(self, roots: list[Root], optimizers: Sequence[torch.optim.Optimizer], config: MonitorConfig) -> None:
        self._roots = roots
        self._optimizers = optimizers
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

    def weights_of(self, optimizer: torch.optim.Optimizer) -> list[Weight]:
        """In the model's order. The list is shared: do not change it."""
        held = tuple(map(id, chain(*[group["params"] for group in optimizer.param_groups])))
        if held not in self._held:
            if not self._by_id.keys() >= (wanted := set(held)):
                self._build()
            if len(self._held) > 2 * len(self._optimizers):
                self._held.clear()
            self._held[held] = [weight for key, weight in self._by_id.items() if key in wanted]
        return self._held[held]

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
        groups = [group["params"] for optimizer in self._optimizers for group in optimizer.param_groups]
        return list(map(id, chain(chain.from_iterable(self._views), *groups)))

    def _build(self) -> None:
        visited: set[nn.Module] = set()
        self.members = []
        aliases: dict[int, tuple[torch.Tensor, list[tuple[int, str]]]] = {}
        for stage, prefix, root in self._roots:
            for raw_name, module, is_wrapper in walk(root, prefix, visited):
                name = printable(raw_name)
                is_entry = "." not in raw_name.removeprefix(prefix).removeprefix(".")
                is_target = not is_wrapper and self._selects([(stage, name)], self._all_modules)
                self.members.append(Member(module, stage, name, is_wrapper, raw_name == prefix, is_entry, is_target))
                for key, parameter in module.named_parameters(name, recurse=False, remove_duplicate=False):
                    aliases.setdefault(id(parameter), (parameter, []))[1].append((stage, printable(key)))
        for number, optimizer in enumerate(self._optimizers):
            for group_number, group in enumerate(optimizer.param_groups):
                for index, parameter in enumerate(group["params"]):
                    outside = f"optimizer{number}.group{group_number}.param{index}"
                    aliases.setdefault(id(parameter), (parameter, [(0, outside)]))

        # A parameter keeps its Weight, and with it its name, for as long as it is there.
        self._by_id = {
            key: self._by_id.get(key) or Weight(parameter, *names[0], self._selects(names))
            for key, (parameter, names) in aliases.items()
        }
        self.weights = list(self._by_id.values())
        self._held: dict[tuple[int, ...], list[Weight]] = {}
        self._names = [(member.stage, member.name) for member in self.members]
        self._names += [name for _, names in aliases.values() for name in names]
        self._views = [table.values() for member in self.members for table in member_tables(member.module)]
        self._contents = self._list_contents()

    def _selects(self, names: list[tuple[int, str]], regardless: bool = False) -> bool:
        wanted = regardless or not self._targets or any(self._targets.matches(name, stage) for stage, name in names)
        return wanted and not any(self._excluded.matches(name, stage) for stage, name in names)
