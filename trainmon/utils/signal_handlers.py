"""This module recognises the frames in which Python has called a signal's handler."""

import contextlib
import inspect
import itertools
import traceback
from collections.abc import Iterable
from types import FrameType, TracebackType


class SuppressOwn(contextlib.suppress):
    """`SuppressOwn` is `contextlib.suppress` for the training thread, where a signal's handler may raise anything."""

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if error is not None:
            raise_if_from_handler(error)
        return super().__exit__(kind, error, trace)


def raise_if_from_handler(error: BaseException) -> None:
    """Raise `error` again if it has come out of a signal's handler, since it is then meant for the training loop."""
    # The first frame has caught the error. A look at its locals would tie the two into a cycle that holds its tensors.
    if has_signal_handler(frame for frame, _ in itertools.islice(traceback.walk_tb(error.__traceback__), 1, None)):
        raise error


def has_signal_handler(frames: Iterable[FrameType]) -> bool:
    """Return whether any of `frames` was called with a signal's number and the frame that it interrupted."""
    return any(map(_is_handler, frames))


def _is_handler(frame: FrameType) -> bool:
    if frame.f_back is None or not (frame.f_code.co_argcount > 1 or frame.f_code.co_flags & inspect.CO_VARARGS):
        return False
    names, rest, _, values = inspect.getargvalues(frame)
    more = values.get(rest or "")
    given = [*map(values.get, names), *(more if isinstance(more, tuple) else ())]
    return any(isinstance(number, int) and other is frame.f_back for number, other in itertools.pairwise(given))
