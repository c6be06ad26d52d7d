"""This module recognises the frames in which Python has called a signal's handler."""

import inspect
import itertools
from collections.abc import Iterable
from types import FrameType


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
