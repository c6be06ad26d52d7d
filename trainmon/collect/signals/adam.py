"""Measures how Adam's moments stand to the gradient, and the updates that they give."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from trainmon.collect.buffers import StepBuffer
from trainmon.collect.collector import Collector, CollectorContext
from trainmon.collect.events import StepEnd
from trainmon.collect.model_index import ParamInfo
from trainmon.collect.signals.common import plain, widened
from trainmon.engines.autograd import unintercepted
from trainmon.engines.engine import AnyOptimizer, states_of
from trainmon.engines.scaler import scale_left_in_gradients
from trainmon.schema import kinds
from trainmon.stats.torch_kernel import CHUNK
from trainmon.stats.views import Unobservable


class _Moments(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor
    # A number, or a tensor that may be on the device.
    steps: Any
    group: dict[str, Any]


class AdamSignal(Collector):
    component = kinds.ADAM

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        # Sums over the gradient and the moments from before the update.
        self._before: dict[ParamInfo, torch.Tensor] = {}
        self._fed: set[ParamInfo] = set()
        self._has_rows = False

    def consume_gradients(self, optimizer: AnyOptimizer) -> None:
        scale = scale_left_in_gradients(optimizer)
        gradients = {param: param.accessor.consumed_gradient() for param in self._index.params_of(optimizer)}
        self._fed.update(param for param, shard in gradients.items() if shard is not None)
        with unintercepted():
            for param, moments in self._moments(optimizer, "exp_avg_sq"):
                if (shard := gradients[param]) is not None and shard[0].layout is torch.strided:
                    self._before[param] = _compare(plain(shard[0]), scale, moments)

    def after_update(self, optimizer: AnyOptimizer) -> None:
        rows = self._steps.buffer.new_rows()
        with unintercepted():
            for param, moments in self._moments(optimizer, "max_exp_avg_sq"):
                under_eps, update, ratio = _survey(moments)
                numbers = torch.cat([under_eps, self._before.pop(param, under_eps[:0])])
                rows.add_measures(param.series[kinds.ADAM], numbers, _finish)
                rows.add_measures(param.series[kinds.ADAM_UPDATE], update, _finish_histogram)
                rows.add_measures(param.series[kinds.ADAM_RATIO], ratio, _finish_histogram)
                self._has_rows = True

    def _moments(self, optimizer: AnyOptimizer, second_key: str) -> Iterator[tuple[ParamInfo, _Moments]]:
        """Of the parameters that have a gradient in this step. `second_key` is for the moment where there are two."""
        states = states_of(optimizer)
        groups = {id(master): group for group in optimizer.param_groups for master in group["params"]}
        for param in self._index.params_of(optimizer):
            accessor = param.accessor
            state, group = states.get(accessor.master) or {}, groups.get(id(accessor.master), {})
            if not (param.is_target and param in self._fed and {"betas", "eps"} <= group.keys()):
                continue
            tensors = state.get("exp_avg"), state.get(second_key, state.get("exp_avg_sq"))
            first, second = (accessor.share_of(tensor) for tensor in tensors)
            steps = state.get("step", group.get("step"))
            if first is not None and second is not None and steps is not None and first[0].numel():
                try:
                    yield param, _Moments(plain(first[0]), plain(second[0]), steps, group)
                except Unobservable as reason:
                    self._errors.not_observed(str(reason), f"{kinds.ADAM}/{param.name}")

    def end_step(self, buffer: StepBuffer, end: StepEnd) -> None:
        if self._fed and not self._has_rows and not any(map(_may_have_skipped, self._setup.optimizers)):
            self._errors.not_observed("no optimizer has Adam's two moments", kinds.ADAM)
        self._before.clear()
        self._fed.clear()


def _may_have_skipped(optimizer: AnyOptimizer) -> bool:
    """An Adam whose first steps were skipped has no moments yet."""
    return not states_of(optimizer) and any("betas" in group for group in optimizer.param_groups)


def _chunks(*tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    for parts in zip(*(tensor.reshape(-1).split(CHUNK) for tensor in tensors), strict=True):
        yield [widened(part) for part in parts]


def _correction(beta: Any, steps: Any) -> Any:
    """1 - beta ** steps, which float32 would round badly."""
    if isinstance(steps, torch.Tensor) and steps.device.type != "cpu":
        return -torch.expm1(steps * (beta.log() if isinstance(beta, torch.Tensor) else np.log(beta) if beta else -1e30))
    return 1 - float(beta) ** float(steps)


def _compare(gradient: torch.Tensor, scale: torch.Tensor | None, moments: _Moments) -> torch.Tensor:
    """Sums of sign agreement, and of the squared gradient over the second moment that the update will leave."""
    beta, eps, sums = moments.group["betas"][1], moments.group["eps"], []
    correction = _correction(beta, moments.steps + 1)
    for given, first, second in _chunks(gradient, moments.first, moments.second):
        given = given if scale is None else given / scale.reshape(()).to(given, non_blocking=True)
        root = ((beta * second + (1 - beta) * given.square()) / correction).sqrt().clamp(min=max(eps, 1e-30))
        sums.append(torch.stack([(given.sign() * first.sign()).sum(), (given / root).square().sum().to(first.dtype)]))
    return torch.stack(sums).sum(0)


def _survey(moments: _Moments) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The count of all elements and of those under eps; the histograms of the update and of the ratio."""
    betas, eps = moments.group["betas"], moments.group["eps"]
    counts, updates, ratios = [], [], []
    for first, second in _chunks(moments.first, moments.second):
        first = first / _correction(betas[0], moments.steps)
        root = (second / _correction(betas[1], moments.steps)).sqrt()
        counts.append(torch.stack([first.new_full((), len(first)), (root < eps).sum().to(first.dtype)]))
        updates.append(_histogram(torch.where(first == 0, 0, first / (root + eps))))
        ratios.append(_histogram(torch.where(first == 0, 0, first / root)))
    return torch.stack(counts).sum(0), torch.cat(updates), torch.cat(ratios)


def _histogram(values: torch.Tensor) -> torch.Tensor:
    """Min, max and the bins of one chunk, in which float32 counts exactly. A NaN is in no bin."""
    inner = ((values + 1) * (kinds.BINS / 2)).floor().clamp(0, kinds.BINS - 1) + 1
    # Adam's first update is 1 but for rounding.
    places = torch.where(values.abs() <= 1 + 1e-5, inner, (values > 0) * (kinds.BINS + 1.0)).long()
    counts = places.new_zeros(len(kinds.BIN_COLUMNS)).scatter_add_(0, places, (~values.isnan()).long())
    return torch.cat([torch.stack([values.min(), values.max()]), counts.to(values.dtype)])


def _finish(numbers: np.ndarray) -> dict[str, float]:
    count, under_eps, *before = numbers.tolist()
    found = (
        {"mg_direction": (before[0] / count + 1) / 2, "gradient_to_moment": (before[1] / count) ** 0.5}
        if before
        else {}
    )
    return {**found, "under_eps": under_eps / count}


def _finish_histogram(numbers: np.ndarray) -> dict[str, float]:
    chunks = numbers.reshape(-1, 2 + len(kinds.BIN_COLUMNS))
    bins = dict(zip(kinds.BIN_COLUMNS, chunks[:, 2:].sum(axis=0), strict=True))
    return {"min": chunks[:, 0].min(), "max": chunks[:, 1].max(), **bins}


COLLECTOR = AdamSignal
