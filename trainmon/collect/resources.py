"""This module records a step's use of memory and time, without waiting for a device."""

from typing import Any

import torch

from trainmon.collect.buffers import StepBuffer
from trainmon.collect.collector import CollectorContext
from trainmon.collect.events import StepEnd
from trainmon.collect.timing import PhaseTimer
from trainmon.schema import records
from trainmon.utils.host import host_memory

# Asking the system for the memory in use is too slow for every sentinel step.
MEMORY_INTERVAL = 4


class ResourceCollector(PhaseTimer):
    """The `ResourceCollector` adds the memory in use to a step's scalars, and times its phases by the host's clock."""

    component = "memory and step times"

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context, torch.device("cpu"))

    def end_step(self, buffer: StepBuffer, end: StepEnd) -> None:
        if not self._steps.has_work:
            return
        seconds = {phase: total() for phase, total in self._totals_so_far().items()}
        rows, limits, memory = buffer.new_rows(), {}, {}
        if self._steps.is_full or buffer.step // self._config.step_interval % MEMORY_INTERVAL == 0:
            memory = {records.HOST_MEMORY: host_memory(), records.DEVICE_MEMORY: device_memory(self._index.device)}
        for name, found in memory.items():
            if found is not None:
                used, limits[name] = found
                rows.add_scalar(name, float(used))
        if end is not StepEnd.CLOSING:
            buffer.resources = records.Resources(seconds, buffer.micro_steps.total(), limits)


def device_memory(device: torch.device) -> tuple[int, int] | None:
    """Return the bytes that torch's tensors take on an accelerator, and its total, or None if it does not say."""
    backend: Any = getattr(torch, device.type, None)
    if not (hasattr(backend, "memory_stats_as_nested_dict") and hasattr(backend, "get_device_properties")):
        return None
    # `memory_allocated` would flatten and sort all of the allocator's counters first.
    counters = backend.memory_stats_as_nested_dict(device)
    total = backend.get_device_properties(device).total_memory
    return (counters["allocated_bytes"]["all"]["current"], total) if counters else None
