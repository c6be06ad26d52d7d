"""This module runs an attempt's background threads, and sees to it that the attempt's end is recorded."""

import atexit
import gc
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainmon.config import MonitorConfig
from trainmon.detect.incidents import fold
from trainmon.detect.lifecycle.rule import LifecycleRule, lifecycle_episodes
from trainmon.detect.lifecycle.stalled import Stalled
from trainmon.engines.call_stack import frames_of_thread
from trainmon.runtime import exit_hooks
from trainmon.runtime.endings import ending_of, has_reached_the_top, will_propagate
from trainmon.runtime.late_crash import LateCrash, mark
from trainmon.runtime.locator import Locator
from trainmon.runtime.watchdog import Watchdog
from trainmon.runtime.worker import Worker
from trainmon.schema.error_boundary import ErrorBoundary
from trainmon.schema.findings import Episode
from trainmon.schema.metadata import RunMetadata
from trainmon.schema.records import Shape
from trainmon.schema.status import Ending, RankState, Stall, State
from trainmon.utils.weak import run_cleanups

_COMPONENT = "recording how the run ended"
_open: list["Supervisor"] = []


def close_abandoned(is_large: bool) -> None:
    """Close the monitors whose models the script has dropped, and free those models.

    If the next model `is_large`, the models of closed monitors are freed too, such as the last fold's.
    """
    if _open or is_large:
        gc.collect()  # The parts of a session refer to each other, and to its model.
    for supervisor in list(_open):
        if supervisor.is_abandoned:
            supervisor.close_at_exit()
    run_cleanups()


