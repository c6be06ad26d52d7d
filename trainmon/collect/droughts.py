"""Counts, for each trainable parameter of an optimizer, the steps in a row at which it got no gradient."""

from collections.abc import Collection, Mapping

from torch import nn

from trainmon.collect.draft import ModuleKey
from trainmon.collect.roster import Roster, Weight
from trainmon.loop_facts import Drought, Key

_CHOICES = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)

# A list or dict of modules, and the key of one within it.
_Branch = tuple[ModuleKey, str]


class Droughts:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._weights: list[Weight] = []
        self._current: dict[Weight, Drought] = {}
        self._fed: set[Weight] = set()
        # The lists and dicts in which a module has gone without gradients and then had some.
        self._switching: set[ModuleKey] = set()

    def follow(
        self, step: int, held: set[Weight], touched: Mapping[Weight, object], calls: Collection[Mapping[ModuleKey, int]]
    ) -> dict[Key, Drought]:
        """`held` is what the optimizers that stepped hold."""
        dry = {weight for weight in held - touched.keys() if weight.parameter.requires_grad and _has_none(weight)}
        if not (dry or self._current):
            self._fed = self._fed if held <= self._fed else self._fed | touched.keys()
            return {}
        self._index()
        for weight in [weight for weight in self._current if weight in touched or not weight.parameter.requires_grad]:
            del self._current[weight]
            self._switching.update(container for container, _ in self._branches.get(weight, ()) if weight in touched)
        self._fed.update(touched)
        taken = {branch for weight in touched for branch in self._branches.get(weight, ())}

        found = {}
        for weight in (weight for weight in reversed(self._weights) if weight in dry and weight.is_target):
            module = weight.stage, weight.name.rpartition(".")[0]
            since, steps, count, *_ = self._current.get(weight, (step, 0, 0))
            # A forward counts only once a backward reaches it, so with none it is taken to have run.
            count += not touched or any(module in called for called in calls)
            passed_over = [branch[0] for branch in self._branches[weight] if branch not in taken]
            # One that runs and gets nothing has been cut off, unless its list is known to switch.
            is_alternative = any(not count or container in self._switching for container in passed_over)
            facts = module in self._leaves, weight in self._fed, is_alternative
            found[weight.key] = self._current[weight] = Drought(since, steps + 1, count, *facts)
        return found

    def _index(self) -> None:
        if self._weights is self._roster.weights:
            return
        self._weights, members = self._roster.weights, self._roster.members
        self._leaves = {(m.stage, m.name) for m in members if next(m.module.children(), None) is None}
        containers = {(m.stage, m.name) for m in members if isinstance(m.module, _CHOICES)}
        self._branches: dict[Weight, list[_Branch]] = {}
        for weight in self._weights:
            parts = weight.name.split(".")
            around = (((weight.stage, ".".join(parts[:depth])), part) for depth, part in enumerate(parts))
            self._branches[weight] = [branch for branch in around if branch[0] in containers]
        self._current = {weight: drought for weight, drought in self._current.items() if weight in self._branches}


def _has_none(weight: Weight) -> bool:
    """A loop or a fused layer may fill a gradient in by hand. One that `zero_grad` left at zero is not told from it."""
    return weight.holding.local_gradient() is None
