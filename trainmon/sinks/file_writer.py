"""This module writes files on a background thread, so that a failing or hung disk blocks neither rules nor training."""

import contextlib
import threading
import time
from collections import Counter, deque
from dataclasses import dataclass
from pathlib import Path

from trainmon.schema.errors import logger
from trainmon.utils.files import replace_file

# This limit applies to the queue. A round that is stuck can hold as many bytes again.
MAX_WAITING_BYTES = 32 << 20
RETRY_SECONDS = 1.0
# `flush` gives up when a write has not returned for this long.
STALL_SECONDS = 10.0


@dataclass(eq=False)
class Write:
    """A `Write` appends `data` to `path`, after `header` if the file is new.

    With `replace`, `data` atomically replaces the file instead.
    """

    path: Path
    data: bytes
    header: bytes = b""
    replace: bool = False
    # A dropped write is counted under this label. Findings and metadata have no label, and are dropped last.
    label: str | None = None
    amount: int = 1


def _append(writes: list[Write]) -> None:
    """Append all of `writes` or none, so that a full disk leaves no truncated line."""
    with writes[0].path.open("ab", buffering=0) as file:
        size = file.tell()
        rest = memoryview(b"".join([b"" if size else writes[0].header, *(write.data for write in writes)]))
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            with contextlib.suppress(OSError):
                file.truncate(size)
            raise


class AsyncFileWriter:
    """An `AsyncFileWriter` performs writes on its own thread, from a bounded queue.

    Each round takes all queued writes, one file at a time. Writes that fail are retried in the next round.
    """

    def __init__(self, folder: Path | None = None) -> None:
        """Start the writer thread. If `folder` is deleted, the rows and events written so far count as dropped."""
        self.folder_losses = 0
        self._folder = folder
        self._dropped: Counter[str] = Counter()
        self._written: Counter[str] = Counter()
        self._essential: deque[Write] = deque()
        self._rows: deque[Write] = deque()
        self._waiting_bytes = 0
        self._changed = threading.Condition()
        self._busy_since: float | None = None
        self._rounds_begun = self._rounds_done = self._rounds_wanted = 0
        self._has_warned = self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="trainmon-disk", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> dict[str, int]:
        with self._changed:
            return dict(self._dropped)

    def submit(self, writes: list[Write]) -> None:
        """Queue `writes` without waiting for the disk. If the queue overflows, drop its oldest writes."""
        with self._changed:
            for write in writes:
                for stale in [other for other in self._essential if other.path == write.path] if write.replace else ():
                    self._essential.remove(stale)
                    self._waiting_bytes -= len(stale.data)
                (self._essential if write.label is None else self._rows).append(write)
                self._waiting_bytes += len(write.data)
            # The oldest rows are dropped first, because the latest steps are the evidence of whatever ends the run.
            allowed = MAX_WAITING_BYTES + sum(len(write.data) for write in writes)
            while self._waiting_bytes > allowed:
                self._drop((self._rows or self._essential).popleft())
                self._warn("the disk does not keep up")
            self._changed.notify_all()

    def drop_rows(self) -> None:
        with self._changed:
            while self._rows:
                self._drop(self._rows.popleft())

    def _drop(self, write: Write) -> None:
        self._waiting_bytes -= len(write.data)
        self._dropped[write.label or "findings"] += write.amount

    def flush(self) -> None:
        """Wait until every submitted write has succeeded or failed, or the disk has stalled."""
        with self._changed:
            wanted = self._rounds_wanted = self._rounds_begun + 1
            self._changed.notify_all()
            while self._rounds_done < wanted and self._thread.is_alive():
                since = self._busy_since
                if since is not None and time.monotonic() - since > STALL_SECONDS:
                    self._warn(f"a write has not returned for {STALL_SECONDS:g} s")
                    break
                self._changed.wait(0.1)

    def close(self) -> None:
        """Stop the thread without writing what is queued, so call `flush` first. A stuck thread is left behind."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        since = self._busy_since
        self._thread.join(STALL_SECONDS - (0 if since is None else min(STALL_SECONDS, time.monotonic() - since)))

    def _is_called_for(self) -> bool:
        return self._is_closed or self._rounds_wanted > self._rounds_begun

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._essential or self._rows or self._is_called_for())
                if self._is_closed:
                    return
                by_path: dict[Path, list[Write]] = {}
                for queue in (self._essential, self._rows):
                    while queue:
                        by_path.setdefault(queue[0].path, []).append(queue.popleft())
                self._waiting_bytes = 0
                self._rounds_begun += 1
            refused = [write for writes in by_path.values() if not self._write(writes) for write in writes]
            del by_path
            with self._changed:
                self._busy_since = None
                for write in reversed(refused):
                    (self._essential if write.label is None else self._rows).appendleft(write)
                    self._waiting_bytes += len(write.data)
                self._rounds_done += 1
                self._changed.notify_all()
                if refused:
                    del refused
                    self._changed.wait_for(self._is_called_for, RETRY_SECONDS)

    def _write(self, writes: list[Write]) -> bool:
        path = writes[0].path
        self._busy_since = time.monotonic()
        try:
            if not path.parent.is_dir():
                self._make_folder(path.parent)
            if writes[0].replace:
                replace_file(path, writes[-1].data)
            else:
                _append(writes)
        except OSError as error:
            self._warn(f"cannot write {path}: {error.strerror or error}")
            return False
        for write in writes:
            if write.label is not None:
                self._written[write.label] += write.amount
        return True

    def _make_folder(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if folder == self._folder:
            self._warn(f"{folder} was gone, and has been made again")
            with self._changed:
                self._dropped += self._written
                self._written.clear()
                self.folder_losses += 1

    def _warn(self, trouble: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "trainmon: %s. Training goes on, and so does writing when it can; run.json counts what is lost.",
                trouble,
            )
