"""This module finds the current stream, copies results to the host and times work, without stalling training."""

import contextlib
import time
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from trainmon.schema.errors import DeviceTimeout
from trainmon.stats.views import Unobservable

POLL_SECONDS = 0.001
# A flush or a close waits this long for a device, whose stream may be stuck behind a collective that never completes.
DEVICE_SECONDS = 30.0
_deadlines: list[float] = []


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_capture(device: torch.device) -> None:
    """Raise `Unobservable` during CUDA graph capture, since a captured read would write stale rows at each replay."""
    if is_capturing(device):
        raise Unobservable("a CUDA graph was being captured")


def current(device: torch.device) -> torch.Stream | None:
    """Return the device's current stream, or None for the CPU. Raise `Unobservable` during CUDA graph capture."""
    refuse_capture(device)
    return None if device.type == "cpu" else torch.accelerator.current_stream(device.index)


def using(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return a context manager that makes `device` current.

    Triton launches on the thread's current device, and any CUDA call may create a CUDA context there.
    """
    return torch.cuda.device(device.index) if device.type == "cuda" else contextlib.nullcontext()


def keep_for_current(tensors: list[torch.Tensor]) -> None:
    """Keep the stream that made `tensors` from reusing their memory while the current stream still reads them."""
    for tensor in tensors:
        if tensor.is_cuda and type(tensor) is torch.Tensor:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


def on_device(scale: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a loss scale as float32 on `device`. One on the host is not copied, since that may synchronize."""
    if scale.is_cpu and device.type != "cpu":
        return _constant(float(scale), device, current(device))
    return scale.to(device, torch.float32, non_blocking=True)


@lru_cache(maxsize=16)
def _constant(value: float, device: torch.device, _stream: object) -> torch.Tensor:
    return torch.full((), value, dtype=torch.float32, device=device)


@cache
def _copy_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


class HostCopy:
    """A `HostCopy` starts one copy of `pieces`, which the streams `writers` wrote, from their device to the host."""

    def __init__(self, pieces: list[torch.Tensor], writers: set[Any]) -> None:
        # If the pieces were freed before the copy is done, their streams could reuse the memory.
        self._pieces = pieces
        stream = current(pieces[0].device)
        with contextlib.ExitStack() as stack:
            if writers != {stream}:  # Making the current stream wait for the other writers would stall training.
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
    """A `Stopwatch` times work with `perf_counter` on the CPU, and with events on an asynchronous accelerator."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = None if device.type == "meta" else current(device)

    def stamp(self) -> Any:
        if self._stream is None:
            return time.perf_counter()
        refuse_capture(self._device)
        return self._stream.record_event(torch.Event(self._device, enable_timing=True))

    def has_passed(self, stamp: Any) -> bool:
        return self._stream is None or stamp.query()

    def seconds(self, spans: list[tuple[Any, Any]], earlier: float = 0.0) -> float:
        """Return the total length of the (start, end) `spans`, plus `earlier`.

        This method waits until the device has passed them, which the training thread must not do.
        """
        if self._stream is None or not spans:
            return earlier + sum(end - start for start, end in spans)
        _await(spans[-1][1], self._device)
        return earlier + sum(start.elapsed_time(end) for start, end in spans) / 1000


@contextlib.contextmanager
def limited_wait() -> Iterator[None]:
    """Make the waits for a device on all threads raise `DeviceTimeout` once this context has lasted too long."""
    _deadlines.append(deadline := time.monotonic() + DEVICE_SECONDS)
    try:
        yield
    finally:
        _deadlines.remove(deadline)


def _await(event: Any, device: torch.device) -> None:
    # `synchronize` would spin, and take a core from the data loaders.
    with using(device):
        while not event.query():
            if time.monotonic() > min(_deadlines, default=np.inf):
                raise DeviceTimeout(f"{device} had not finished them after {DEVICE_SECONDS:g} s of a flush or close")
            time.sleep(POLL_SECONDS)
