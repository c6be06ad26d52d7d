"""This module notices that the process or a thread is ending, and why. It installs no signal handler."""

import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

from trainmon.engines.patches import Patches
from trainmon.runtime.endings import has_reached_the_top


class ExitListener(Protocol):
    """An `ExitListener` is notified on the thread that is ending."""

    def on_uncaught(self, error: BaseException) -> None:
        """Note an exception that ends this thread, before its traceback is printed."""

    def on_exit_call(self, error: SystemExit) -> None:
        """Note a call of `sys.exit`, whose exception may yet be caught."""


_listeners: list[ExitListener] = []
_patches = Patches()


def listen(listener: ExitListener) -> None:
    # A hook that was installed since the first listener came may not call the one before it.
    _patches.remove()
    _listeners.append(listener)
    _patches.wrap(sys, "excepthook", _excepthook)
    _patches.wrap(threading, "excepthook", _thread_excepthook)
    _patches.wrap(sys, "exit", _exit)


def stop_listening(listener: ExitListener) -> None:
    _listeners[:] = [other for other in _listeners if other is not listener]
    if not _listeners:
        _patches.remove()


def _excepthook(hook: Callable[..., Any], kind: Any, error: BaseException, trace: Any) -> None:
    # An interactive interpreter goes on, and so does a script that calls the hook only to print an error.
    is_fatal = not hasattr(sys, "ps1") and has_reached_the_top(error)
    for listener in list(_listeners) if is_fatal else ():
        listener.on_uncaught(error)
    hook(kind, error, trace)


def _thread_excepthook(hook: Callable[..., Any], args: Any) -> None:
    for listener in list(_listeners):
        listener.on_uncaught(args.exc_value)
    hook(args)


def _exit(exit_now: Callable[..., Any], *args: Any) -> None:
    try:
        exit_now(*args)
    except SystemExit as error:
        for listener in list(_listeners):
            listener.on_exit_call(error)
        raise
