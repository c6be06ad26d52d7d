"""This module counts, for each trainable parameter of an optimizer, the steps in a row without a gradient."""

from collections.abc import Collection, Mapping
from itertools import chain

from torch import nn

from trainmon.collect.buffers import ModuleKey
from trainmon.collect.model_index import ModelIndex, ParamInfo
from trainmon.schema.loop import Key, MissingGradStreak

_CHOICES = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)

# A branch is a container of modules or parameters, and the key of one item in it.
_Branch = tuple[ModuleKey, str]
_Calls = Collection[Mapping[ModuleKey, int]]


class UnusedParamTracker:
    """An `UnusedParamTracker` keeps a `MissingGradStreak` for each parameter that goes without a gradient.

    `with_gradient` holds the parameters that have had a gradient. `switching` holds the containers in which an item
    has gone without gradients and then had some.
    """

    def __init__(self, model_index: ModelIndex) -> None:
        self._index = model_index
        self._params: list[ParamInfo] = []
        self.streaks: dict[ParamInfo, MissingGradStreak] = {}
        self.with_gradient: set[ParamInfo] = set()
        self.switching: set[ModuleKey] = set()

    def follow(
        self, step: int, held: set[ParamInfo], touched: Mapping[ParamInfo, object], calls: _Calls, is_full: bool
    ) -> dict[Key, MissingGradStreak]:
        """Update the streaks for a step, and return the streaks that the step begins or extends.

        `held` holds the parameters of the optimizers that stepped, and `touched` the parameters that got a gradient.
        `calls` counts each forward's module calls, which are complete only in a step that `is_full`.
        """
        if not self.streaks and touched.keys() == held == self.with_gradient:
            return {}
        # A gradient that no hook has ever shown may be set by the loop or a fused layer. One that a hook used to show
        # is what `zero_grad(set_to_none=False)` left.
        missing = {
            param
            for param in held - touched.keys()
            if param.parameter.requires_grad and (_has_none(param) or (touched and param in self.with_gradient))
        }
        if not (missing or self.streaks):
            self.with_gradient.update(() if held <= self.with_gradient else touched)
            return {}
        self._refresh()
        for param in [param for param in self.streaks if param in touched or not param.parameter.requires_grad]:
            del self.streaks[param]
            self.switching.update(container for container, _ in self._branches.get(param, ()) if param in touched)
        self.with_gradient.update(touched)
        taken = set(chain.from_iterable(filter(None, map(self._branches.get, touched))))

        found, called = {}, set[ModuleKey]().union(*calls)
        for param in self._index.targets_among(list(filter(missing.__contains__, reversed(self._params)))):
            module = param.stage, param.name.rpartition(".")[0]
            since, steps, count, *_ = self.streaks.get(param, (step, 0, 0))
            # A forward counts only once a backward reaches it, so with no backward the module is taken to have run.
            count += not touched or (is_full and module in called)
            passed_over = dict(branch for branch in self._branches[param] if branch not in taken)
            has_run = count or (not is_full and called.issuperset(map(_item, passed_over.items())))
            # A module that runs and gets no gradient is cut off, unless its container is known to switch.
            is_alternative = bool(passed_over) and not (has_run and self.switching.isdisjoint(passed_over))
            traits = module in self._leaves, param in self.with_gradient, is_alternative
            found[param.key] = self.streaks[param] = MissingGradStreak(since, steps + 1, count, *traits)
        return found

    def _refresh(self) -> None:
        if self._params is self._index.params:
            return
        self._params, modules = self._index.params, self._index.modules
        self._leaves = {(m.stage, m.name) for m in modules if next(m.module.children(), None) is None}
        containers = {(m.stage, m.name) for m in modules if isinstance(m.module, _CHOICES)}
        self._branches: dict[ParamInfo, list[_Branch]] = {}
        for param in self._params:
            parts = param.name.split(".")
            around = (((param.stage, ".".join(parts[:depth])), part) for depth, part in enumerate(parts))
            self._branches[param] = [branch for branch in around if branch[0] in containers]
        self.streaks = {param: streak for param, streak in self.streaks.items() if param in self._branches}


def _item(branch: _Branch) -> ModuleKey:
    (stage, container), key = branch
    return stage, f"{container}.{key}".lstrip(".")


def _has_none(param: ParamInfo) -> bool:
    return param.accessor.local_gradient() is None
