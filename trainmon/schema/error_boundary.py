"""This module keeps the monitor's own errors away from training, and records what could not be observed."""

import os
import threading
from collections.abc import Callable
from typing import Any

from trainmon.schema.errors import TrainingAnomaly, logger

MAX_NOTES = 1000
NAMES_SHOWN = 3


class ErrorBoundary:
    """An `ErrorBoundary` reports the first error of a monitor component and turns that component off.

    With TRAINMON_STRICT=1, the error is raised instead.
    """

    def __init__(self) -> None:
        self.strict = os.environ.get("TRAINMON_STRICT") == "1"
        self.failed: set[str] = set()
        self._not_observed: dict[tuple[str, str], None] = {}
        self._lock = threading.Lock()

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

    def report(self, component: str, error: Exception) -> None:
        """Mark `component` as failed and warn once. Re-raise a `TrainingAnomaly`, and any error in strict mode."""
        if self.strict or isinstance(error, TrainingAnomaly):
            raise error
        is_news = component not in self.failed
        self.failed.add(component)
        reason = f"stopped by {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        if is_news and self._remember([component], reason):
            logger.warning("trainmon: %s: %s. Training goes on.", component, reason, exc_info=error)

    def not_observed(self, reason: str, *names: str) -> None:
        """Warn once that `names` were requested but are not recorded."""
        new = self._remember(list(names), reason)
        if new:
            more = f" and {len(new) - NAMES_SHOWN} more" if len(new) > NAMES_SHOWN else ""
            logger.warning("trainmon: not observed: %s%s: %s", ", ".join(new[:NAMES_SHOWN]), more, reason)

    def listing(self) -> list[dict[str, str]]:
        """Return the name and reason of everything that was not observed, as `run.json` lists them."""
        with self._lock:
            return [{"name": name, "reason": reason} for name, reason in self._not_observed]

    def _remember(self, names: list[str], reason: str) -> list[str]:
        with self._lock:
            new = [name for name in dict.fromkeys(names) if (name, reason) not in self._not_observed]
            new = new[: MAX_NOTES - len(self._not_observed)]
            self._not_observed.update(dict.fromkeys((name, reason) for name in new))
        return new
