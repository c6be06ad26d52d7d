"""What only the call stack can tell, such as a call nested in another from one that follows an interrupted call."""

import inspect
from types import CodeType, FrameType

from torch import nn
from torch.optim import Optimizer


def _is_running_twice(code: CodeType, owner: object) -> bool:
    calls, frame = 0, inspect.currentframe()
    while frame is not None:
        calls += frame.f_code is code and frame.f_locals.get("self") is owner
        frame = frame.f_back
    return calls > 1


def is_recursing(module: nn.Module) -> bool:
    return _is_running_twice(nn.Module._call_impl.__code__, module)


def is_autograd_entry(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def is_stepping_twice(optimizer: Optimizer) -> bool:
    return _is_running_twice(Optimizer.profile_hook_step(print).__code__, optimizer)
