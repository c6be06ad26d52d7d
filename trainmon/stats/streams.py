"""Device streams: on which one a read runs, and a copy to the host and a stopwatch that make none of them wait."""

import contextlib
import time
from functools import cache
from typing import Any

import numpy as np
import torch

from trainmon.stats.views import Unobservable

POLL_SECONDS = 0.001


def refuse_capture(device: torch.device) -> None:
    """Ops of ours would become part of the user's graph, and write to stale rows at each replay."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise Unobservable("a CUDA graph was being captured")


def current(device: torch.device) -> torch.Stream | None:
    """None for the CPU, whose ops have finished when they return."""
    refuse_capture(device)
    return None if device.type == "cpu" else torch.accelerator.current_stream(device)


def using(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the thread's current device, and any CUDA call may make a context there."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@cache
def _copy_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


class HostCopy:
    """Joins `pieces`, which were written on `writers`, and starts one copy of them to pinned memory."""

    def __init__(self, pieces: list[torch.Tensor], writers: set[Any]) -> None:
        # Freed before the copy is done, their memory could be handed out again on their own streams.
        self._pieces = pieces
        stream = current(pieces[0].device)
        with contextlib.ExitStack() as stack:
            if writers != {stream}:  # waiting for the others on this stream would hold up training
                stream = _copy_stream(pieces[0].device)
                for writer in writers:
                    stream.wait_stream(writer)
                stack.enter_context(stream)
            self._copy = torch.cat(pieces).to("cpu", non_blocking=stream is not None)
            self._done = None if stream is None else stream.record_event()

    def wait(self) -> np.ndarray:
        if self._done is not None:
            _await(self._done, self._pieces[0].device)
        return self._copy.numpy()


class Stopwatch:
    """The host's clock for the CPU. An accelerator runs behind the host, so there its stream's events tell."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = None if device.type == "meta" else current(device)

    def stamp(self) -> Any:
        if self._stream is None:
            return time.perf_counter()
        refuse_capture(self._device)
        return self._stream.record_event(torch.Event(self._device, enable_timing=True))

    def seconds(self, spans: list[tuple[Any, Any]]) -> float:
        """The sum over (start, end). It waits for the device, so it is not for the training thread."""
        if self._stream is None:
            return sum(end - start for start, end in spans)
        _await(spans[-1][1], self._device)
        return sum(start.elapsed_time(end) for start, end in spans) / 1000


def _await(event: Any, device: torch.device) -> None:
    # `synchronize` would spin, and take a core from the data loaders.
    with using(device):
        while not event.query():
            time.sleep(POLL_SECONDS)
