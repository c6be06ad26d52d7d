"""The step clock: knows when a backward, an optimizer attempt and a step begin and end, and tells the collectors."""

import contextlib
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from trainmon.collect.buffers import RowBuffer, StepBuffer
from trainmon.collect.model_index import ParamInfo
from trainmon.config import MonitorConfig
from trainmon.engines.autograd import after_backward, in_backward
from trainmon.engines.distributed import has_peers
from trainmon.engines.engine import AnyOptimizer, EngineOptimizer
from trainmon.schema import records
from trainmon.schema.error_boundary import ErrorBoundary
from trainmon.stats.table import StatTable

# Bounds the memory of a step that no optimizer ends.
MAX_MICRO_STEPS = 4096


@dataclass(eq=False)
class Backward:
    """One backward pass, with those nested in it by reentrant checkpointing."""

    number: int
    scale: torch.Tensor | None = None
    stages: set[int] = field(default_factory=set)
    reached_params: bool = False
    # The weights that it added to, in that order. Set when it ends.
    params: Mapping[ParamInfo, object] = field(default_factory=dict)
    ends_step: bool = False


class Collector:
    """A source of rows. The clock calls these in this order and, but for the first, on observed steps only."""

    component: str

    def set_observing(self, is_observing: bool) -> None:
        """Between steps: whether the next one is observed. A new collector starts out observing."""

    def begin_step(self) -> None:
        """At the step's first sign of life: a forward, a backward or an attempt."""

    def begin_backward(self) -> None: ...

    def before_reduce(self, parameters: Iterable[torch.Tensor]) -> None:
        """An engine is about to reduce their gradients, within the backward or after it."""

    def end_backward(self, backward: Backward) -> None:
        """Before any reduction has finished."""

    def end_reduction(self, backward: Backward) -> None:
        """Of those that end with the backward."""

    def after_late_reduction(self, params: list[ParamInfo]) -> None:
        """An engine has finished reducing their gradients, and has not clipped them."""

    def before_update(self, optimizer: AnyOptimizer) -> None:
        """Before the optimizer runs, and before its closure does."""

    def consume_gradients(self, optimizer: AnyOptimizer) -> None:
        """When the gradients are as the optimizer will use them."""

    def skip_update(self, optimizer: EngineOptimizer) -> None:
        """In place of `consume_gradients`, when an engine's optimizer leaves out its step."""

    def after_update(self, optimizer: AnyOptimizer) -> None: ...

    def split_step(self, buffer: StepBuffer) -> None:
        """In place of `end_step`, when the step ended at its last attempt and the next one is already under way."""

    def end_step(self, buffer: StepBuffer, is_last: bool) -> None:
        """`is_last` when the monitor closes on a step that did not finish."""

    def detach(self) -> None:
        """Remove every hook."""


