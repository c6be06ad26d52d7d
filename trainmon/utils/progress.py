"""A progress bar over files, shown on a terminal only, and only once the work has taken a moment."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def file_progress(title: str, total: int | None) -> Iterator[Callable[[object], None]]:
    """Gives a function to call, from any thread, for each file done."""
    lock = threading.Lock()
    with tqdm(desc=title, total=total, unit="file", disable=None, leave=False, delay=0.2) as bar:

        def advance(_: object) -> None:
            with lock:
                bar.update()

        yield advance
