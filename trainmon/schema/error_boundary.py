"""This module keeps the monitor's own errors away from training, and records what could not be observed."""

import logging
import os
import re
import time
from collections.abc import Callable
from typing import Any

from trainmon.schema.errors import DeviceTimeout, TrainingAnomaly, log
from trainmon.utils.signal_handlers import raise_if_from_handler
from trainmon.utils.text import listed_with_count
from trainmon.utils.threads import BackgroundClock

MAX_NOTES = 1000
# After one of these faults, every call to the device raises it again.
_DEVICE_FAULT = re.compile(
    "(?:CUDA|HIP|Triton) [Ee]rror.*"
    "(device-side assert|illegal memory access|illegal instruction|misaligned address|launch failure|uncorrectable ECC)"
)


class ErrorBoundary:
    """An `ErrorBoundary` reports the first error of a monitor component and turns that component off.

    With TRAINMON_STRICT=1, the error is raised instead. The class takes no lock, since signal handlers call it.
    """

    def __init__(self) -> None:
        self.strict = os.environ.get("TRAINMON_STRICT") == "1"
        self.failed: set[str] = set()
        self.background = BackgroundClock()
        self._in_hooks = 0.0
        self._hook_began: float | None = None
        self._not_observed: dict[tuple[str, str], None] = {}

    def guard(self, component: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function` so that its errors are reported. Once `component` has failed, the wrapper returns None."""
        failed = self.failed

        def guarded(*args: Any) -> Any:
            if component in failed:
                return None
            try:
                return function(*args)
            except Exception as error:
                self.report(component, error)
                return None

        return guarded

    def hook(self, component: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Guard a function that training calls, and add the time of each call to `hook_seconds`."""
        failed, clock = self.failed, time.perf_counter

        def timed(*args: Any) -> Any:
            if component in failed:
                return None
            began = clock() if self._hook_began is None else None
            try:
                self._hook_began = began or self._hook_began
                return function(*args)
            except Exception as error:
                self.report(component, error)
                return None
            finally:
                if began is not None:  # A hook within another does not count twice.
                    self._hook_began = None
                    self._in_hooks += clock() - began

        return timed

    @property
    def hook_seconds(self) -> float:
        """Return how long the functions from `hook` have taken so far, with the one that is running."""
        began = self._hook_began
        return self._in_hooks + (0.0 if began is None else time.perf_counter() - began)

    def report(self, component: str, error: Exception) -> None:
        """Mark `component` as failed and warn once. Re-raise any error in strict mode.

        A `TrainingAnomaly` is meant for the training loop, and so is whatever a signal handler raises in a hook.
        """
        if isinstance(error, DeviceTimeout):  # The component is sound, and the device may yet go on.
            self.not_observed(str(error), "some steps")
            return
        raise_if_from_handler(error)
        if fault := _DEVICE_FAULT.search(str(error)):  # The monitor has only met it first, and training is next.
            self.not_observed(f"the device has failed ({fault[1]})", "the last steps")
            return
        if self.strict or isinstance(error, TrainingAnomaly):
            raise error
        is_news = component not in self.failed
        self.failed.add(component)
        reason = f"stopped by {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        if is_news and self._remember([component], reason):
            log(logging.WARNING, f"{component}: {reason}. Training goes on.", error)

    def not_observed(self, reason: str, *names: str) -> None:
        """Warn once that `names` were requested but are not recorded."""
        new = self._remember(list(names), reason)
        if new:
            log(logging.WARNING, f"not observed: {listed_with_count(new)}: {reason}")

    def set_note(self, name: str, reason: str, holds: bool) -> None:
        """List `name` as not observed while `holds` is true. There is no warning, since the note may be withdrawn."""
        if holds:
            self._remember([name], reason)
        else:
            self._not_observed.pop((name, reason), None)

    def listing(self) -> list[dict[str, str]]:
        """Return the name and reason of everything that was not observed, as `run.json` lists them."""
        return [{"name": name, "reason": reason} for name, reason in self._not_observed.copy()]

    def _remember(self, names: list[str], reason: str) -> list[str]:
        new = [name for name in dict.fromkeys(names) if (name, reason) not in self._not_observed]
        new = new[: max(0, MAX_NOTES - len(self._not_observed))]
        self._not_observed.update(dict.fromkeys((name, reason) for name in new))
        return new