class StepTracker:
    def __init__(
        self, config: MonitorConfig, step: int, errors: ErrorBoundary, deliver: Callable[[StepBuffer], None]
    ) -> None:
        self.config = config
        self.is_paused, self.is_dry_run = True, False
        # With several optimizers, what follows an attempt may turn out to be the next step, so it is observed too.
        self.looks_ahead = False
        # For a backward that does not begin at the scaled loss, in a loop that is known to have those.
        self.assumed_scale: torch.Tensor | None = None
        self.engine_scale: Callable[[], torch.Tensor | None] = lambda: None
        # Told of each phase of a step, and whether it begins or ends.
        self.mark: Callable[[str, bool], None] = lambda *_: None
        self.errors = errors
        self.collectors: list[Collector] = []
        self.on_boundary: Callable[[], None] = lambda: None
        self._deliver = deliver
        self._backwards = 0
        self._running: Callable[[], Any] = lambda: None
        # The last step waits for what `log` may add after `optimizer.step()`, until the next forward.
        self._held: StepBuffer | None = None
        self.previous_step: int | None = None
        self.has_ended_a_step = self._ended_by_itself = False
        self._times_observed = 0
        self._open(step)

    def jump_to(self, step: int) -> None:
        """Go on from another step, as after a checkpoint. What the open one had is dropped."""
        self.previous_step, self.has_ended_a_step = None, False
        self._open(step)

    def _open(self, step: int) -> None:
        self.step = step
        self.buffer = StepBuffer(step, StatTable(self.config.eps))
        # Hooks work while `observing`; the step is delivered if it `is_kept`.
        self.is_kept = self._is_observed(step)
        self.observing = self.is_kept or (self.looks_ahead and self._is_observed(step + 1))
        self.has_unscaled_backward = False
        self.has_begun = False
        self.has_work = False
        self._prepared = False
        self._attempted: set[int] = set()
        # The draft's sheets and micro steps when training went on after the latest attempt.
        self._after_attempt: tuple[int, Counter[int]] | None = None

    def reconfigure(self, config: MonitorConfig, is_paused: bool) -> None:
        """Between steps only. `collect_times` counts anew. A paused clock counts steps and observes none."""
        self.config, self.is_paused = config, is_paused
        self._times_observed = 0
        carried = self.buffer.row_buffers
        self._open(self.step)
        self.buffer.row_buffers += carried

    def employ(self, collectors: list[Collector]) -> None:
        self.collectors = collectors
        self._ready_collectors()

    def _ready_collectors(self) -> None:
        for collector in self.collectors:
            self.errors.guard(collector.component, collector.set_observing)(self.observing)

    def halt(self) -> None:
        """Observe and deliver nothing more."""
        self.is_paused, self.observing, self._held, self.previous_step = True, False, None, None

    @contextlib.contextmanager
    def dry_run(self) -> Iterator[None]:
        """What the model does within is no training, and begins no step."""
        before = self.observing, self.has_begun, self.is_dry_run
        self.observing, self.has_begun, self.is_dry_run = False, True, True
        try:
            yield
        finally:
            self.observing, self.has_begun, self.is_dry_run = before

    @property
    def is_spent(self) -> bool:
        """Whether `collect_times` steps have been observed."""
        return self.config.collect_times is not None and self._times_observed >= self.config.collect_times

    def _is_observed(self, step: int) -> bool:
        config = self.config
        on_schedule = step >= config.start_step and (step - config.start_step) % config.step_interval == 0
        return not self.is_paused and on_schedule and not self.is_spent

    def tell(self, event: str, *args: Any) -> None:
        for collector in self.collectors if self.observing else ():
            self.errors.guard(collector.component, getattr(collector, event))(*args)

    def begin(self) -> None:
        """Training has moved on, so the last step is complete."""
        self.release()
        self.has_begun = True
        if self._attempted and self._after_attempt is None:
            self._after_attempt = len(self.buffer.row_buffers), self.buffer.micro_steps.copy()
        if self.observing and not self._prepared:
            self._prepared = True
            self.tell("begin_step")

    def release(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            self._deliver(held)

    def add_to_previous(self, rows: RowBuffer) -> None:
        """Add to the step that ended last, if it was observed."""
        if self.previous_step is not None:
            if self._held is None:
                self._held = StepBuffer(self.previous_step, rows.table)
            self._held.row_buffers.append(rows)

    def keep_if_unobserved(self, rows: RowBuffer) -> None:
        """A step that the config leaves out is delivered after all, with these rows."""
        if not self.is_kept:
            self.is_kept = True
            self.buffer.row_buffers.append(rows)

    def backward(self) -> Backward:
        """The running backward pass. Only for hooks that the autograd engine calls."""
        ending = self._running()
        if ending is None:
            self.begin()
            self._backwards += 1
            scale = self.engine_scale() if self.assumed_scale is None else self.assumed_scale
            ending = _Ending(Backward(self._backwards, scale), self.errors.guard("the step clock", self._end_backward))
            # The engine holds the only strong reference, so a backward that raises leaves nothing behind.
            self._running = weakref.ref(ending)
            after_backward(ending)
            self.mark(records.BACKWARD, True)
            self.tell("begin_backward")
        return ending.backward

    def _end_backward(self, backward: Backward) -> None:
        self._running = lambda: None
        self.has_work |= bool(backward.stages)
        if backward.reached_params:
            self.tell("end_backward", backward)
            after_backward(lambda: self._end_reduction(backward))
            self.buffer.micro_steps.update(backward.stages)
            self.has_unscaled_backward |= backward.scale is None
            if has_peers():  # DDP waits for its buckets now
                self.mark(records.COMMUNICATION, True)
        else:
            self.mark(records.BACKWARD, False)
        is_endless = max(self.buffer.micro_steps.values(), default=0) >= MAX_MICRO_STEPS
        if is_endless:
            reason = f"none came within {MAX_MICRO_STEPS} backward passes, so the step was ended there; see step()"
            self.errors.not_observed(reason, "optimizer steps")
        if backward.ends_step or is_endless:
            after_backward(self.errors.guard("the step clock", self.end_step))

    def _end_reduction(self, backward: Backward) -> None:
        self.mark(records.COMMUNICATION, False)
        self.tell("end_reduction", backward)
        self.mark(records.BACKWARD, False)

    def begin_attempt(self, optimizer: AnyOptimizer) -> None:
        if id(optimizer) in self._attempted:
            self._end_step_at_last_attempt()
        self.begin()
        self.has_work = True
        self._attempted.add(id(optimizer))
        self.mark(records.OPTIMIZER, True)
        self.tell("before_update", optimizer)

    def end_attempt(self, is_last_listed: bool) -> None:
        self._after_attempt = None
        self.mark(records.OPTIMIZER, False)
        if is_last_listed and in_backward():  # optimizers that step from gradient hooks, in the backward's order
            self.backward().ends_step = True
        elif is_last_listed:
            self.end_step()

    def _end_step_at_last_attempt(self) -> None:
        """An optimizer attempts a second time: all that came after the last attempt was the next step already."""
        count, micro_steps = self._after_attempt or (len(self.buffer.row_buffers), self.buffer.micro_steps)
        carried, later = self.buffer.row_buffers[count:], self.buffer.micro_steps - micro_steps
        del self.buffer.row_buffers[count:]
        self.tell("split_step", self.buffer)
        config, was_observing = self.config, self.observing
        self._close_draft()
        self.observing |= was_observing  # the collectors are in the middle of it
        for rows in carried:
            rows.micro_step = max(0, rows.micro_step - micro_steps[rows.stage])
        self.buffer.row_buffers += carried
        self._ready_collectors()
        self.on_boundary()
        self.buffer.micro_steps = later
        if self.config is not config and self.is_kept:
            self.is_kept = False
            self.errors.not_observed("the config changed while it was under way", f"step {self.step}")

    def end_step(self, is_last: bool = False) -> None:
        self.tell("end_step", self.buffer, is_last)
        if self.has_work:
            self._close_draft()
            self._ready_collectors()
            self.on_boundary()

    def end_step_by_hand(self) -> None:
        if self.has_begun or not self._ended_by_itself:
            self.has_work = True
            self.end_step()
        self._ended_by_itself = False

    def _close_draft(self) -> None:
        self._ended_by_itself = True
        self.release()
        self._running = lambda: None
        self.previous_step, self.has_ended_a_step = None, True
        if self.is_kept and not self.is_paused:
            self.buffer.new_rows().add_scalar(records.WALL_TIME, time.time())
            self._held, self.previous_step = self.buffer, self.step
            self._times_observed += 1
        self._open(self.step + 1)


@dataclass
class _Ending:
    backward: Backward
    end: Callable[[Backward], None]

    def __call__(self) -> None:
        self.end(self.backward)
