"""This module inspects the call stack, which alone distinguishes a nested call from one after an interrupted call."""

import sys
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch import nn
from torch.optim import Optimizer

_MODULE_CALL = nn.Module._call_impl.__code__
_OPTIMIZER_STEP = Optimizer.profile_hook_step(print).__code__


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
    return _owners(_MODULE_CALL)


def is_recursing(module: nn.Module) -> bool:
    return _is_running_twice(_MODULE_CALL, module)


def frames_of_thread(thread_id: int) -> list[tuple[FrameType, int]]:
    """Return a thread's frames with their line numbers, innermost first. A thread that has ended has none."""
    top = sys._current_frames().get(thread_id)
    return [] if top is None else list(traceback.walk_stack(top))


def is_module_call(frame: FrameType) -> bool:
    """Return whether `frame` runs a module with its hooks. Its locals then include `self`, `args` and `kwargs`."""
    return frame.f_code is _MODULE_CALL


def is_optimizer_step(frame: FrameType) -> bool:
    return frame.f_code is _OPTIMIZER_STEP


def is_autograd_entry(frame: FrameType) -> bool:
    """Return whether `frame` is the Python call that starts the autograd engine."""
    return frame.f_code.co_name == "_engine_run_backward"


def is_stepping_twice(optimizer: Optimizer) -> bool:
    """Return whether the optimizer's `step` is running inside another call of its own `step`."""
    return _is_running_twice(_OPTIMIZER_STEP, optimizer)
