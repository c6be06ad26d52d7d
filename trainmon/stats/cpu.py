"""Decides which tensors the Numba kernel can read in place, and loads it on first need."""

import logging
import os
import platform
from functools import cache
from types import ModuleType

import torch

from trainmon.stats.views import PLAIN_TYPES

logger = logging.getLogger("trainmon")


@cache
def load_kernel() -> tuple[ModuleType | None, dict[torch.dtype, int]]:
    """The kernel and its code for each dtype that it reads; no dtypes when Numba is unusable."""
    try:
        import numpy as np

        from trainmon.stats import cpu_kernel as kernel

        kernel.scan(torch.empty(1).data_ptr(), 0, 0, 0.0, 1.0, False, np.empty((1, 10)), 0)
    except Exception as error:
        logger.warning("trainmon: Numba is unusable (%s); CPU statistics use slower torch ops", error)
        return None, {}
    codes = {
        torch.float32: kernel.FLOAT32,
        torch.bfloat16: kernel.BFLOAT16,
        torch.float64: kernel.FLOAT64,
        torch.int64: kernel.INT64,
        torch.int32: kernel.INT32,
        torch.int16: kernel.INT16,
        torch.int8: kernel.INT8,
        torch.uint8: kernel.UINT8,
        torch.bool: kernel.UINT8,
    }
    if _converts_half():
        codes[torch.float16] = kernel.FLOAT16
    return kernel, codes


def _converts_half() -> bool:
    """Without an instruction for it, LLVM calls a library function that Numba cannot link."""
    from llvmlite.binding import get_host_cpu_features

    if platform.machine().lower() in ("arm64", "aarch64"):
        return True
    retargeted = {"NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX"} & os.environ.keys()
    return not retargeted and bool(get_host_cpu_features().get("f16c"))


def locate(tensor: torch.Tensor) -> tuple[int, int, int] | None:
    """Address, count and dtype code of a plain, contiguous CPU tensor; None for any other."""
    if type(tensor) not in PLAIN_TYPES or not tensor.is_cpu:
        return None
    code = load_kernel()[1].get(tensor.dtype)
    try:
        if code is None or not tensor.is_contiguous() or tensor.is_neg() or tensor.is_mkldnn or tensor.is_nested:
            return None
        address = tensor.data_ptr()
    except RuntimeError:  # sparse and transformed tensors have no address
        return None
    # The address of freed or absent memory is null plus the tensor's offset.
    return (address, tensor.numel(), code) if address > 8 * tensor.storage_offset() else None
