"""Wraps methods of other people's classes and objects, and puts them back."""

import functools
import sys
from collections.abc import Callable
from typing import Any


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of an optional package, which is never imported for this."""
    found = getattr(sys.modules.get(module), name, None)
    return found is not None and isinstance(value, found)


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any], decorate: Any = lambda method: method) -> None:
        """Calls of the method become `wrapper(method, *args, **kwargs)`."""
        original, own = getattr(owner, name), vars(owner).get(name)
        wrappers = [wrapper]

        @decorate
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrappers[0](original, *args, **kwargs) if wrappers else original(*args, **kwargs)

        def undo() -> None:
            # Under somebody's later patch ours has to stay, doing nothing.
            wrappers.clear()
            if vars(owner).get(name) is patched:
                delattr(owner, name) if own is None else setattr(owner, name, own)

        setattr(owner, name, patched)
        self._undo.append(undo)

    def after(self, owner: Any, name: str, callback: Callable[..., None]) -> None:
        """`callback` gets the positional arguments of each call that returns."""

        def wrapper(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            callback(*args)
            return result

        self.wrap(owner, name, wrapper)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()
