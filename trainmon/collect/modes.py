"""This module notes which modules train in eval mode, and reads the model's buffers."""

import itertools
from operator import attrgetter

import torch
from torch import nn

from trainmon.collect.buffers import StepBuffer
from trainmon.collect.collector import Collector, CollectorContext
from trainmon.collect.events import StepEnd
from trainmon.collect.layers import odd_layers
from trainmon.collect.model_index import ModuleInfo
from trainmon.engines.engine import AnyOptimizer
from trainmon.engines.members import all_modules, all_parameters
from trainmon.engines.module_hooks import saved_buffers
from trainmon.schema import kinds
from trainmon.schema.evidence import EvalSubtree, OddLayer
from trainmon.schema.records import Series, is_inside

# Running statistics are small. A larger buffer is a table or a queue, and too dear to read at every step.
MAX_BUFFER_ELEMENTS = 1 << 16
_TRAINING = attrgetter("module.training")


def is_dropout(module: nn.Module) -> bool:
    """Return whether the module drops something in train mode, by the attributes that torch and its users give it."""
    names = ("p", "drop_prob") if "drop" in type(module).__name__.lower() else ("dropout", "attention_dropout")
    return any(isinstance(rate := vars(module).get(name), float) and rate > 0 for name in names)


def _is_affected(module: nn.Module) -> bool:
    return is_dropout(module) or vars(module).get("track_running_stats") is True


class ModeCollector(Collector):
    """The `ModeCollector` reads the `training` flags at each update, and describes them anew only if they changed."""

    component = "the modes of modules"

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        self._flags: list[bool] = []
        self._roots: list[bool] = []
        self._in_eval: list[EvalSubtree] = []
        self._odd: list[OddLayer] = []

    def before_update(self, optimizer: AnyOptimizer) -> None:
        # Most changes of mode show at the root, so other steps look no further.
        earlier, self._roots = self._roots, [root.training for *_, root in self._setup.roots]
        is_looked_at = self._steps.is_sampled or self._roots != earlier
        flags = list(map(_TRAINING, self._index.modules)) if is_looked_at else self._flags
        if flags != self._flags:
            self._flags, self._in_eval = flags, self._find_subtrees()
            self._odd = list(odd_layers(self._index.modules))
        self._steps.buffer.evidence.in_eval, self._steps.buffer.evidence.odd_layers = self._in_eval, self._odd

    def _find_subtrees(self) -> list[EvalSubtree]:
        """Return the outermost modules that are wholly in eval mode, and that train more than a single layer."""
        found: list[EvalSubtree] = []
        trained = {param.parameter for one in self._setup.optimizers for param in self._index.params_of(one)}
        for info in itertools.filterfalse(_TRAINING, self._index.modules):
            if info.is_wrapper or any(one.stage == info.stage and is_inside(info.name, one.name) for one in found):
                continue
            modules = list(all_modules(info.module))
            has_weights = any(one.requires_grad and one in trained for one in all_parameters(info.module))
            if len(modules) > 1 and has_weights and not any(module.training for module in modules):
                affected = sorted({type(module).__name__ for module in modules if _is_affected(module)})
                found.append(EvalSubtree(info.name, info.stage, affected))
        return found


class BufferCollector(Collector):
    """The `BufferCollector` reads the floating-point buffers. Their rows are kept only if one is not finite."""

    component = "buffers"

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        self._modules: list[ModuleInfo] = []
        self._places: list[tuple[nn.Module, str, Series]] = []

    def end_step(self, buffer: StepBuffer, end: StepEnd) -> None:
        if self._modules is not self._index.modules:
            self._modules = self._index.modules
            self._places = [
                (info.module, key, Series(kinds.BUFFER, f"{info.name}.{key}".lstrip("."), info.stage))
                for info in self._modules
                if info.is_target
                for key in saved_buffers(info.module)
            ]
        found = {series: one for module, key, series in self._places if _is_small(one := getattr(module, key, None))}
        if found and self._steps.has_work:
            rows = buffer.new_rows()
            rows.add_many(list(found), rows.table.read_many(list(found.values())))  # type: ignore[arg-type]


def _is_small(buffer: object) -> bool:
    is_plain = type(buffer) is torch.Tensor and buffer.is_floating_point() and not buffer.is_meta
    return is_plain and 0 < buffer.numel() <= MAX_BUFFER_ELEMENTS  # type: ignore[attr-defined]
