"""This module recognises the frames of the process's Python signal handlers."""

import signal
from collections.abc import Iterable
from types import FrameType


def has_signal_handler(frames: Iterable[FrameType]) -> bool:
    """Return whether any of `frames` runs a function, method, partial or object that is a signal's handler."""
    handlers = [getattr(handler := signal.getsignal(number), "func", handler) for number in signal.valid_signals()]
    functions = [*handlers, *(type(handler).__call__ for handler in handlers)]
    codes = {getattr(function, "__code__", None) for function in functions}
    return any(frame.f_code in codes for frame in frames)
