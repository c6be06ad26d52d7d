"""This module inspects the call stack, which alone distinguishes a nested call from one after an interrupted call."""

import sys
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch import nn
from torch.optim import Optimizer


def running_frames() -> Iterator[FrameType]:
    """Yield the frames of this thread's call stack, innermost first."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _owners(code: CodeType) -> Iterator[Any]:
    """Yield the `self` of each running call of the method whose code is `code`, innermost first."""
    return (frame.f_locals.get("self") for frame in running_frames() if frame.f_code is code)


def _is_running_twice(code: CodeType, owner: object) -> bool:
    return sum(one is owner for one in _owners(code)) > 1


def running_modules() -> Iterator[nn.Module]:
    """Yield the modules whose calls are running on this thread, innermost first."""
    return _owners(nn.Module._call_impl.__code__)


def is_recursing(module: nn.Module) -> bool:
    return _is_running_twice(nn.Module._call_impl.__code__, module)


def is_autograd_entry(frame: FrameType) -> bool:
    """Return whether `frame` is the Python call that starts the autograd engine."""
    return frame.f_code.co_name == "_engine_run_backward"


def is_stepping_twice(optimizer: Optimizer) -> bool:
    """Return whether the optimizer's `step` is running inside another call of its own `step`."""
    return _is_running_twice(Optimizer.profile_hook_step(print).__code__, optimizer)
