"""This module measures the share of each tensor that would underflow or overflow in a cast to fp16 or fp8."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from trainmon.collect import shards
from trainmon.collect.buffers import RowBuffer
from trainmon.collect.model_index import ModuleInfo
from trainmon.collect.parameters import readable
from trainmon.collect.signals.common import ForwardSignal, plain
from trainmon.collect.slots import input_tensors, output_tensors
from trainmon.engines.engine import AnyOptimizer
from trainmon.engines.scaler import scale_left_in_gradients
from trainmon.schema import kinds
from trainmon.schema.records import Series
from trainmon.stats.kernel import Scale
from trainmon.stats.torch_kernel import chunks, widened

_FORMATS = [torch.finfo(dtype) for dtype in (torch.float16, torch.float8_e4m3fn, torch.float8_e5m2)]
# A magnitude up to half the smallest subnormal rounds to zero.
_FLOORS = [one.smallest_normal * one.eps / 2 for one in _FORMATS]


class PrecisionSignal(ForwardSignal):
    """The `PrecisionSignal` measures the targets' activations and weights, and the gradients of both."""

    component = "precision"
    kind = kinds.PRECISION_ACTV
    absence = "no module with a floating-point tensor ran"

    def follow(self, modules: Sequence[ModuleInfo]) -> None:
        for info in modules:
            if info.is_target and not info.is_root:
                self.hook(info, self._on_call)

    def _on_call(self, info: ModuleInfo, args: Any, output: Any) -> None:
        outputs = output_tensors(output)
        for slot, tensor in [*input_tensors(args, {}), *outputs]:
            if tensor.is_floating_point() and tensor.numel():
                series = self.add(info, partial(_count, tensor, None), _finish, f"{info.name}.{slot}")
                if series and self._forward and slot.startswith("output") and tensor.grad_fn is not None:
                    place = self._forward.rows, series._replace(kind=kinds.PRECISION_ACTV_GRAD), self._steps.buffer.step
                    tensor.register_hook(partial(self._errors.hook(self.component, self._on_gradient), *place))

    def _on_gradient(self, rows: RowBuffer, series: Series, step: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None and self._steps.is_full and step == self._steps.buffer.step:
            self._measure(rows, series, gradient, self._steps.backward().scale)

    def before_update(self, optimizer: AnyOptimizer) -> None:
        self._measure_params(kinds.PRECISION_PARAM, optimizer, shards.WEIGHT, None)

    def consume_gradients(self, optimizer: AnyOptimizer) -> None:
        scale = scale_left_in_gradients(optimizer)
        self._measure_params(kinds.PRECISION_GRAD, optimizer, shards.CONSUMED_GRADIENT, scale)

    def _measure_params(self, kind: str, optimizer: AnyOptimizer, fetch: shards.Fetch, scale: Scale) -> None:
        found = shards.fetch_shards(self._index, readable(self._index.params_of(optimizer)), fetch)
        rows = self._steps.buffer.new_rows()
        for param, tensor in zip(found.params, found.tensors, strict=True):
            if tensor.numel():
                self._measure(rows, param.series[kind], tensor, scale)

    def _measure(self, rows: RowBuffer, series: Series, tensor: torch.Tensor, scale: Scale) -> None:
        if (numbers := self.measured(partial(_count, tensor, scale), series.kind, series.name)) is not None:
            rows.add_measures(series, numbers, _finish)


def _count(tensor: torch.Tensor, scale: Scale) -> torch.Tensor:
    """Return for each chunk its size, and how many of its magnitudes are above each bound that `_finish` expects."""
    tensor = plain(tensor)

    def magnitudes() -> Iterator[torch.Tensor]:
        for chunk in chunks(tensor):
            values = widened(chunk).abs()
            yield values if scale is None else values / scale.reshape(()).to(values, non_blocking=True)

    peak = torch.stack([one.nan_to_num(0, 0).max() for one in magnitudes()]).max()
    once_scaled = [peak * (floor / one.max) for floor, one in zip(_FLOORS[1:], _FORMATS[1:], strict=True)]
    bounds: list[Any] = [0, *_FLOORS, *(one.max for one in _FORMATS), *once_scaled]
    counts = []
    for one in magnitudes():
        counts += [one.new_full((), len(one)), *((one > bound).sum(dtype=one.dtype) for bound in bounds)]
    return torch.stack(counts)


def _finish(numbers: np.ndarray) -> dict[str, float]:
    count, nonzero, *above = numbers.reshape(-1, 10).sum(axis=0)
    shares = [(nonzero - kept) / count for kept in above[:3]] + [one / count for one in above[3:6]]
    shares += [(nonzero - kept) / count for kept in above[6:]]
    return dict(zip(kinds.spec(kinds.PRECISION_ACTV).measures, shares, strict=True))


COLLECTOR = PrecisionSignal