class Supervisor:
    """A `Supervisor` owns an attempt's worker and watchdog, and closes them however the attempt ends.

    It refers to the session only weakly, through `close_session` and `locator`, so an unclosed monitor is freed with
    its model.
    """

    def __init__(
        self, metadata: RunMetadata, errors: ErrorBoundary, locator: Locator, close_session: Callable[[], None]
    ) -> None:
        self._rank, self._pp_stage, self._errors = metadata.rank, metadata.topology.pp_stage, errors
        self._locator, self._close_session = weakref.ref(locator), weakref.WeakMethod(close_session)
        self._rules: list[LifecycleRule] = []
        self._ending: Ending | None = None
        self._running_inputs: dict[str, Shape] = {}
        # An exit counts only if training has made no progress since, because its exception may have been caught.
        self._exit: tuple[object, Ending] | None = None
        # A script may train within an `except` block, as when it tries again with a smaller batch.
        self._earlier_error = (handled := sys.exc_info()[1]) is not None and mark(handled)
        # This error was being handled at the close, and would be this crash if it ended the script after all.
        self._handled: tuple[str, Ending] | None = None
        self._pid, self._is_closing = os.getpid(), False
        self.worker = Worker(metadata, errors, locator.steps.depths)
        world_size = metadata.topology.world_size
        self.watchdog = Watchdog(locator, errors, world_size, self.worker.heartbeat, self._on_stall, self._on_freed)
        _open.append(self)
        exit_hooks.listen(self)
        atexit.register(self.close_at_exit)
        # Processes that multiprocessing forks run no atexit handlers.
        self._finalizer = multiprocessing.util.Finalize(None, self.close_at_exit, exitpriority=0)

    @property
    def is_abandoned(self) -> bool:
        return self._locator() is None

    def configure(self, config: MonitorConfig, metadata: RunMetadata, folder: Path | None) -> None:
        muted = config.alert.build_mutes().silenced_rules
        built = config.alert.build_rules()
        self._rules = [rule for rule in built if isinstance(rule, LifecycleRule) and rule.name not in muted]
        # Readers apply the default rules to any run, so stalls are recorded even if the config's list leaves them out.
        default = None if Stalled.name in muted else Stalled({})
        self.watchdog.rule = next((rule for rule in self._rules if isinstance(rule, Stalled)), default)
        self.watchdog.folder, self._pp_stage = folder, metadata.topology.pp_stage
        self.worker.configure(config, metadata, folder)

    def episodes(self) -> list[Episode]:
        """Return the episodes of this rank's stalls and of its crash."""
        status = self.watchdog.status
        state: State = "stalled" if status.open_stall else "running"
        state = "crashed" if status.ending and status.ending.is_crash else state
        return lifecycle_episodes(self._rules, [RankState(self._rank, self._pp_stage, state, status.position, status)])

    def _announce(self, rule: str, is_for_callbacks: bool) -> None:
        for episode in [episode for episode in self.episodes() if episode.origin.rule == rule][-1:]:
            self.worker.announce(fold([episode]), is_for_callbacks)

    def _on_stall(self, stall: Stall) -> None:
        # Callbacks run on the training thread, which hears of a stall only when it has passed.
        self._announce(Stalled.name, stall.has_passed)

    def _ending_of(self, error: BaseException | None) -> Ending:
        """Describe the end that `error` brings, or a plain close. Call this on the thread that meets the end."""
        locator, found = self._locator(), None
        if locator is not None:
            # A frame that held itself would keep the script's variables alive, so this one is left out.
            stack = frames_of_thread(threading.get_ident())[1:]
            found = self._errors.guard(_COMPONENT, ending_of)(error, locator, stack)
        if locator is None or found is None:
            return Ending("closed" if locator else "freed", time.time(), self.watchdog.status.position)
        ending, frames = found
        if ending.cause == "out of memory":
            self._running_inputs = self._errors.guard(_COMPONENT, locator.input_shapes)(frames) or {}
        if ending.is_crash:  # A further optimizer's part of the open step may be what failed.
            return ending
        return replace(ending, position=replace(ending.position, step=locator.steps.next_step))

    def note_error(self, error: BaseException) -> None:
        """Take `error` as the end of the attempt, and publish a crash at once: a launcher may soon end this process."""
        if self._ending is None and os.getpid() == self._pid:
            self._ending = self._ending_of(error)
            if self._ending.is_crash:
                self.watchdog.publish(self._ending, is_final=False)

    def _is_training_thread(self) -> bool:
        locator = self._locator()
        return locator is not None and threading.get_ident() in (locator.steps.thread_id, threading.main_thread().ident)

    def on_uncaught(self, error: BaseException) -> None:
        if self._is_training_thread():
            self.note_error(error)

    def on_exit_call(self, error: SystemExit) -> None:
        if self._is_training_thread() and (locator := self._locator()) and os.getpid() == self._pid:
            self._exit = locator.steps.progress, self._ending_of(error)

    def _pending_exit(self) -> Ending | None:
        """Return the ending of the last `sys.exit`, unless training has gone on after it."""
        progress, ending = self._exit or (None, None)
        if ending is None or (locator := self._locator()) is None:
            return ending if ending and ending.position.step >= self.watchdog.status.position.step else None
        return ending if progress == locator.steps.progress else None

    def find_ending(self, is_at_exit: bool = False) -> Ending:
        """Settle why the attempt ends. Call this before the unfinished step is recorded, which changes the position."""
        error, locator = sys.exc_info()[1], self._locator()
        # The script's own `atexit` handler may be the one that closes the monitor.
        is_at_exit |= threading.current_thread() is threading.main_thread() and not threading.main_thread().is_alive()
        if is_at_exit and error is None and not hasattr(sys, "ps1"):
            error = getattr(sys, "last_value", None)  # A later `sys.excepthook` may have taken the place of ours.
            if error is not None and locator and has_reached_the_top(error):
                self.note_error(error)
            else:
                self._ending = self._ending or self._pending_exit()
        elif error is not None and mark(error) != self._earlier_error and self._ending is None:
            if isinstance(error, KeyboardInterrupt) or self._errors.guard(_COMPONENT, will_propagate)(error):
                self.note_error(error)
            else:
                self._handled = mark(error), self._ending_of(error)
                self._ending = replace(self._ending_of(None), error=type(error).__name__)
        self._ending = self._ending or self._ending_of(None)
        return self._ending

    def close_at_exit(self) -> None:
        if os.getpid() == self._pid:
            self.find_ending(is_at_exit=True)
            (self._close_session() or self.close)()
        self._unregister()

    def _on_freed(self) -> None:
        self._finish(self._ending or self._pending_exit() or self._ending_of(None))

    def close(self, is_rollback: bool = False) -> None:
        """Record the ending, write everything, and stop the threads."""
        try:
            self._finish(replace(self._ending_of(None), reason="rolled back") if is_rollback else self.find_ending())
        finally:
            self._unregister()
        handled, self._handled = self._handled, None
        if handled and handled[1].is_crash and self.watchdog.folder:
            LateCrash(self.watchdog.folder, *handled)

    def _finish(self, ending: Ending) -> None:
        is_first, self._is_closing = not self._is_closing, True
        try:
            if is_first and ending.cause == "out of memory":
                self.worker.drain()
                explain = self._errors.guard(_COMPONENT, self.worker.memory.explain)
                self._ending = ending = replace(
                    ending, evidence=explain(ending.position.step, self._running_inputs) or ""
                )
        finally:
            self.watchdog.publish(ending, is_final=True)
            self.worker.close()
        if is_first and ending.is_crash:
            self._announce("crashed", True)

    def _unregister(self) -> None:
        _open[:] = [other for other in _open if other is not self]
        exit_hooks.stop_listening(self)
        atexit.unregister(self.close_at_exit)
        self._finalizer.cancel()
