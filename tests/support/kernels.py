"""Chooses the kernel that a test runs on, and with that the tests of a run.

| pytest    | kernels                                                     | tests                        |
| (default) | Numba and torch ops                                         | all but `triton` and `cuda`  |
| --triton  | Triton's interpreter on CPU tensors; needs TRITON_INTERPRET | those that take `kernel`     |
| --cuda    | Triton and torch ops, with the GPU as the default device    | those too, and `cuda`        |
"""

import contextlib
import warnings

import pytest
import torch

from tests.support import ROOT, with_path
from trainmon.stats import cpu, gpu, launch_plan

# Where torch brings no Triton, scripts/test.sh puts one here: importable with no GPU, it misleads other libraries.
WITH_TRITON = with_path(ROOT, ROOT / ".venv" / "triton")
_LOADERS = {"numba": cpu.load_kernel, "triton": gpu.load_kernel, "torch ops": lambda device: None}


def kernels_of(config):
    if config.getoption("cuda"):
        return ["triton", "torch ops"]
    return ["triton"] if config.getoption("triton") else ["numba", "torch ops"]


def is_selected(item):
    on_cuda, interpreted = item.config.getoption("cuda"), item.config.getoption("triton")
    kernel = item.callspec.params.get("kernel") if hasattr(item, "callspec") else None
    return not (
        ((on_cuda or interpreted) and kernel is None and not item.get_closest_marker("cuda"))
        or (item.get_closest_marker("triton") and kernel != "triton")
        or (item.get_closest_marker("cuda") and not on_cuda)
        or (item.get_closest_marker("large") and interpreted)
    )


def count_syncs(action):
    """How often torch waits for the GPU during `action`."""
    set_mode = torch.cuda.set_sync_debug_mode if torch.cuda.is_available() else lambda _: None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        set_mode("warn")
        try:
            action()
        finally:
            set_mode("default")
    return sum("called a synchronizing" in str(one.message) for one in caught)


def forget_kernels():
    launch_plan._known.clear()
    launch_plan._recent_templates.clear()


@contextlib.contextmanager
def using(name, on_cuda):
    device = torch.device("cuda", 0) if on_cuda else torch.device("cpu")
    with pytest.MonkeyPatch.context() as patch, device if on_cuda else contextlib.nullcontext():
        patch.setitem(launch_plan.LOADERS, device.type, _LOADERS[name])
        forget_kernels()
        # A kernel that fell back would pass every test.
        assert (launch_plan.kernel_for(device, torch.float16) is None) == (name == "torch ops")
        try:
            yield
        finally:
            forget_kernels()
