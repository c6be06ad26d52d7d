"""This module finds the kernel that can read a tensor in place, and caches the answer for lists of tensors."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from trainmon.engines.autograd import shape_of
from trainmon.engines.tensor_forms import form_check
from trainmon.stats import cpu, gpu
from trainmon.stats.kernel import ADDRESS, INDEX, Kernel, Strided
from trainmon.stats.views import PLAIN_TYPES, is_dense, memory_axes, sample_plan
from trainmon.utils.signal_handlers import raise_if_from_handler

# No tensor has an offset this large, so a higher address needs no check. A lower one may be real too: the heap of a
# Python that is not position-independent, such as Debian's, lies there.
_SURELY_REAL = 1 << 42
# Each access to `tensor.device` creates a new object.
_CPU = torch.device("cpu")

LOADERS: dict[str, Callable[[torch.device], Kernel | None]] = {"cpu": cpu.load_kernel, "cuda": gpu.load_kernel}


# A kernel, or None for torch ops, comes with a dense tensor's address, count and dtype code.
Place = tuple[Kernel | None, int, int, int]
_known: dict[tuple[torch.device, torch.dtype], tuple[Kernel, int]] = {}


def kernel_for(device: torch.device, dtype: torch.dtype) -> tuple[Kernel, int] | None:
    """Return the device's kernel and its code for `dtype`, or None if torch ops must be used for now."""
    found = _known.get((device, dtype))
    if found is None and device.type in LOADERS and (kernel := LOADERS[device.type](device)) and dtype in kernel.codes:
        found = _known[device, dtype] = kernel, kernel.codes[dtype]
    return found


def _lacks_memory(tensor: torch.Tensor, address: int) -> bool:
    """Return whether the tensor's memory is freed or absent, which makes its address null plus its offset."""
    return address <= tensor.storage_offset() * tensor.element_size()


def locate(tensor: torch.Tensor) -> Place | None:
    """Return the place of a plain, dense tensor of real numbers, or else None."""
    if type(tensor) not in PLAIN_TYPES:
        return None
    try:
        address = tensor.data_ptr()
        if (address < _SURELY_REAL and _lacks_memory(tensor, address)) or tensor.is_neg():
            return None
        found = kernel_for(_CPU if tensor.is_cpu else tensor.device, tensor.dtype)
        if tensor.is_contiguous() or is_dense(tensor.shape, tensor.stride()):
            if found is not None:
                return found[0], address, tensor.numel(), found[1]
            if tensor.numel() and not (tensor.is_complex() or tensor.is_quantized):
                return None, address, tensor.numel(), 0
    # Sparse, oneDNN and transformed tensors have no address, and nested tensors no strides.
    except RuntimeError as error:
        raise_if_from_handler(error)
    return None


def locate_strided(tensor: torch.Tensor) -> tuple[Kernel, Strided] | None:
    """Return the kernel and the place of a plain tensor that may have gaps but repeats no element, or else None."""
    if type(tensor) not in PLAIN_TYPES:
        return None
    try:
        address, strides = tensor.data_ptr(), tensor.stride()
        if _lacks_memory(tensor, address) or tensor.is_neg() or 0 in strides or not tensor.numel():
            return None
        found = kernel_for(_CPU if tensor.is_cpu else tensor.device, tensor.dtype)
    except RuntimeError as error:
        raise_if_from_handler(error)
        return None
    return found and (found[0], Strided(address, found[1], *memory_axes(tensor.shape, strides)))


class LaunchPlan(NamedTuple):
    """A `LaunchPlan` divides a list of tensors into jobs for each kernel, with None for torch ops.

    `unusual` holds the indexes of the tensors that `locate` rejects. `shapes` and `dtypes` cover all tensors.
    """

    jobs: dict[Kernel | None, np.ndarray]
    unusual: list[int]
    shapes: list[torch.Size | None]
    dtypes: list[torch.dtype]


class _PlanTemplate:
    """A `_PlanTemplate` caches a launch plan for reuse with new addresses. It keeps no tensor alive."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.outline = _outline(tensors)
        self._usual: list[int] = []
        self._unusual: list[int] = []
        lines: dict[Kernel | None, list[tuple[int, ...]]] = {}
        for index, tensor in enumerate(tensors):
            place = None if tensor.is_nested else locate(tensor)
            (self._unusual if place is None else self._usual).append(index)
            if place is not None:
                lines.setdefault(place[0], []).append((*place[1:], index, *sample_plan(place[2])))
        self._jobs = {kernel: np.array(own, np.int64) for kernel, own in lines.items()}
        self._shapes, self._dtypes = [shape_of(tensor) for tensor in tensors], [tensor.dtype for tensor in tensors]
        self._is_alike = form_check([tensors[index] for index in self._usual])
        self.first_plan = LaunchPlan(self._jobs, self._unusual, self._shapes, self._dtypes)

    def plan(self, tensors: Sequence[torch.Tensor]) -> LaunchPlan | None:
        """Return the launch plan for `tensors`, or None if they do not match this template."""
        usual = [tensors[index] for index in self._usual] if self._unusual else tensors
        if not self._is_alike(*usual) or any(locate(tensors[index]) for index in self._unusual):
            return None
        if None in self._jobs and (place := locate(tensors[self._jobs[None][0, INDEX]])) and place[0]:
            return None  # A kernel has been loaded at a later try.
        found = list(map(torch.Tensor.data_ptr, usual))
        if min(found, default=0) < _SURELY_REAL and any(map(_lacks_memory, usual, found)):
            return None
        addresses = np.zeros(len(tensors), np.int64)
        addresses[self._usual if self._unusual else slice(None)] = found
        jobs = {kernel: own.copy() for kernel, own in self._jobs.items()}
        for own in jobs.values():
            own[:, ADDRESS] = addresses[own[:, INDEX]]
        shapes, dtypes = self._shapes.copy(), self._dtypes.copy()
        for index in self._unusual:
            shapes[index], dtypes[index] = shape_of(tensors[index]), tensors[index].dtype
        return LaunchPlan(jobs, self._unusual, shapes, dtypes)


def _outline(tensors: Sequence[torch.Tensor]) -> object:
    """Return what tells most lists apart at once, even if each holds one tensor."""
    return len(tensors), shape_of(tensors[0]) if tensors else None


_recent_templates: deque[_PlanTemplate] = deque(maxlen=32)


def plan_for(tensors: Sequence[torch.Tensor]) -> LaunchPlan:
    """Return the launch plan for `tensors`, from a recent template if one matches."""
    outline = _outline(tensors)
    for template in tuple(_recent_templates):
        if template.outline == outline and (plan := template.plan(tensors)) is not None:
            return plan
    template = _PlanTemplate(tensors)
    _recent_templates.appendleft(template)
    return template.first_plan
