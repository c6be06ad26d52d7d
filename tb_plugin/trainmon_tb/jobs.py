"""This module runs the tab's slow work in background threads, and tracks its progress."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from trainmon.reading import TrainmonError

logger = logging.getLogger("trainmon")


class Job:
    """A `Job` runs one task at a time in a background thread. `version` counts the tasks that have ended."""

    def __init__(self) -> None:
        self.done = self.total = self.version = 0
        self.error: str | None = None
        self.is_running = False
        self._lock = threading.Lock()

    def start(self, work: Callable[[], object]) -> bool:
        """Start `work` in a new thread and return True, or return False if the job is already running."""
        with self._lock:
            if self.is_running:
                return False
            self.is_running, self.done, self.total, self.error = True, 0, 0, None
        threading.Thread(target=self._run, args=(work,), name="trainmon-job", daemon=True).start()
        return True

    def advance(self, total: int | None = None) -> None:
        """Count one more unit of work as done, and update the total if it is given."""
        with self._lock:
            self.done, self.total = self.done + 1, self.total if total is None else total

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except (TrainmonError, OSError) as error:
            self.error = str(error)
        except Exception as error:
            logger.exception("trainmon: a job failed")
            self.error = f"{type(error).__name__}: {error}"
        finally:
            self.version, self.is_running = self.version + 1, False

    def state(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("is_running", "done", "total", "error", "version")}
