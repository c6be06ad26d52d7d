"""This module reads the weights before and after each update, and the change between the two."""

from collections.abc import Iterable
from itertools import filterfalse
from operator import attrgetter

import torch
from torch.optim import Optimizer

from trainmon.collect import shards
from trainmon.collect.buffers import StepBuffer
from trainmon.collect.collector import Collector, CollectorContext
from trainmon.collect.events import StepEnd
from trainmon.collect.model_index import ParamInfo
from trainmon.engines import float8, low_precision
from trainmon.engines.autograd import unintercepted
from trainmon.engines.engine import AnyOptimizer, parameters_of
from trainmon.schema import kinds
from trainmon.stats.table import Samples

_HIDDEN_MASTERS = "the optimizer keeps master weights of its own"


class ParameterCollector(Collector):
    """The `ParameterCollector` records the kinds `param_origin`, `param_updated`, `update` and `param_scale`."""

    component = "parameters"
    needs_full_steps = True

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        # Each value holds the trained parameters, the ones that this rank steps, and samples of the latter.
        self._before: dict[AnyOptimizer, tuple[list[ParamInfo], list[ParamInfo], Samples]] = {}
        self._sizes: dict[AnyOptimizer, tuple[int, int]] = {}
        self._read_before: set[ParamInfo] = set()

    def before_update(self, optimizer: AnyOptimizer) -> None:
        params = self._due(self._index.params_of(optimizer))
        self._read(kinds.PARAM_ORIGIN, params)
        self._read_before.update(params)
        trained = list(filter(_is_trained, params))
        if is_hidden := low_precision.hides_master_weights(optimizer):
            self._errors.not_observed(_HIDDEN_MASTERS, kinds.UPDATE)
        masters = shards.fetch_shards(self._index, [] if is_hidden else trained, shards.MASTER)
        self._before[optimizer] = trained, masters.params, Samples(masters.tensors)

    def before_inner_update(self, inner: Optimizer) -> None:
        """Leave out the update if `inner` steps wider copies of the weights, which these follow only when rounded."""
        # The copies may be laid flat, so only their total size is compared.
        elements, size = _size(parameters_of(inner))
        for outer, (trained, _, _) in self._before.items():
            if outer not in self._sizes:  # There may be an inner optimizer for each weight.
                self._sizes[outer] = _size([one.parameter for one in self._index.params_of(outer) if _is_trained(one)])
            own_elements, own_size = self._sizes[outer]
            if elements == own_elements and size > own_size:
                self._errors.not_observed(_HIDDEN_MASTERS, kinds.UPDATE)
                self._before[outer] = trained, [], Samples([])

    def after_update(self, optimizer: AnyOptimizer) -> None:
        if optimizer not in self._before:
            return
        trained, stepped, samples = self._before.pop(optimizer)
        self._read(kinds.PARAM_UPDATED, trained)
        rows, masters = self._steps.buffer.new_rows(), shards.fetch_shards(self._index, stepped, shards.MASTER)
        if len(masters.params) == len(stepped):
            changes = rows.table.read_changes(samples, masters.tensors)
            rows.add_many(self._index.series_of(stepped, kinds.UPDATE), changes)
            self._sharding.note(kinds.UPDATE, stepped, masters.specs)

    def end_step(self, buffer: StepBuffer, end: StepEnd) -> None:
        # Frozen weights, and those of a step that died, can be the cause of a fault too.
        if self._steps.has_work:
            changed_by_hand = not self._steps.has_seen_an_optimizer and end is not StepEnd.CLOSING
            rest = self._due(list(filterfalse(self._read_before.__contains__, self._index.params)))
            self._read(kinds.PARAM_UPDATED if changed_by_hand else kinds.PARAM_ORIGIN, rest)
            if self._index.coded:
                self._errors.not_observed("bitsandbytes stores them as codes", "quantized weights")
        self._read_before.clear()
        self._before.clear()
        self._sizes.clear()

    def _due(self, params: list[ParamInfo]) -> list[ParamInfo]:
        """Return those of `params` that this step reads. Under a budget, frozen weights are read seldom."""
        if self._config.budget is None or self._steps.is_early or self._steps.is_full_on_all_ranks:
            return readable(params)
        return readable(list(filter(_is_trained, params)))

    def _read(self, kind: str, params: list[ParamInfo]) -> None:
        found = shards.fetch_shards(
            self._index, params, shards.WEIGHT if kind == kinds.PARAM_ORIGIN else shards.UPDATED_WEIGHT
        )
        shards.add_shards(self._steps.buffer.new_rows(), self._index, self._sharding, kind, found, checksum=True)
        if kind == kinds.PARAM_ORIGIN and self._index.with_scales:
            self._read_scales(filter(set(params).__contains__, self._index.with_scales))

    def _read_scales(self, params: Iterable[ParamInfo]) -> None:
        rows = self._steps.buffer.new_rows()
        with unintercepted():
            found = {one: scale for one in params if (scale := float8.scale_of(one.parameter)) is not None}
        rows.add_many([one.series[kinds.PARAM_SCALE] for one in found], rows.table.read_many(list(found.values())))


def _is_trained(param: ParamInfo) -> bool:
    return param.parameter.requires_grad or param.parameter.grad is not None


def _size(tensors: list[torch.Tensor]) -> tuple[int, int]:
    """Return the number of elements and the number of bytes."""
    tensors = list(filterfalse(torch.nn.parameter.is_lazy, tensors))
    return sum(one.numel() for one in tensors), sum(one.numel() * one.element_size() for one in tensors)


def readable(params: list[ParamInfo]) -> list[ParamInfo]:
    lazy = torch.nn.UninitializedParameter
    if any(issubclass(form, lazy) for form in set(map(type, map(attrgetter("parameter"), params)))):
        params = [param for param in params if not isinstance(param.parameter, lazy)]
    return list(filter(attrgetter("is_target"), params))
