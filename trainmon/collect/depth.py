"""This module decides which steps are observed in full under a `budget`, and which modules a sentinel step reads."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from torch import nn

from trainmon.collect.model_index import ModuleInfo
from trainmon.config import FIRST_FULL_STEPS

LONGEST_INTERVAL = 256
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict)
_CONTAINERS = (*_NEVER_CALLED, nn.Sequential)


class DepthSchedule:
    """A `DepthSchedule` says which steps are full. The worker sets its fields, and the training thread reads them.

    `interval` is a power of two, so ranks that choose differently still share full steps, and need no collective.
    """

    def __init__(self) -> None:
        self.interval = LONGEST_INTERVAL
        # Something suspicious keeps the steps full up to this one.
        self.full_until = -1
        # The monitor has lately added this share to the training's time.
        self.cost: float | None = None

    def is_full(self, step: int, index: int, num_observed: int) -> bool:
        """Return whether `step` is full. `index` numbers the observed steps alike on all ranks."""
        return num_observed < FIRST_FULL_STEPS or step <= self.full_until or index % self.interval == 0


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


def find_blocks(modules: Sequence[ModuleInfo]) -> list[list[ModuleInfo]]:
    """Return the blocks of each outermost container that repeats a class, such as a transformer's layers.

    In a model without such a container, the blocks are the root's children and the items of each outermost list in
    them. Such a list may hold one layer that runs many times, as ALBERT's does.

    Blocks that all differ in their widths are stages, as in a ConvNeXt or a U-Net, so what they repeat counts too. The
    layers of a mixture of experts are alike, which keeps its experts out.
    """
    own = {info.module: info for info in modules if not info.is_wrapper}
    children: dict[tuple[int, str], list[ModuleInfo]] = {}
    for info in own.values():
        if not info.is_root:
            children.setdefault((info.stage, info.name.rpartition(".")[0]), []).append(info)

    def members(info: ModuleInfo) -> Iterator[ModuleInfo]:
        for child in children.get((info.stage, info.name), ()):
            # A list or a dict is never called, so its items stand in for it.
            yield from members(child) if isinstance(child.module, _NEVER_CALLED) else [child]

    def repeats(info: ModuleInfo) -> bool:
        return isinstance(info.module, _CONTAINERS) and _has_repeats([type(member.module) for member in members(info)])

    def stacks(info: ModuleInfo, is_stack: Callable[[ModuleInfo], bool]) -> Iterator[list[ModuleInfo]]:
        if is_stack(info):
            yield list(members(info))
        else:
            for child in children.get((info.stage, info.name), ()):
                yield from stacks(child, is_stack)

    def stand_ins(root: ModuleInfo) -> Iterator[list[ModuleInfo]]:
        yield list(members(root))
        for member in members(root):
            yield from stacks(member, lambda info: isinstance(info.module, nn.ModuleList))

    def repeats_several_layers(info: ModuleInfo) -> bool:
        # A stage's stem and its list of blocks may both be a `Sequential`, so the class alone does not tell.
        parts = (member.module for member in members(info) if len(_widths(member.module)) > 1)
        return _has_repeats([(type(part), len(list(part.children()))) for part in parts])

    def within_stages(stack: list[ModuleInfo]) -> Iterator[list[ModuleInfo]]:
        if not _has_repeats([widths for info in stack if (widths := _widths(info.module))]):
            for stage in stack:
                yield from stacks(stage, repeats_several_layers)

    roots = [info for info in own.values() if info.is_root]
    outer = [stack for root in roots for stack in list(stacks(root, repeats)) or stand_ins(root) if stack]
    return [*outer, *(inner for stack in outer for inner in within_stages(stack))]


def _has_repeats(items: Sequence[object]) -> bool:
    return len(set(items)) < len(items)


def _widths(module: nn.Module) -> tuple[int, ...]:
    """Return the width of each linear layer and convolution in `module`. Sharding changes the weights' shapes."""
    found = (vars(layer).get(name) for layer in module.modules() for name in ("out_features", "out_channels"))
    return tuple(width for width in found if isinstance(width, int))
