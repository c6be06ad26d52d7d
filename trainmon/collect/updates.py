"""This module notes what the optimizers train, whose state they make anew, and gradients that change after use."""

import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch.optim import Optimizer

from trainmon.collect.buffers import StepBuffer
from trainmon.collect.collector import Collector, CollectorContext
from trainmon.collect.events import StepEnd
from trainmon.collect.model_index import ParamInfo
from trainmon.engines.autograd import in_backward, unintercepted, version_of
from trainmon.engines.engine import AnyOptimizer, parameters_of, states_of
from trainmon.schema.evidence import Evidence
from trainmon.schema.loop import Key
from trainmon.stats import streams

# After the early steps, the weights are counted anew in one of this many steps.
COUNT_INTERVAL = 16


class UpdateCollector(Collector):
    """The `UpdateCollector` fills the part of each step's evidence that concerns the optimizers."""

    component = "the checks of the optimizer"

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        self._stateful: dict[AnyOptimizer, set[int]] = {}
        self._latest: tuple[Callable[[], object], set[int]] = lambda: None, set()
        # These list what each optimizer held and the ids of its weights with state, in this step and the previous one.
        self._updated: list[tuple[list[ParamInfo], set[int]]] = []
        self._updated_before = self._updated.copy()
        self._smallest: tuple[list[ParamInfo], ParamInfo | None] = [], None
        self._counts = 0, 0
        self._inner: list[Optimizer] = []
        # One small gradient is held from an update to the next forward, with its version.
        self._used: tuple[ParamInfo, torch.Tensor, int | None] | None = None

    def set_observing(self, is_observing: bool) -> None:
        self._used = self._used if is_observing else None

    def begin_step(self) -> None:
        used, self._used = self._used, None
        if used is None or in_backward() or version_of(used[1]) == used[2] or streams.is_capturing(used[1].device):
            return
        key = used[0].key

        def note(evidence: Evidence, numbers: np.ndarray) -> None:
            evidence.scaled_late = key if 0 < numbers[0] < np.inf else None

        with unintercepted():
            self._steps.buffer.new_rows().add_note(used[1].abs().max().float()[None], note)

    def before_update(self, optimizer: AnyOptimizer) -> None:
        self._stateful[optimizer] = self._with_state(optimizer)

    def before_inner_update(self, inner: Optimizer) -> None:
        self._inner.append(inner)

    def _with_state(self, optimizer: AnyOptimizer) -> set[int]:
        """Return the ids of the weights that have state. After the early steps, as many are taken for the same."""
        states = states_of(optimizer)
        known, ids = self._latest
        if self._steps.is_early or known() is not optimizer or len(ids) != len(states):
            ids = {id(master) for master, state in states.items() if isinstance(state, dict) and state}
            self._latest = weakref.ref(optimizer), ids
        return ids

    def after_update(self, optimizer: AnyOptimizer) -> None:
        evidence, params = self._steps.buffer.evidence, self._index.params_of(optimizer)
        before, after = self._stateful.pop(optimizer, set()), self._with_state(optimizer)
        evidence.updates += 1
        evidence.states += len(after)
        self._updated.append((params, after))
        evidence.optimizer_names += type(optimizer).__name__
        if after is not before and (new := after - before):
            evidence.new_states += _keys_among(params, new)
        if self._steps.is_sampled and isinstance(optimizer, Optimizer):
            among, param = self._smallest
            if among is not params or param is None or not _has_plain_gradient(param):
                # The last layer's gradient is the least likely to be zero.
                plain = filter(_has_plain_gradient, reversed(params))
                self._smallest = _, param = params, min(plain, key=lambda one: one.parameter.numel(), default=None)
            if param is not None and (gradient := param.parameter.grad) is not None and not gradient.is_sparse:
                self._used = param, gradient, version_of(gradient)

    def end_step(self, buffer: StepBuffer, end: StepEnd) -> None:
        evidence = buffer.evidence
        evidence.is_first, evidence.optimizers = not self._steps.has_ended_a_step, len(self._setup.optimizers)
        if evidence.new_states and self._updated_before:
            earlier = {key for params, ids in self._updated_before for key in _keys_among(params, ids)}
            evidence.has_other_states = 2 * len(earlier.intersection(evidence.new_states)) <= len(evidence.new_states)
        self._updated_before, self._updated = self._updated or self._updated_before, []
        evidence.backwards = max(buffer.micro_steps.values(), default=0)
        if self._steps.is_early or buffer.step // self._config.step_interval % COUNT_INTERVAL == 0:
            held = {param for one in self._setup.optimizers for param in self._index.params_of(one)}
            held.update(param for one in self._inner for param in self._index.params_in(parameters_of(one)))
            sizes = {param: _size(param.parameter) for param in self._index.params}
            trained = (size for param, size in sizes.items() if param in held and self._is_trainable(param))
            self._counts = sum(sizes.values()), sum(trained)
        evidence.weights, evidence.trainable = self._counts
        self._inner.clear()

    def _is_trainable(self, param: ParamInfo) -> bool:
        """Return whether a weight can get gradients. A loop assigns those of its own master weights."""
        return param.parameter.requires_grad or (
            param in self._index.outside_model and param.parameter.grad is not None
        )


def _keys_among(params: list[ParamInfo], master_ids: set[int]) -> list[Key]:
    return [param.key for param in params if id(param.accessor.master) in master_ids]


def _has_plain_gradient(param: ParamInfo) -> bool:
    return type(param.parameter.grad) is torch.Tensor and bool(param.parameter.numel())


def _size(parameter: torch.Tensor) -> int:
    """Return the number of elements, but at least 1, since an engine may have emptied the tensor on this rank."""
    return 1 if torch.nn.parameter.is_lazy(parameter) else max(1, parameter.numel())
