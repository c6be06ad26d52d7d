"""Forward hooks that run after the user's own, and that pickle and deepcopy leave behind."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn

_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


class _ReduceWithout:
    """Stands in for a hook table's `__reduce_ex__`. A dict subclass would break the handles of users' hooks."""

    def __init__(self, table: OrderedDict[int, Any]) -> None:
        self.table = table
        self.hidden: set[int] = set()

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        kept = [(key, hook) for key, hook in self.table.items() if key not in self.hidden]
        return OrderedDict, (), None, None, iter(kept)


class ModuleHooks:
    """`before(module, args, kwargs)` and `after(module, args, output)`, which also runs if the forward raises."""

    def __init__(self, module: nn.Module, before: Callable[..., None], after: Callable[..., None]) -> None:
        self._before = module.register_forward_pre_hook(before, with_kwargs=True)
        self._after = module.register_forward_hook(after, always_call=True)
        self._ids = {self._before.id, self._after.id}
        self._order: Any = ((module._forward_pre_hooks, self._before.id), (module._forward_hooks, self._after.id))
        self._tables = [table for name in _HOOK_TABLES if self._ids & (table := getattr(module, name)).keys()]
        for table in self._tables:
            vars(table).setdefault("__reduce_ex__", _ReduceWithout(table)).hidden.update(self._ids)

    def move_last(self) -> None:
        """Users' hooks may replace inputs and outputs; what counts is what they leave."""
        for table, key in self._order:
            if len(table) > 1 and key in table:
                ours = vars(table)["__reduce_ex__"].hidden
                if next(reversed(table)) not in ours:
                    table.move_to_end(key)

    def remove(self) -> None:
        self._before.remove()
        self._after.remove()
        for table in self._tables:
            reducer = vars(table)["__reduce_ex__"]
            reducer.hidden -= self._ids
            if not reducer.hidden:
                del vars(table)["__reduce_ex__"]


def member_tables(module: nn.Module) -> list[dict[str, Any]]:
    """The live dicts of a module's own parameters and children."""
    return [module._parameters, module._modules]
