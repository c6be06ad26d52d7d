"""Work in the background, with its progress."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from trainmon.reading import TrainmonError

logger = logging.getLogger("trainmon")


class Job:
    """It runs once at a time. `version` counts the runs that have ended."""

    def __init__(self) -> None:
        self.done = self.total = self.version = 0
        self.error: str | None = None
        self.is_running = False
        self._lock = threading.Lock()

    def start(self, work: Callable[[], object]) -> bool:
        """False if it is running already."""
        with self._lock:
            if self.is_running:
                return False
            self.is_running, self.done, self.total, self.error = True, 0, 0, None
        threading.Thread(target=self._run, args=(work,), name="trainmon-job", daemon=True).start()
        return True

    def advance(self, total: int | None = None) -> None:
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
