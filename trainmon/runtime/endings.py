"""This module works out why a monitor stops, from the exception that is under way, if there is one."""

import bdb
import dis
import itertools
import re
import signal
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace

import torch

from trainmon.engines.call_stack import running_frames
from trainmon.runtime.locator import Frames, Locator
from trainmon.schema.errors import TrainingAnomaly
from trainmon.schema.status import Ending
from trainmon.utils.signal_handlers import has_signal_handler

MESSAGE_LENGTH = 600
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED|bad_alloc", re.I)
_BACKEND = re.compile(r"gloo|nccl|c10d", re.I)
_LOST_PEER = re.compile(r"closed by peer|reset by peer|broken pipe|socket closed|remote ?(process|error)|aborted", re.I)
_TIMEOUT = re.compile(r"timed out|timeout", re.I)
_OF_DEVICE = re.compile(r"(CUDA|HIP|cuDNN) error|Triton Error")
_PLAIN_JUMPS = "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE"
_SIGNAL_STATUSES = (128 + signal.SIGINT, 128 + signal.SIGTERM)


def frames_of(error: BaseException) -> Frames:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def ending_of(error: BaseException | None, locator: Locator, stack: Frames) -> tuple[Ending, Frames]:
    """Return the ending that `error` brings about, and the frames that show where. `stack` is the caller's."""
    frames = frames_of(error) if error is not None else []
    # A traceback reaches only as far out as the exception has come.
    outer = itertools.dropwhile(lambda one: one[0] is not frames[-1][0], stack)
    frames = [*frames, *itertools.islice(outer, 1, None)] if frames else stack
    is_signalled = has_signal_handler(frame for frame, _ in frames)
    ending = Ending("interrupted" if is_signalled else "closed", time.time(), locator.describe(frames))
    if isinstance(error, SystemExit) and error.code and not is_signalled:
        if error.code in _SIGNAL_STATUSES:
            return replace(ending, reason="interrupted"), frames
        if error.__context__ is not None:  # The script has reported an error itself, and then exited.
            return ending_of(error.__context__, locator, stack)
    elif error is None or isinstance(error, SystemExit | GeneratorExit):
        return ending, frames
    if isinstance(error, KeyboardInterrupt | bdb.BdbQuit):
        return replace(ending, reason="interrupted", error=type(error).__name__), frames
    # The last line of a message is kept, since a DataLoader puts its worker's error there.
    message = " ".join(_text_of(error).split())
    if len(message) > MESSAGE_LENGTH:
        message = f"{message[: MESSAGE_LENGTH * 2 // 3]} ... {message[-MESSAGE_LENGTH // 3 :]}"
    ending = replace(ending, reason="exception", error=type(error).__name__, message=message)
    if isinstance(error, TrainingAnomaly):
        return replace(ending, reason="stopped"), frames
    for link in _chain(error):
        text = _text_of(link)
        if isinstance(link, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(text):
            return replace(ending, cause="out of memory"), frames
        is_of_backend = _BACKEND.search(text) or type(link).__module__.startswith("torch.distributed")
        if is_of_backend and (_TIMEOUT.search(text) or _LOST_PEER.search(text)):
            return replace(ending, cause="timeout" if _TIMEOUT.search(text) else "lost peer"), frames
        if _OF_DEVICE.search(text):
            return replace(ending, cause="device"), frames
    return ending, frames


def _text_of(error: BaseException) -> str:
    """Return the error's message. `traceback` copes with a `__str__` that raises."""
    return str(traceback.TracebackException(type(error), error, None, compact=True))


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yield `error` and those that it was explicitly raised from."""
    link: BaseException | None = error
    for _ in range(8):
        if link is not None:
            yield link
            link = link.__cause__


def has_reached_the_top(error: BaseException) -> bool:
    """Return whether no frame has caught `error`. Test runners, too, keep their last error in `sys.last_value`."""
    outermost = error.__traceback__ and error.__traceback__.tb_frame
    return outermost is not None and outermost.f_back is None and outermost not in running_frames()


def will_propagate(error: BaseException) -> bool:
    """Return whether the block that handles `error` right now is sure to pass it on.

    `sys.exc_info` is the same in a `finally` block and in an `except` block that ends the matter. The block's
    remaining instructions tell them apart: some path pops the exception, or every path raises again.
    """
    if error.__traceback__ is None:
        return True
    frame = error.__traceback__.tb_frame
    code = list(dis.get_instructions(frame.f_code))
    index_at = {one.offset: index for index, one in enumerate(code)}
    todo, seen = [max(index for offset, index in index_at.items() if offset <= frame.f_lasti)], set()
    if code[todo[0]].opname == "WITH_EXCEPT_START":  # A context manager that closes the monitor hardly ever swallows.
        return True
    while todo:
        if (index := todo.pop()) in seen or index == len(code):
            continue
        seen.add(index)
        name = code[index].opname
        if name == "POP_EXCEPT":
            return False
        if code[index].opcode in (*dis.hasjrel, *dis.hasjabs) and not name.startswith("SETUP"):
            todo.append(index_at[code[index].argval])
        if name not in ("RERAISE", "RAISE_VARARGS") and not name.startswith(_PLAIN_JUMPS):
            todo.append(index + 1)
    return True
