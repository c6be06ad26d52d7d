"""This module corrects the status of a monitor that was closed in an `except` block, if the script then fails."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from trainmon.runtime import exit_hooks
from trainmon.schema import names
from trainmon.schema.status import Ending
from trainmon.store.status import read_status
from trainmon.utils.files import replace_file

_MARK = "_trainmon_mark"
_waiting: list["LateCrash"] = []


def mark(error: BaseException) -> str:
    """Return a token that identifies `error`. Keeping the error itself would keep its frames, and so the model."""
    return vars(error).setdefault(_MARK, os.urandom(8).hex())


class LateCrash:
    """A `LateCrash` records `crash` if its error goes on to end the process. Only the latest one waits for that."""

    def __init__(self, folder: Path, token: str, crash: Ending) -> None:
        self._folder, self._token, self._crash, self._pid = folder, token, crash, os.getpid()
        while _waiting:
            exit_hooks.stop_listening(_waiting.pop())
        _waiting.append(self)
        exit_hooks.listen(self)

    def on_exit_call(self, error: SystemExit) -> None:
        if error.code:
            self.on_uncaught(error)

    def on_uncaught(self, error: BaseException) -> None:
        is_same = any(vars(one).get(_MARK) == self._token for one in (error, error.__context__) if one is not None)
        if is_same and os.getpid() == self._pid and (status := read_status(self._folder, [])):
            status = replace(status, ending=self._crash, position=self._crash.position)
            with contextlib.suppress(OSError):
                replace_file(self._folder / names.STATUS_FILE, status.to_json())
