"""This module holds weak containers whose entries leave without running Python code.

Python runs a signal's handler in whatever Python code comes next. If that is a weak reference's callback, as in the
standard library's weak containers, the handler's exception is discarded, and so Ctrl-C is lost.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Generic, TypeVar

T = TypeVar("T")


class WeakValues(Generic[T]):
    """`WeakValues` maps keys to objects for as long as those objects live."""

    def __init__(self) -> None:
        self._references: dict[Hashable, weakref.ref[T]] = {}

    def __setitem__(self, key: Hashable, value: T) -> None:
        self._references[key] = weakref.ref(value, partial(self._references.pop, key))

    def get(self, key: Hashable) -> T | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def __iter__(self) -> Iterator[T]:
        """Iterate over the living objects, in the order in which they were added."""
        return iter([value for reference in self._references.copy().values() if (value := reference()) is not None])

    def __bool__(self) -> bool:
        return bool(self._references)


class WeakSet(WeakValues[T]):
    """A `WeakSet` holds objects, by identity, for as long as they live."""

    def add(self, value: T) -> None:
        self[id(value)] = value

    def discard(self, value: T) -> None:
        self._references.pop(id(value), None)

    def __contains__(self, value: object) -> bool:
        return id(value) in self._references


_cleanups: dict[object, tuple[weakref.ref[object], Callable[[], object]]] = {}


def clean_up_after(owner: object, cleanup: Callable[[], object]) -> Callable[[], None]:
    """Have `run_cleanups` call `cleanup` once `owner` is freed. Return a function that calls it at once instead."""
    key = object()
    _cleanups[key] = weakref.ref(owner), cleanup
    return partial(_clean_up, key)


def _clean_up(key: object) -> None:
    if entry := _cleanups.pop(key, None):
        entry[1]()


def run_cleanups() -> None:
    """Run the cleanups of the owners that were freed, latest first. A callback would run them at an unsafe moment."""
    for key, (owner, _) in reversed(_cleanups.copy().items()):
        if owner() is None:
            _clean_up(key)
