"""Writes bytes on a thread of its own, so that a disk that fails or hangs holds up neither rules nor training."""

import contextlib
import logging
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

logger = logging.getLogger("trainmon")

MAX_PENDING_BYTES = 64 << 20
RETRY_SECONDS = 1.0
# `flush` gives up on a disk that has taken nothing for this long.
STALL_SECONDS = 10.0


@dataclass(eq=False)
class Write:
    """Appended to `path`, after `header` if the file is new; or, with `replace`, put in its place atomically."""

    path: Path
    data: bytes
    header: bytes = b""
    replace: bool = False
    # What to count this as if it is dropped. Findings and facts have no label, and are dropped last.
    label: str | None = None
    amount: int = 1


def replace_file(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _append(write: Write) -> None:
    """All of it or none: a full disk leaves no torn line."""
    with write.path.open("ab", buffering=0) as file:
        size = file.tell()
        rest = memoryview(write.data if size else write.header + write.data)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            with contextlib.suppress(OSError):
                file.truncate(size)
            raise


class Disk:
    """`on_folder_lost` is called, on the disk's thread, after a deleted folder has been made again."""

    def __init__(self, on_folder_lost: Callable[[Path], None]) -> None:
        self._on_folder_lost = on_folder_lost
        self._dropped: Counter[str] = Counter()
        self._essential: deque[Write] = deque()
        self._rows: deque[Write] = deque()
        self._pending_bytes = 0
        self._changed = threading.Condition()
        self._busy_since: float | None = None
        self._failures = 0
        self._has_warned = self._is_closed = self._retry_now = False
        self._thread = threading.Thread(target=self._run, name="trainmon-disk", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> dict[str, int]:
        with self._changed:
            return dict(self._dropped)

    def submit(self, writes: list[Write]) -> None:
        with self._changed:
            for write in writes:
                if write.replace:
                    for stale in [other for other in self._essential if other.path == write.path]:
                        self._essential.remove(stale)
                        self._pending_bytes -= len(stale.data)
                self._queue_of(write).append(write)
                self._pending_bytes += len(write.data)
            # The oldest rows go first: the latest steps are the evidence of whatever ends the run.
            while self._pending_bytes > MAX_PENDING_BYTES and len(self._rows) + len(self._essential) > len(writes):
                lost = (self._rows or self._essential).popleft()
                self._pending_bytes -= len(lost.data)
                self._dropped[lost.label or "findings"] += lost.amount
                self._warn("the disk does not keep up")
            self._changed.notify_all()

    def flush(self) -> None:
        """Wait until all is written, the disk has refused once more, or it has stalled."""
        with self._changed:
            failures, self._retry_now = self._failures, True
            self._changed.notify_all()
            while (self._essential or self._rows or self._busy_since is not None) and self._failures < failures + 2:
                if self._busy_since is not None and time.monotonic() - self._busy_since > STALL_SECONDS:
                    self._warn(f"a write has not returned for {STALL_SECONDS:.0f} s")
                    break
                self._changed.wait(0.1)
            self._retry_now = False

    def close(self) -> None:
        self.flush()
        with self._changed:
            self._is_closed, is_stalled = True, self._busy_since is not None
            self._changed.notify_all()
        self._thread.join(0.1 if is_stalled else STALL_SECONDS)

    def _queue_of(self, write: Write) -> deque[Write]:
        return self._essential if write.label is None else self._rows

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._essential or self._rows or self._is_closed)
                if self._is_closed:
                    return
                write = (self._essential or self._rows).popleft()
                self._pending_bytes -= len(write.data)
                self._busy_since = time.monotonic()
            error = self._write(write)
            with self._changed:
                self._busy_since = None
                if error is not None:
                    self._failures += 1
                    self._warn(f"cannot write {write.path}: {error.strerror or error}")
                    if not (write.replace and any(other.path == write.path for other in self._essential)):
                        self._queue_of(write).appendleft(write)
                        self._pending_bytes += len(write.data)
                if error is not None or not (self._essential or self._rows):
                    self._changed.notify_all()
                if error is not None:
                    self._changed.wait(0.01)
                    self._changed.wait_for(lambda: self._retry_now or self._is_closed, RETRY_SECONDS)

    def _write(self, write: Write) -> OSError | None:
        def attempt() -> None:
            replace_file(write.path, write.data) if write.replace else _append(write)

        try:
            try:
                attempt()
            except FileNotFoundError:
                write.path.parent.mkdir(parents=True, exist_ok=True)
                attempt()
                self._on_folder_lost(write.path.parent)
        except OSError as error:
            return error
        return None

    def _warn(self, trouble: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "trainmon: %s. Training goes on, and writing resumes when it can; "
                "run.json counts what had to be dropped.",
                trouble,
            )
