"""Reads the weights before and after each update, and the change between."""

import torch

from trainmon.collect import shards
from trainmon.collect.buffers import StepBuffer
from trainmon.collect.model_index import ModelIndex, ParamInfo
from trainmon.collect.sharding import ShardingTracker
from trainmon.collect.step_tracker import Collector, StepTracker
from trainmon.engines.engine import AnyOptimizer
from trainmon.schema import records
from trainmon.stats.table import Samples


class ParameterCollector(Collector):
    component = "parameters"

    def __init__(self, steps: StepTracker, model_index: ModelIndex, sharding: ShardingTracker) -> None:
        self._steps = steps
        self._index = model_index
        self._sharding = sharding
        # The trained weights; those that this rank steps; their samples.
        self._before: dict[AnyOptimizer, tuple[list[ParamInfo], list[ParamInfo], Samples]] = {}
        self._read_before: set[ParamInfo] = set()

    def before_update(self, optimizer: AnyOptimizer) -> None:
        params = _readable(self._index.params_of(optimizer))
        self._read(records.PARAM_ORIGIN, params)
        self._read_before.update(params)
        trained = [param for param in params if param.parameter.requires_grad or param.parameter.grad is not None]
        masters = shards.fetch_shards(trained, shards.MASTER)
        self._before[optimizer] = trained, list(masters), Samples(shards.tensors_of(masters))

    def after_update(self, optimizer: AnyOptimizer) -> None:
        if optimizer not in self._before:
            return
        trained, stepped, samples = self._before.pop(optimizer)
        self._read(records.PARAM_UPDATED, trained)
        rows, masters = self._steps.buffer.new_rows(), shards.fetch_shards(stepped, shards.MASTER)
        if len(masters) == len(stepped):
            changes = rows.table.read_changes(samples, shards.tensors_of(masters))
            rows.add_many([param.series[records.UPDATE] for param in stepped], changes)
            self._sharding.note(records.UPDATE, masters)

    def split_step(self, buffer: StepBuffer) -> None:
        self.end_step(buffer, is_last=False)

    def end_step(self, buffer: StepBuffer, is_last: bool) -> None:
        # Frozen weights, and those of a step that died, can be the cause of a fault too.
        if self._steps.has_work:
            changed_by_hand = not self._index.setup.optimizers and not is_last
            rest = _readable([param for param in self._index.params if param not in self._read_before])
            self._read(records.PARAM_UPDATED if changed_by_hand else records.PARAM_ORIGIN, rest)
        self._read_before.clear()
        self._before.clear()

    def _read(self, kind: str, params: list[ParamInfo]) -> None:
        found = shards.fetch_shards(params, shards.WEIGHT if kind == records.PARAM_ORIGIN else shards.UPDATED_WEIGHT)
        shards.add_shards(self._steps.buffer.new_rows(), self._sharding, kind, found, checksum=True)


def _readable(params: list[ParamInfo]) -> list[ParamInfo]:
    return [param for param in params if param.is_target and not torch.nn.parameter.is_lazy(param.parameter)]
