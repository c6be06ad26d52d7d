"""This module holds the state machine that knows where a step begins and ends. docs/architecture.md draws it."""

import contextlib
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, Concatenate, ParamSpec

import torch

from trainmon.collect.buffers import RowBuffer, StepBuffer, TimeSpent
from trainmon.collect.depth import LONGEST_INTERVAL, DepthSchedule
from trainmon.collect.events import Backward, StepEnd, StepListener
from trainmon.config import MonitorConfig
from trainmon.engines.autograd import after_backward, in_backward, is_transformed
from trainmon.engines.distributed import has_peers
from trainmon.engines.engine import AnyOptimizer
from trainmon.schema import records
from trainmon.schema.error_boundary import ErrorBoundary
from trainmon.stats.kernel import Scale
from trainmon.stats.table import StatTable
from trainmon.utils.weak import WeakSet

# This limit bounds the memory of a step that no optimizer ends.
MAX_MICRO_STEPS = 4096
COMPONENT = "the step tracker"
_P = ParamSpec("_P")


class StepState(Enum):
    """A `StepState` says how far the open step has come."""

    BETWEEN_STEPS = auto()
    # A forward has run with grad, which may yet turn out to be an evaluation.
    FORWARD = auto()
    # A backward has reached the model, so the step counts, unless that pass turns out to be an evaluation's.
    BACKWARD = auto()
    OPTIMIZER = auto()
    # One optimizer has stepped, and another may follow within this step.
    AWAITING_OPTIMIZER = auto()
    # The model runs for `replay`, to show its shapes, or for a CUDA graph's capture. No event counts.
    DRY_RUN = auto()
    CLOSED = auto()


_HAS_STEPPED = StepState.OPTIMIZER, StepState.AWAITING_OPTIMIZER
_SUSPENDED = StepState.DRY_RUN, StepState.CLOSED


