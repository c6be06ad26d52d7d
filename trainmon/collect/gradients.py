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
from trainmon.collect.gradient_schedule import GradientSchedule, Witness
from trainmon.collect.model_index import ParamInfo
from trainmon.engines.autograd import in_backward, shape_of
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
        self._schedule = GradientSchedule(self._steps, self._setup, self._is_wanted)
        self._witness: Witness | None = None
        self._was_full = False
        self._has_norm = False
        self._scale: Scale = None
        self._consumed: dict[tuple[object, ...], list[RowBuffer]] = {}
        self._finalized: set[ParamInfo] = set()
        self._used_in_backward: list[ParamInfo] = []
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
            self._schedule.choose(params)
            self._has_shards = has_peers() and any(param.accessor.is_split for param in params)
        self._was_full = self._steps.is_full
        if not in_backward():
            self._order.begin_step(self._may_lift_hooks())
        if self._steps.is_full or self._hooks.lifted or params is not self._hooks.followed:
            self._hooks.follow(params)

    def _may_lift_hooks(self) -> bool:
        """Return whether the step needs of the hooks only the order of the gradients among themselves."""
        if self._per_micro_step or not self._index.is_plain or self._setup.topology.virtual_stages > 1:
            return False
        if not self._steps.is_full:
            return len(self._schedule.after_backward) == len(self._index.params)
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
            self._witness = Witness(leaf)
        self._touched[param] = seq = next(seq_counter)
        if not self._schedule.in_hook and self._setup.topology.virtual_stages == 1:
            self._plain_backward = weakref.ref(backward)
        if param in self._schedule.in_hook:
            self._read_one(param, seq, backward.scale)

    def _read_one(self, param: ParamInfo, seq: int, scale: Scale) -> None:
        if (shard := param.accessor.local_gradient()) is not None:
            table, (gradient, spec) = self._steps.buffer.table, shard
            row = table.read(gradient, scale)
            self._unreduced.put(param, (table, row, seq, shape_of(gradient), gradient.dtype, spec))

    def end_backward(self, backward: Backward) -> None:
        self._finalize_backward()
        touched, self._touched, self._scale = self._order.complete(self._touched), {}, backward.scale
        backward.params, self._plain_backward = touched, _no_backward
        self._touched_earlier = {**self._touched_earlier, **touched} if self._touched_earlier else touched
        witness, self._witness, waited_for = self._witness, None, self._schedule.waited_for
        if not self._is_wanted:
            return
        # DDP reduces early if its last gradient comes from a nested backward, as under a reentrant checkpoint.
        if witness is not None and witness.has_changed:
            self._schedule.stop_waiting()
            self._unreduced = GradientReadings(
                {param: one for param, one in self._unreduced.items() if param not in waited_for}
            )
        # A gradient that this backward left alone still goes to the optimizer, and may have been zeroed since.
        waiting = self._without_masters(self._schedule.after_backward)
        if self._finalized:
            waiting = [param for param in waiting if param not in self._finalized or param in touched]
        # A schedule scales one stage's gradients while the next still runs.
        if waited_for and self._setup.topology.virtual_stages > 1:
            waiting = [param for param in waiting if param.stage in backward.stages or param not in waited_for]
        self._unreduced.add(self._read(waiting, shards.LOCAL_GRADIENT, touched))
        if witness is not None and self._index.is_plain and not self._finalized:
            self._follow_freeing(witness)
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

    def _without_masters(self, params: list[ParamInfo]) -> list[ParamInfo]:
        """Leave out the loop's own master weights, whose gradients are the last step's until it copies them in."""
        outside = self._index.outside_model
        return [one for one in params if one not in outside or one in self._touched_earlier] if outside else params

    def _follow_freeing(self, witness: Witness) -> None:
        """Read each gradient from its hook while the loop frees them within the backward, as LOMO does."""
        if witness.was_missing and not self._unreduced:
            self._errors.not_observed(_FREED_AT_ONCE, kinds.GRAD_UNREDUCED, records.GRAD_NORM)
        elif witness.is_freed != self._schedule.are_freed_early:
            self._schedule.are_freed_early = witness.is_freed
            self._schedule.choose(self._index.params)
            if witness.is_freed:
                self._is_norm_partial = True
                self._errors.not_observed(_FREED_EARLY, f"some gradients at step {self._steps.buffer.step}")

    def _add_sums_so_far(self, touched: dict[ParamInfo, int]) -> None:
        unread = [param for param in self._schedule.before_reduce if param not in self._seen_before_reduce]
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
            self.after_late_reduction(self._without_masters(self._index.params))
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
        if in_backward():
            self._consume_in_backward(optimizer, held)
            return
        # If a closure runs many times, only its last run is kept. An engine may step one group at a time.
        key = optimizer, *held[:1]
        for rows in self._consumed.get(key, ()):
            rows.keep([])
        # A sentinel step reads each gradient once, and prefers it as the backward left it.
        if not self._steps.is_full and self._unreduced:
            most = max(self._unreduced, self._for_norm, key=len)
            # A loop may have dropped some gradients since. Asking an engine for each would be too dear.
            held = list(shards.with_gradient(held)) if self._index.is_plain else held
            self._consumed[key] = self._finalize(most.among(held))
        else:
            gradients = shards.fetch_shards(self._index, held, shards.CONSUMED_GRADIENT)
            self._consumed[key] = [*self._finalize(gradients.params), self._reduced_rows(optimizer, gradients)]
        self._steps.buffer.row_buffers += self._consumed[key]

    def _consume_in_backward(self, optimizer: AnyOptimizer, held: list[ParamInfo]) -> None:
        """Read the gradients of an optimizer that steps from a gradient hook, and frees them before our hooks run."""
        gradients = shards.fetch_shards(self._index, held, shards.CONSUMED_GRADIENT)
        self._scale = self._steps.backward().scale
        if len(gradients.params) == 1:  # A list's plan would cost several times as much as the read.
            self._read_one(gradients.params[0], next(seq_counter), self._scale)
        else:
            self._unreduced.add(self._read(gradients.params, shards.LOCAL_GRADIENT))
        self._used_in_backward += gradients.params
        if self._steps.is_full or not self._unreduced:
            self._steps.buffer.row_buffers.append(self._reduced_rows(optimizer, gradients))

    def _finalize_backward(self) -> None:
        """Make the rows for all optimizers that have stepped within the backward, since there may be hundreds."""
        params, self._used_in_backward = self._used_in_backward, []
        if params:
            self._take_as_final()
            self._steps.buffer.row_buffers += self._finalize(list(dict.fromkeys(params)))

    def _reduced_rows(self, optimizer: AnyOptimizer, gradients: shards.Shards) -> RowBuffer:
        rows, scale = RowBuffer(self._steps.buffer.table), scale_left_in_gradients(optimizer)
        if has_peers() or not self._index.targets_all:
            gradients = gradients.where(list(map(self._is_recorded, gradients.params, gradients.specs)))
        shards.add_shards(rows, self._index, self._sharding, kinds.GRAD_REDUCED, gradients, scale)
        return rows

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
        return self._unreduced_rows(rest) + (self._norm_rows(rest) if len(rest) == len(self._unreduced) else [])

    def end_step(self, buffer: StepBuffer, end: StepEnd) -> None:
        self._plain_backward = _no_backward
        self._finalize_backward()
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
_FREED_AT_ONCE = "a hook of the loop's frees each gradient, and no monitored optimizer has used it"
_FREED_EARLY = "the loop frees them within the backward; from now on each is read as it arrives"
_NOT_SHARDS = "some gradients are partial sums or experts', so the ranks' parts do not add up to it"


def _no_backward() -> None: ...
