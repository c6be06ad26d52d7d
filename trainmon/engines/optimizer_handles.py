"""This module registers and removes optimizer hooks, safely even while an optimizer runs its hooks."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from trainmon.engines.call_stack import is_optimizer_step, running_frames
from trainmon.utils.weak import clean_up_after


def remove_hook(handle: RemovableHandle) -> None:
    """Remove an optimizer's hook. A running step would raise on losing one that others follow, so that one idles."""
    hooks: Any = handle.hooks_dict_ref() or {}
    if handle.id in list(hooks)[:-1] and any(map(is_optimizer_step, running_frames())):
        hooks[handle.id] = _idle
    else:
        handle.remove()


def _idle(*_: Any) -> None: ...


def hook_all_optimizers(hook: Callable[..., Any]) -> Callable[[], None]:
    """Call `hook` before any optimizer's step, while the caller keeps it alive. Return a function that removes it."""
    reference = weakref.ref(hook)

    def call(*args: Any) -> None:
        if (alive := reference()) is not None:
            alive(*args)

    return clean_up_after(hook, partial(remove_hook, register_optimizer_step_pre_hook(torch.compiler.disable(call))))