class StepTracker:
    """The step tracker turns the calls of hooks into steps, and dispatches each step's events to its listeners.

    `deliver` gets the buffer of each finished step, and then one for each `log` call that adds to that step. `release`
    says that training has moved on, so that more is unlikely to come. `on_boundary` runs between two steps.
    """

    def __init__(
        self,
        config: MonitorConfig,
        step: int,
        errors: ErrorBoundary,
        backward_scale: Callable[[], Scale],
        deliver: Callable[[StepBuffer], None],
        release: Callable[[], None],
        on_boundary: Callable[[], None],
    ) -> None:
        self._config, self._errors, self._backward_scale = config, errors, backward_scale
        self._deliver, self._release, self._on_boundary = deliver, release, on_boundary
        self._depths = DepthSchedule()
        self._listeners: Sequence[StepListener] = ()
        # For each event and depth, these are the guarded methods of the listeners that override the event.
        self._handlers: dict[tuple[object, bool], list[Callable[..., None]]] = {}
        self._hook_seconds = errors.hook_seconds
        self._ended = time.perf_counter()
        self._is_paused, self._looks_ahead, self._ended_by_itself = True, False, False
        self._has_seen_an_optimizer = False
        self._num_backwards = self._num_observed = self._num_forwards = self._num_captures = 0
        self._training_grade = 0
        self._backward_end: Callable[[], Any] = lambda: None
        self._awaits_release, self._thread_id = False, threading.get_ident()
        self.jump_to(step)
        _trackers.add(self)

    @property
    def state(self) -> StepState:
        return self._state

    @property
    def buffer(self) -> StepBuffer:
        return self._buffer

    @property
    def depths(self) -> DepthSchedule:
        return self._depths

    @property
    def observing(self) -> bool:
        """Return whether hooks should read tensors now."""
        return self._observing

    @property
    def is_full(self) -> bool:
        """Return whether hooks should read all that the config names now, and not only what a sentinel step holds."""
        return self._observing and self._is_full

    @property
    def is_full_on_all_ranks(self) -> bool:
        """Return whether the open step is on the grid of full steps, whichever interval a rank has chosen."""
        return self._index_of(self._buffer.step) % LONGEST_INTERVAL == 0

    @property
    def takes_scalars(self) -> bool:
        """Return whether the open step records logged values, which it does even if `step_interval` leaves it out."""
        return self._observing or (self._state not in _SUSPENDED and self._is_recording(self._buffer.step))

    @property
    def progress(self) -> tuple[int, int, int]:
        """Return counts that change whenever a step ends, a backward begins, or a forward of any sort begins."""
        return self._buffer.step, self._num_backwards, self._num_forwards

    @property
    def num_captures(self) -> int:
        """Return how many CUDA graphs have been captured since the tracker was made."""
        return self._num_captures

    @property
    def thread_id(self) -> int:
        """Return the id of the training thread, which ended the last step or began the first."""
        return self._thread_id

    @property
    def is_paused(self) -> bool:
        return self._is_paused

    @property
    def is_kept(self) -> bool:
        """Return whether the open step's tensors will be delivered. Those that only serve to look ahead will not."""
        return self._is_kept

    @property
    def is_early(self) -> bool:
        """Return whether the open step is one of the first that are observed, in which mistakes in the set-up show."""
        return self._observing and self._num_observed < 8

    @property
    def is_sampled(self) -> bool:
        """Return whether the open step gets the checks that are too dear for every step."""
        interval = 1 if self._is_suspected else 4 if self._num_observed < 1024 and self._is_full else 16
        return self.is_early or (self._observing and self._num_observed % interval == 0)

    @property
    def has_work(self) -> bool:
        """Return whether an optimizer, or a backward like those of training, has run in the open step."""
        return self._state is StepState.BACKWARD or self._state in _HAS_STEPPED

    @property
    def is_update_replayed(self) -> bool:
        """Return whether a CUDA graph runs the open step's update, so that its gradients show only afterwards."""
        return self._is_update_replayed

    @property
    def awaits_optimizer(self) -> bool:
        """Return whether the open step has updated weights, and is open only since another optimizer may follow."""
        return self._state is StepState.AWAITING_OPTIMIZER

    @property
    def num_optimizers(self) -> int:
        """Return how many optimizers have begun to step in the open step."""
        return len(self._stepped)

    @property
    def next_step(self) -> int:
        """Return the first step that is still to be done, if the loop stops here or saves a checkpoint."""
        return self._buffer.step + self.awaits_optimizer

    @property
    def is_between_updates(self) -> bool:
        """Return whether the weights are as the step before `next_step` has left them."""
        return self.awaits_optimizer or (self._has_ended_a_step and self._state not in (*_HAS_STEPPED, *_SUSPENDED))

    @property
    def has_ended_a_step(self) -> bool:
        return self._has_ended_a_step

    @property
    def has_seen_an_optimizer(self) -> bool:
        return self._has_seen_an_optimizer

    @property
    def previous_step(self) -> int | None:
        """Return the number of the step that ended last, or None if that step takes no logged values."""
        return self._previous_step

    @property
    def is_spent(self) -> bool:
        """Return whether `collect_times` steps have been observed."""
        return self._config.collect_times is not None and self._num_observed >= self._config.collect_times

    def jump_to(self, step: int) -> None:
        """Go on from another step, as after a checkpoint, and drop what the open one had."""
        self._previous_step: int | None = None
        self._depths.full_until = -1
        # An unobserved step in which nothing was logged waits here, in case a `log` call follows the optimizer's step.
        self._unlogged: StepBuffer | None = None
        self._has_ended_a_step = False
        self._open(step)

    def _open(self, step: int, carried: Sequence[RowBuffer] = ()) -> None:
        self._state = StepState.BETWEEN_STEPS
        self._buffer = StepBuffer(step, StatTable(self._config.eps), list(carried))
        self._is_kept = self._is_scheduled(step)
        self._observing = self._is_kept or (self._looks_ahead and self._is_scheduled(step + 1))
        self._is_full = self._wants_full(step) or (self._looks_ahead and self._wants_full(step + 1))
        self._is_suspected = self._is_full and step <= self._depths.full_until
        self._stepped: set[int] = set()
        # These backward passes have reached no parameter, and so begun no micro step.
        self._num_other_backwards = 0
        self._owes_begin = self._is_update_replayed = False
        # `_split` cuts the buffer at this length and these micro steps, noted after the latest optimizer step.
        self._split_at: tuple[int, Counter[int]] | None = None

    def configure(self, config: MonitorConfig, is_paused: bool) -> None:
        """Switch to a config between steps. `collect_times` counts anew. A paused tracker only counts steps."""
        self._config, self._is_paused, self._num_observed = config, is_paused, 0
        self._open(self._buffer.step, self._buffer.row_buffers)

    def set_listeners(self, listeners: Sequence[StepListener]) -> None:
        self._listeners, self._handlers = listeners, {}
        self._announce_depth()

    def _announce_depth(self) -> None:
        for listener in self._listeners:
            if type(listener).set_observing is not StepListener.set_observing:
                is_observing = self.is_full if listener.needs_full_steps else self._observing
                self._errors.guard(listener.component, listener.set_observing)(is_observing)

    def look_ahead(self, is_needed: bool) -> None:
        """Observe the step before an observed one too.

        With several optimizers, the last forwards of a step may turn out to belong to the next step.
        """
        self._looks_ahead = is_needed

    def assume_scale(self, scale: Scale) -> None:
        """Take every later backward to be scaled by `scale`, even if it does not start at `scaler.scale(loss)`."""
        self._backward_scale = lambda: scale

    def dispatch(self, event: Callable[Concatenate[StepListener, _P], None], *args: _P.args, **_: _P.kwargs) -> None:
        """Call the method `event` of each listener that observes the open step."""
        if not self._observing:
            return
        if (handlers := self._handlers.get((event, self._is_full))) is None:
            handlers = self._handlers[event, self._is_full] = [
                self._errors.guard(one.component, getattr(one, event.__name__))
                for one in self._listeners
                if getattr(type(one), event.__name__) is not event and (self._is_full or not one.needs_full_steps)
            ]
        for handler in handlers:
            handler(*args)

    def mark(self, phase: str, is_entering: bool) -> None:
        """Report to the listeners that a phase of `records.PHASES` begins or ends."""
        self.dispatch(StepListener.on_phase, phase, is_entering)

    def count_forward(self) -> None:
        """Note a call of the model, in training or in evaluation, as a sign of progress."""
        self._num_forwards += 1

    def count_capture(self) -> None:
        self._num_captures += 1

    def begin(self) -> None:
        """Note that training has moved on, which completes the last step and begins the open one."""
        self.release()
        if self._state is StepState.BETWEEN_STEPS:
            self._state, self._owes_begin = StepState.FORWARD, True
            if not self._has_ended_a_step:
                self._note_thread()
        elif self._state in _HAS_STEPPED and self._split_at is None:
            self._split_at = len(self._buffer.row_buffers), self._buffer.micro_steps.copy()
        # Under a torch.func transform, the model may hold stand-ins for its parameters, so the listeners wait.
        if self._owes_begin and not is_transformed():
            self._owes_begin = False
            self.dispatch(StepListener.begin_step)

    def count_as_training(self) -> None:
        """Note that the open step's forward was no evaluation."""
        if self._state is StepState.FORWARD:
            self._state = StepState.BACKWARD

    def backward(self) -> Backward:
        """Return the running backward pass, and begin it at the first call. Call this only within a backward."""
        ending = self._backward_end()
        if ending is None:
            self.begin()
            self._num_backwards += 1
            backward = Backward(self._num_backwards, self._backward_scale())
            ending = partial(self._errors.hook(COMPONENT, self._end_backward), backward, self.has_work)
            # Autograd holds the only strong reference, so a backward that raises leaves nothing behind.
            self._backward_end = weakref.ref(ending)
            after_backward(ending)
            self.mark(records.BACKWARD, True)
            self.dispatch(StepListener.begin_backward)
        return ending.args[0]

    def replayed_backward(self, root: torch.Tensor, scale: Scale) -> None:
        """Note that a CUDA graph has run a backward from `root`, which is the loss times `scale`."""
        if self._state not in _SUSPENDED:
            self.begin()
            self.count_as_training()
            self._buffer.micro_steps[0] += 1
            self._buffer.evidence.unseen.add(("", 0))
            self.dispatch(StepListener.after_replay, root, self._backward_scale() if scale is None else scale)

    def _end_backward(self, backward: Backward, had_work: bool) -> None:
        self._backward_end = lambda: None
        self._buffer.table.launch()
        if backward.stages:
            self.count_as_training()
        if backward.reached_params:
            self.dispatch(StepListener.end_backward, backward)
            after_backward(partial(self._errors.hook(COMPONENT, self._end_reduction), backward))
            self._buffer.micro_steps.update(backward.stages)
            self._buffer.has_unscaled_backward |= backward.scale is None
            if has_peers():  # DDP waits for its buckets now.
                self.mark(records.COMMUNICATION, True)
        else:
            self._num_other_backwards += 1
            self.mark(records.BACKWARD, False)
        # An evaluation may need gradients too, for forces, saliency or an attack, so a lesser pass begins no step.
        self._training_grade = max(self._training_grade, backward.grade)
        if backward.grade < self._training_grade and self._state is StepState.BACKWARD and not had_work:
            self._state = StepState.FORWARD
        if backward.ends_step:
            after_backward(self._errors.hook(COMPONENT, self.end_step))
        elif max([self._num_other_backwards, *self._buffer.micro_steps.values()]) >= MAX_MICRO_STEPS:
            after_backward(self._errors.hook(COMPONENT, self._cut_off))

    def _cut_off(self) -> None:
        """End a step that no optimizer ends. Once an optimizer has stepped, such passes are no training."""
        is_training = self._state in _HAS_STEPPED or not self._has_seen_an_optimizer
        outcome = "the step was ended there; see step()" if is_training else "those were left out"
        self._errors.not_observed(
            f"none came within {MAX_MICRO_STEPS} backward passes, so {outcome}", "optimizer steps"
        )
        if is_training:
            self.count_as_training()
            self.end_step()
        else:
            self.dispatch(StepListener.end_step, self._buffer, StepEnd.DROPPED)
            self._open(self._buffer.step)
            self._announce_depth()

    def _end_reduction(self, backward: Backward) -> None:
        self.mark(records.COMMUNICATION, False)
        self.dispatch(StepListener.end_reduction, backward)
        self.mark(records.BACKWARD, False)

    def begin_optimizer_step(self, optimizer: AnyOptimizer, is_replayed: bool = False) -> None:
        """Note that an optimizer is about to step or be skipped. If it has stepped already, a new step has begun."""
        if self._state in _SUSPENDED:
            return
        if id(optimizer) in self._stepped:
            self._split()
        self.begin()
        self._state, self._has_seen_an_optimizer = StepState.OPTIMIZER, True
        self._stepped.add(id(optimizer))
        self._is_update_replayed = is_replayed
        if not is_replayed:  # A graph's time cannot be told apart by phase.
            self.mark(records.OPTIMIZER, True)
        self.dispatch(StepListener.before_update, optimizer)

    def count_as_stepped(self, optimizer: AnyOptimizer, others: Sequence[AnyOptimizer]) -> None:
        """Let the next step of `optimizer` begin a new step, if any of `others` has stepped in the open one."""
        if not self._stepped.isdisjoint(map(id, others)):
            self._stepped.add(id(optimizer))

    def end_optimizer_step(self, is_last: bool) -> None:
        """Note that an optimizer is done. The step ends if `is_last` says that no other optimizer follows."""
        if self._state is StepState.OPTIMIZER:
            self._state, self._split_at = StepState.AWAITING_OPTIMIZER, None
        self.mark(records.OPTIMIZER, False)
        if is_last and in_backward():  # Optimizers that step from gradient hooks do so in the backward's order.
            self.backward().ends_step = True
        elif is_last:
            self.end_step()

    def _split(self) -> None:
        """End the step at its last optimizer step, and carry what came after that into the next step."""
        buffer, config, was_observing = self._buffer, self._config, self._observing
        count, micro_steps = self._split_at or (len(buffer.row_buffers), buffer.micro_steps)
        carried, later = buffer.row_buffers[count:], buffer.micro_steps - micro_steps
        del buffer.row_buffers[count:]
        self.dispatch(StepListener.end_step, buffer, StepEnd.SPLIT)
        for rows in carried:
            rows.micro_step = max(0, rows.micro_step - micro_steps[rows.stage])
        self._advance(carried, was_observing)
        self._buffer.micro_steps = later
        if self._config is not config and self._is_kept:
            self._is_kept = False
            self._errors.not_observed("the config changed while it was under way", f"step {self._buffer.step}")

    def end_step(self, end: StepEnd = StepEnd.FINISHED) -> None:
        """End the open step, unless it has no work in it."""
        self.dispatch(StepListener.end_step, self._buffer, end)
        if self.has_work:
            self._advance()

    def end_step_by_hand(self) -> None:
        """End the open step whatever it holds, unless an optimizer has only just ended one."""
        is_due = self._state is not StepState.BETWEEN_STEPS or not self._ended_by_itself
        if is_due and self._state not in _SUSPENDED:
            self._state = StepState.BACKWARD
            self.end_step()
        self._ended_by_itself = False

    def _advance(self, carried: Sequence[RowBuffer] = (), is_under_way: bool = False) -> None:
        """Deliver the open step, and open the next. `is_under_way` says that the next has already begun."""
        self.release()
        self._backward_end = lambda: None
        self._previous_step, self._has_ended_a_step, self._ended_by_itself = None, True, True
        self._note_thread()
        buffer, self._unlogged = self._buffer, None
        if not self._is_paused and (self._is_kept or self._is_recording(buffer.step)):
            buffer.new_rows().add_scalar(records.WALL_TIME, time.time())
            self._previous_step = buffer.step
            if self._is_kept:
                self._num_observed += 1
                self._note_depth(buffer)
            else:
                buffer.keep_scalars_only()
            if self._is_kept or any(rows.is_logged for rows in buffer.row_buffers):
                self._send(buffer)
            else:
                self._unlogged = buffer
        self._open(buffer.step + 1, carried)
        self._observing |= is_under_way
        self._announce_depth()
        self._on_boundary()

    def _note_depth(self, buffer: StepBuffer) -> None:
        """Give a kept step its depth, and the time that has passed and that hooks have taken since the last one."""
        now, spent = time.perf_counter(), self._errors.hook_seconds
        buffer.spent = TimeSpent(now - self._ended, spent - self._hook_seconds)
        self._ended, self._hook_seconds = now, spent
        if self._config.budget is not None:
            rows = buffer.new_rows()
            rows.add_scalar(records.FULL_STEP, float(self._is_full))
            if self._depths.cost is not None:
                rows.add_scalar(records.MONITOR_COST, self._depths.cost)

    def _note_thread(self) -> None:
        if not in_backward():  # On an accelerator, a backward runs on a thread of autograd's.
            self._thread_id = threading.get_ident()

    def _is_scheduled(self, step: int) -> bool:
        return self._is_recording(step) and (step - self._config.start_step) % self._config.step_interval == 0

    def _index_of(self, step: int) -> int:
        return (step - self._config.start_step) // self._config.step_interval

    def _wants_full(self, step: int) -> bool:
        return self._config.budget is None or self._depths.is_full(step, self._index_of(step), self._num_observed)

    def _is_recording(self, step: int) -> bool:
        return not self._is_paused and step >= self._config.start_step and not self.is_spent

    def _send(self, buffer: StepBuffer) -> None:
        self._awaits_release = True
        self._deliver(buffer)

    def release(self) -> None:
        """Let the step that ended last be judged now, without waiting for more logged values."""
        if self._awaits_release:
            self._awaits_release = False
            self._release()

    def add_to_previous(self, rows: RowBuffer) -> None:
        """Add logged rows to the step that ended last, if it takes any."""
        if self._previous_step is not None:
            buffer = self._unlogged or StepBuffer(self._previous_step, rows.table, is_observed=False)
            buffer.row_buffers.append(rows)
            self._unlogged = None
            self._send(buffer)

    def keep_with(self, rows: RowBuffer) -> None:
        """Add those of `rows` that the open step lacks, and deliver that step even if the config would leave it out."""
        known = {series for own in self._buffer.row_buffers for series in own.series}
        rows.keep([series not in known for series in rows.series])
        self._buffer.row_buffers.append(rows)
        self._is_kept = True

    @contextlib.contextmanager
    def dry_run(self) -> Iterator[None]:
        """Ignore the forwards, backwards and optimizer steps that run within this context."""
        before, self._state, self._observing = (self._state, self._observing), StepState.DRY_RUN, False
        try:
            yield
        finally:
            self._state, self._observing = before

    def close(self) -> None:
        """Observe and deliver nothing more."""
        self._state, self._observing, self._previous_step, self._awaits_release = StepState.CLOSED, False, None, False


_trackers: WeakSet[StepTracker] = WeakSet()


@contextlib.contextmanager
def unmonitored() -> Iterator[None]:
    """Make every monitor of the process ignore what runs within this context."""
    with contextlib.ExitStack() as dry_runs:
        for tracker in _trackers:
            dry_runs.enter_context(tracker.dry_run())
        yield


def _close_all() -> None:
    """Close the trackers in a forked child, such as a DataLoader's worker, which has the hooks but not the threads."""
    for tracker in _trackers:
        tracker.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all)
