"""This module finds a model's blocks, which are the modules whose outputs a sentinel step reads."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from trainmon.collect.model_index import ModuleInfo
from trainmon.engines.members import all_modules

# A stack lists blocks that are taken to run one after another.
Stack = Sequence[ModuleInfo]
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict)
_CONTAINERS = (*_NEVER_CALLED, nn.Sequential)


def choose_blocks(modules: Sequence[ModuleInfo], recorded: set[nn.Module]) -> tuple[set[nn.Module], set[nn.Module]]:
    """Return the modules whose outputs a sentinel step reads, and those among them whose inputs it reads too.

    The latter are the blocks that follow no recorded block, and the outermost targets, which stand in for blocks.
    """
    blocks: set[nn.Module] = set()
    firsts: set[nn.Module] = set()
    for stack in find_blocks(modules):
        for before, block in pairwise([None, *(info.module for info in stack)]):
            if block in recorded:
                blocks.add(block)
                firsts.update([] if before in recorded else [block])
    called = [info for info in modules if info.module in recorded and not isinstance(info.module, _NEVER_CALLED)]
    keys = {(info.stage, info.name) for info in called}
    stand_ins = {info.module for info in called if not info.is_root and keys.isdisjoint(ancestors_of(info))} - blocks
    return blocks | stand_ins, firsts | stand_ins


def ancestors_of(info: ModuleInfo) -> Iterator[tuple[int, str]]:
    """Yield the stage and name of each module around `info`, outermost first."""
    parts = info.name.split(".")
    return ((info.stage, ".".join(parts[:depth])) for depth in range(len(parts)))


def find_blocks(modules: Sequence[ModuleInfo]) -> list[Stack]:
    """Return the model's outermost stacks, and then those within its stages."""
    tree = _Tree(modules)
    # A container that repeats a class is found twice, and `within_stages` would walk all its layers again.
    outer = dict.fromkeys(tuple(stack) for root in tree.roots for stack in tree.outermost(root) if stack)
    return [*outer, *(inner for stack in outer for inner in tree.within_stages(stack))]


class _Tree:
    """A `_Tree` searches a model's modules for stacks, and looks through the engines' wrappers."""

    def __init__(self, modules: Sequence[ModuleInfo]) -> None:
        own = {info.module: info for info in modules if not info.is_wrapper}.values()
        self.roots = [info for info in own if info.is_root]
        self._by_parent: dict[tuple[int, str], list[ModuleInfo]] = {}
        for info in own:
            if not (info.is_root or _only_looks_like_a_stack(info)):
                self._by_parent.setdefault((info.stage, info.name.rpartition(".")[0]), []).append(info)

    def outermost(self, root: ModuleInfo) -> Iterator[Stack]:
        """Yield the stacks and the modules beside them, or else the root's children, and then each outermost list.

        A list may hold just one layer: one that runs many times, or a pipeline stage's only one.
        """
        yield from self._cover(root) if self._holds_a_stack(root) else [list(self._members(root))]
        yield from self._stacks(root, lambda info: isinstance(info.module, nn.ModuleList) or self._repeats(info))

    def _holds_a_stack(self, info: ModuleInfo) -> bool:
        return any(self._stacks(info, self._repeats))

    def _cover(self, info: ModuleInfo) -> Iterator[Stack]:
        """Yield each outermost container that repeats a class, and each module of several layers that lies beside them.

        Such a module may be a U-Net's middle block, or the only block of a pipeline stage that also holds the head.
        """
        if self._repeats(info):
            yield list(self._members(info))
        elif self._holds_a_stack(info) or isinstance(info.module, _NEVER_CALLED):
            for child in self._children(info):
                yield from self._cover(child)
        elif len(_widths(info.module)) > 1:
            yield [info]

    def within_stages(self, stack: Stack) -> Iterator[Stack]:
        """Yield what the blocks repeat, if they all differ in their widths as the stages of a ConvNeXt or a U-Net do.

        A transformer's layers are alike, which keeps their parts out.
        """
        if not _has_repeats([widths for info in stack if (widths := _widths(info.module))]):
            for stage in stack:
                yield from self._stacks(stage, self._repeats_several_layers)

    def _children(self, info: ModuleInfo) -> list[ModuleInfo]:
        return self._by_parent.get((info.stage, info.name), [])

    def _members(self, info: ModuleInfo) -> Iterator[ModuleInfo]:
        for child in self._children(info):
            # A list or a dict is never called, so its items stand in for it.
            yield from self._members(child) if isinstance(child.module, _NEVER_CALLED) else [child]

    def _stacks(self, info: ModuleInfo, is_stack: Callable[[ModuleInfo], bool]) -> Iterator[Stack]:
        if is_stack(info):
            yield list(self._members(info))
        else:
            for child in self._children(info):
                yield from self._stacks(child, is_stack)

    def _repeats(self, info: ModuleInfo) -> bool:
        return isinstance(info.module, _CONTAINERS) and _has_repeats([type(one.module) for one in self._members(info)])

    def _repeats_several_layers(self, info: ModuleInfo) -> bool:
        # A stage's stem and its list of blocks may both be a `Sequential`, so the class alone does not tell.
        parts = (member.module for member in self._members(info) if len(_widths(member.module)) > 1)
        return _has_repeats([(type(part), len(list(part.children()))) for part in parts])


def _only_looks_like_a_stack(info: ModuleInfo) -> bool:
    """Return whether `info` holds a weight's parametrizations, or a layer's experts, which run side by side."""
    return isinstance(info.module, ParametrizationList) or ("." in info.name and info.name.endswith("experts"))


def _has_repeats(items: Sequence[object]) -> bool:
    return len(set(items)) < len(items)


def _widths(module: nn.Module) -> tuple[int, ...]:
    """Return the width of each linear layer and convolution in `module`. Sharding changes the weights' shapes."""
    found = (vars(layer).get(name) for layer in all_modules(module) for name in ("out_features", "out_channels"))
    return tuple(width for width in found if isinstance(width, int))
