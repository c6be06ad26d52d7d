"""This module reads weight gradients before reduction, after it for `grad_norm`, and as the optimizer uses them."""

import weakref
from collections.abc import Callable, Iterable
from itertools import filterfalse
from types import MethodType

import torch

from trainmon.collect import shards
from trainmon.collect.buffers import NORM_TERM, SHARDED_NORM_TERM, RowBuffer, StepBuffer, seq_counter
from trainmon.collect.collector import Collector, CollectorContext
from trainmon.collect.events import Backward, StepEnd
from trainmon.collect.gradient_hooks import GradientHooks
from trainmon.collect.gradient_order import GradientOrder
from trainmon.collect.gradient_readings import GradientReadings, ListReading
from trainmon.collect.model_index import ParamInfo
from trainmon.engines.accessors import Readable
from trainmon.engines.autograd import in_backward, shape_of, version_of
from trainmon.engines.compiler import never_compile
from trainmon.engines.distributed import has_peers, is_distributed
from trainmon.engines.engine import AnyOptimizer, EngineOptimizer
from trainmon.engines.scaler import scale_left_in_gradients
from trainmon.engines.shard_spec import ShardSpec
from trainmon.schema import kinds, records
from trainmon.stats.kernel import Scale


class GradientCollector(Collector):
    """The `GradientCollector` records the weight gradients and their total norm.

    Any backward may be the step's last, and clipping may follow it unannounced, so the gradients are read after each.
    An optimizer step keeps the latest reading of each of the optimizer's parameters.
    """

    component = "gradients"

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        self._per_micro_step = "micro_gradients" in self._config.collect
        self._is_wanted = "gradients" in self._config.collect or self._per_micro_step
        self._look_closely = self._errors.hook(self.component, self._on_accumulated)
        # This refers to the running backward while its hooks have nothing to do but note their parameters.
        self._plain_backward: Callable[[], Backward | None] = _no_backward
        note = self._note_accumulated
        never_compile(note.__code__)
        self._hooks = GradientHooks(lambda param: MethodType(note, param))
        self._order = GradientOrder(self._hooks)
        # The first gradient of each backward shows whether something changes the gradients before that backward ends.
        self._witness: tuple[torch.Tensor, object] | None = None
        self._are_changed_early = self._was_full = False
        self._has_norm = False
        self._scale: Scale = None
        self._consumed: dict[tuple[object, ...], list[RowBuffer]] = {}
        self._finalized: set[ParamInfo] = set()
        self._is_norm_partial = False
        self._forget_readings()
        self.begin_step()

    def _forget_readings(self) -> None:
        """Reset what the collector knows of the open step.

        `_touched` maps the parameters that the running backward has reached to their `seq`, and `_touched_earlier`
        does so for the step's finished backwards. `_unreduced` holds each gradient's latest reading before reduction,
        and `_for_norm` the readings from which `grad_norm` is computed. `_unclipped` holds the latest of those for
        each virtual stage, if a sentinel step has no other reading from before the clipping.
        """
        self._micro_step_of: dict[ParamInfo, int] = {}
        self._seen_before_reduce: set[ParamInfo] = set()
        self._touched: dict[ParamInfo, int] = {}
        self._touched_earlier: dict[ParamInfo, int] = {}
        self._unreduced, self._for_norm = GradientReadings(), GradientReadings()
        self._unclipped: dict[int, ListReading] = {}
        self._micro_steps_reduced: list[bool] = []
        self._last_reduced: list[RowBuffer] = []

    def begin_step(self) -> None:
        params = self._index.params
        # A run of sentinel steps reads alike for as long as the model has the same parameters.
        if self._steps.is_full or self._was_full or params is not self._hooks.followed:
            self._choose_when_to_read(params)
        self._was_full = self._steps.is_full
        if not in_backward():
            self._order.begin_step(self._may_lift_hooks())
        if self._steps.is_full or self._hooks.lifted or params is not self._hooks.followed:
            self._hooks.follow(params)

    def _choose_when_to_read(self, params: list[ParamInfo]) -> None:
        self._read_in_hook: set[ParamInfo] = set()
        self._waited_for: set[ParamInfo] = set()
        self._read_after_backward = params
        self._read_before_reduce: list[ParamInfo] = []
        # A reducer may divide or overwrite a gradient right after its hook.
        if self._is_wanted and is_distributed():
            when = {param: param.accessor.readable() for param in params}
            is_on_trial = self._steps.is_early and self._steps.is_full
            can_wait = self._setup.spares_local_gradients and not (is_on_trial or self._are_changed_early)
            in_hook = {param for param in params if when[param] is Readable.IN_HOOK}
            self._read_in_hook, self._waited_for = (set(), in_hook) if can_wait else (in_hook, set())
            if not self._steps.is_full:  # A launch for each parameter is too dear for a sentinel step.
                self._read_in_hook = set()
            later = (param for param in params if when[param] is Readable.AFTER_BACKWARD or param in self._waited_for)
            self._read_after_backward = list(later)
            self._read_before_reduce = [param for param in params if when[param] is Readable.BEFORE_REDUCE]
        self._has_shards = has_peers() and any(param.accessor.is_split for param in params)

    def _may_lift_hooks(self) -> bool:
        """Return whether the step needs of the hooks only the order of the gradients among themselves."""
        if self._per_micro_step or not self._index.is_plain or self._setup.topology.virtual_stages > 1:
            return False
        if not self._steps.is_full:
            return len(self._read_after_backward) == len(self._index.params)
        return not (self._steps.is_sampled or is_distributed() or "activation_gradients" in self._config.collect)

    @property
    def _is_norm_shared(self) -> bool:
        return self._has_shards or len(self._setup.topology.pp_ranks) > 1

    def set_observing(self, is_observing: bool) -> None:
        self._hooks.set_active(is_observing)

    def on_outputs(self, forward: object, outputs: object) -> None:
        self._hooks.catch_up()
        self._order.note_forward()

    def before_backward(self) -> None:
        self._order.before_backward()

    def begin_backward(self) -> None:
        self._hooks.catch_up()
        self._order.begin_backward()

    def _note_accumulated(self, param: ParamInfo, leaf: torch.Tensor) -> None:
        if self._plain_backward() is None:
            self._look_closely(param, leaf)
        else:
            self._touched[param] = next(seq_counter)

    def _on_accumulated(self, param: ParamInfo, leaf: torch.Tensor) -> None:
        if not self._steps.observing:
            return
        backward = self._steps.backward()
        backward.reached_params = True
        backward.stages.add(param.stage)
        if not self._touched:
            self._witness = leaf, _gradient_mark(leaf)
        self._touched[param] = seq = next(seq_counter)
        if not self._read_in_hook and self._setup.topology.virtual_stages == 1:
            self._plain_backward = weakref.ref(backward)
        if param in self._read_in_hook and (shard := param.accessor.local_gradient()) is not None:
            table, (gradient, spec) = self._steps.buffer.table, shard
            row = table.read(gradient, backward.scale)
            self._unreduced.put(param, (table, row, seq, shape_of(gradient), gradient.dtype, spec))

    def end_backward(self, backward: Backward) -> None:
        touched, self._touched, self._scale = self._order.complete(self._touched), {}, backward.scale
        backward.params, self._plain_backward = touched, _no_backward
        self._touched_earlier = {**self._touched_earlier, **touched} if self._touched_earlier else touched
        witness, self._witness = self._witness, None
        if not self._is_wanted:
            return
        # DDP reduces early if its last gradient comes from a nested backward, as under a reentrant checkpoint.
        if witness is not None and witness[1] != _gradient_mark(witness[0]):
            self._are_changed_early = True
            self._read_after_backward = [one for one in self._read_after_backward if one not in self._waited_for]
            self._unreduced = GradientReadings(
                {param: one for param, one in self._unreduced.items() if param not in self._waited_for}
            )
        # A gradient that this backward left alone still goes to the optimizer, and may have been zeroed since.
        waiting = self._read_after_backward
        if self._finalized:
            waiting = [param for param in waiting if param not in self._finalized or param in touched]
        # A schedule scales one stage's gradients while the next still runs.
        if self._waited_for and self._setup.topology.virtual_stages > 1:
            waiting = [param for param in waiting if param.stage in backward.stages or param not in self._waited_for]
        self._unreduced.add(self._read(waiting, shards.LOCAL_GRADIENT, touched))
        if self._per_micro_step:
            self._add_sums_so_far(touched)
        # An all-reduce spreads a NaN to every rank, so the inputs of earlier reductions are kept to show its origin.
        self._steps.buffer.row_buffers += self._last_reduced
        self._last_reduced = []
        self._micro_steps_reduced.append(self._setup.is_reducing())
        if self._micro_steps_reduced[-1]:
            self._last_reduced = self._unreduced.row_buffers(
                self._index, kinds.GRAD_UNREDUCED_EARLIER, self._index.targets_among(list(touched))
            )
            for rows in self._last_reduced:
                rows.micro_step = self._steps.buffer.micro_steps[min(backward.stages)]

    def _add_sums_so_far(self, touched: dict[ParamInfo, int]) -> None:
        unread = [param for param in self._read_before_reduce if param not in self._seen_before_reduce]
        self._unreduced.add(self._read(unread, shards.LOCAL_GRADIENT, touched))
        self._seen_before_reduce.clear()
        self._micro_step_of.update({param: self._steps.buffer.micro_steps[param.stage] for param in touched})
        self._steps.buffer.row_buffers += self._unreduced_rows(list(touched))

    def before_reduce(self, parameters: Iterable[torch.Tensor]) -> None:
        if self._is_wanted:
            self._scale = self._steps.backward().scale if in_backward() else self._scale
            params = self._index.params_in(parameters)
            self._seen_before_reduce.update(params if self._per_micro_step else ())
            self._unreduced.add(self._read(params, shards.LOCAL_GRADIENT, self._touched_earlier | self._touched))

    def end_reduction(self, backward: Backward) -> None:
        if not self._is_wanted or self._setup.reduces_late:
            return
        if self._micro_steps_reduced[-1]:
            self.after_late_reduction(self._index.params)
        else:
            self._take_as_final()

    def _take_as_final(self) -> None:
        self._has_norm = bool(self._unreduced) and (not has_peers() or self._setup.needs_no_reduction)
        self._for_norm = self._unreduced if self._has_norm else GradientReadings()

    def after_late_reduction(self, params: list[ParamInfo]) -> None:
        if self._is_wanted and (self._unreduced or self._touched_earlier):
            self._has_norm = True
            if self._for_norm is self._unreduced:
                self._for_norm = GradientReadings(dict(self._unreduced))
            self._for_norm.add(reading := self._read(params, shards.REDUCED_GRADIENT))
            if not (self._steps.is_full or self._unreduced):
                self._unclipped |= dict.fromkeys(self._index.stages_of(params), reading)

    def _read(
        self, params: list[ParamInfo], fetch: shards.Fetch, seq_of: dict[ParamInfo, int] | None = None
    ) -> ListReading:
        table, found = self._steps.buffer.table, shards.fetch_shards(self._index, params, fetch)
        # A parameter that `seq_of` lacks gets a new number.
        seqs = list(map((seq_of or {}).get, found.params, seq_counter))
        return ListReading(found.params, table, table.read_many(found.tensors, self._scale), seqs, found.specs)

    def consume_gradients(self, optimizer: AnyOptimizer) -> None:
        if not self._is_wanted:
            return
        held = self._index.params_of(optimizer)
        # If a closure runs many times, only its last run is kept. An engine may step one group at a time.
        key = optimizer, *held[:1]
        for rows in self._consumed.get(key, ()):
            rows.keep([])
        # A sentinel step reads each gradient once, and prefers it as the backward left it.
        if not (self._steps.is_full or in_backward()) and self._unreduced:
            most = max(self._unreduced, self._for_norm, key=len)
            # A loop may have dropped some gradients since. Asking an engine for each would be too dear.
            held = list(shards.with_gradient(held)) if self._index.is_plain else held
            self._consumed[key] = self._finalize(most.among(held))
            self._steps.buffer.row_buffers += self._consumed[key]
            return
        gradients = shards.fetch_shards(self._index, held, shards.CONSUMED_GRADIENT)
        if in_backward():  # The optimizer steps from a gradient hook, and frees the gradient before our hook runs.
            self._scale = self._steps.backward().scale
            self._unreduced.add(self._read(gradients.params, shards.LOCAL_GRADIENT))
            self._take_as_final()
        self._consumed[key] = self._finalize(gradients.params)
        if self._steps.is_full or not self._unreduced:
            self._consumed[key].append(reduced := RowBuffer(self._steps.buffer.table))
            if has_peers() or not self._index.targets_all:
                gradients = gradients.where(list(map(self._is_recorded, gradients.params, gradients.specs)))
            scale = scale_left_in_gradients(optimizer)
            shards.add_shards(reduced, self._index, self._sharding, kinds.GRAD_REDUCED, gradients, scale)
        self._steps.buffer.row_buffers += self._consumed[key]

    def _is_recorded(self, param: ParamInfo, spec: ShardSpec | None) -> bool:
        return param.is_target and not self._sharding.is_duplicate(spec)

    def skip_update(self, optimizer: EngineOptimizer) -> None:
        """Record the readings from before the skipped step, since the engine has cleared the gradients by now."""
        params = [param for param in self._index.params_of(optimizer) if param in self._for_norm]
        kept = [param for param in params if self._is_recorded(param, self._for_norm[param][-1])]
        self._note(kinds.GRAD_REDUCED, self._for_norm, kept)
        finalized = self._finalize(params)
        self._steps.buffer.row_buffers += finalized + self._for_norm.row_buffers(self._index, kinds.GRAD_REDUCED, kept)

    def _finalize(self, params: list[ParamInfo]) -> list[RowBuffer]:
        """Mark the readings of `params` as final, and return their rows of unreduced gradients and of the norm."""
        self._finalized.update(params)
        self._last_reduced = []
        if params and not self._has_norm and self._steps.is_kept:
            self._is_norm_partial = True
            if self._unreduced:
                self._errors.not_observed(_NO_REDUCTION, records.GRAD_NORM)
            elif self._steps.is_full and not self._steps.buffer.micro_steps:
                self._errors.not_observed(_NO_BACKWARD, kinds.GRAD_UNREDUCED, records.GRAD_NORM)
        return self._unreduced_rows(params) + self._unclipped_rows() + self._norm_rows(params)

    def _unclipped_rows(self) -> list[RowBuffer]:
        """Return the rows that show where the backward made a NaN, which clipping spreads to all gradients."""
        readings, self._unclipped = self._unclipped, {}
        return [
            reading.rows_in_order(self._index, kinds.GRAD_UNCLIPPED, self._touched_earlier, stage)
            for stage, reading in readings.items()
        ]

    def _unreduced_rows(self, params: list[ParamInfo]) -> list[RowBuffer]:
        self._note(kinds.GRAD_UNREDUCED, self._unreduced, targets := self._index.targets_among(params))
        row_buffers = self._unreduced.row_buffers(self._index, kinds.GRAD_UNREDUCED, targets)
        if self._per_micro_step:
            latest = {param.series[kinds.GRAD_UNREDUCED]: self._micro_step_of.get(param, 0) for param in targets}
            for rows in row_buffers:
                rows.series = [series._replace(micro_step=latest[series]) for series in rows.series]
        return row_buffers

    def _norm_rows(self, params: list[ParamInfo]) -> list[RowBuffer]:
        if not self._is_norm_shared:
            return self._for_norm.row_buffers(self._index, NORM_TERM, params)
        spec = {param: self._for_norm[param][-1] for param in params if param in self._for_norm}
        if any(one is not None and (one.partial or one.is_own) for one in spec.values()):
            self._is_norm_partial = True
            self._errors.not_observed(_NOT_SHARDS, records.GRAD_NORM)
        counted = [param for param in spec if not self._sharding.is_counted_elsewhere(spec[param])]
        return self._for_norm.row_buffers(self._index, SHARDED_NORM_TERM, counted)

    def _note(self, kind: str, readings: GradientReadings, params: list[ParamInfo]) -> None:
        if has_peers():
            self._sharding.note(kind, params := readings.among(params), [readings[param][-1] for param in params])

    def unconsumed(self) -> list[RowBuffer]:
        """Return the rows of the gradients that no optimizer has consumed on this rank in this step."""
        rest = list(filterfalse(self._finalized.__contains__, self._unreduced))
        return self._unreduced_rows(rest) + ([] if self._finalized else self._norm_rows(rest))

    def end_step(self, buffer: StepBuffer, end: StepEnd) -> None:
        self._plain_backward = _no_backward
        if end is not StepEnd.SPLIT:
            buffer.row_buffers += self.unconsumed()
            if self._micro_steps_reduced:
                is_cut = any(self._micro_steps_reduced[:-1])
                buffer.unreduced_covers = self._setup.unreduced_covers if is_cut else "all micro steps"
            self._forget_readings()
        if self._is_norm_partial:
            buffer.drop(NORM_TERM, SHARDED_NORM_TERM)
        elif self._has_norm and self._is_norm_shared and SHARDED_NORM_TERM not in buffer.dropped:
            buffer.new_rows().add_scalar("", 0.0, SHARDED_NORM_TERM)  # The reader needs a part from every rank.
        self._has_norm, self._is_norm_partial = self._has_norm and end is StepEnd.SPLIT, False
        del self._micro_steps_reduced[:-1]
        self._consumed.clear()
        self._finalized.clear()

    def detach(self) -> None:
        self._hooks.follow([])


_NO_REDUCTION = "no known engine reduced the gradients, so their sum is unknown"
_NO_BACKWARD = "no backward filled the gradients"
_NOT_SHARDS = "some gradients are partial sums or experts', so the ranks' parts do not add up to it"


def _no_backward() -> None: ...


def _gradient_mark(leaf: torch.Tensor) -> object:
    """Return a value that changes if the gradient of `leaf` is replaced, or changed in place."""
    gradient = leaf.grad
    return None if gradient is None else (id(gradient), version_of(gradient))
