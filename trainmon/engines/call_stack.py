"""What only the call stack can tell, such as a call nested in another from one that follows an interrupted call."""

import inspect
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch import nn
from torch.optim import Optimizer


def _owners(code: CodeType) -> Iterator[Any]:
    """The `self` of each running call of a method, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is code:
            yield frame.f_locals.get("self")
        frame = frame.f_back


def _is_running_twice(code: CodeType, owner: object) -> bool:
    return sum(one is owner for one in _owners(code)) > 1


def running_modules() -> Iterator[nn.Module]:
    return _owners(nn.Module._call_impl.__code__)


def is_recursing(module: nn.Module) -> bool:
    return _is_running_twice(nn.Module._call_impl.__code__, module)


def is_autograd_entry(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def is_stepping_twice(optimizer: Optimizer) -> bool:
    return _is_running_twice(Optimizer.profile_hook_step(print).__code__, optimizer)
