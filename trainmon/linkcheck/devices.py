"""This module tests copies between every ordered pair of this machine's accelerators."""

import itertools
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence

import torch

from trainmon.linkcheck import checks
from trainmon.linkcheck.checks import Result

_TOPOLOGY_TOOLS = (("nvidia-smi", "topo", "-m"), ("rocm-smi", "--showtopo"), ("npu-smi", "info", "-t", "topo"))

# A copy function takes the destination first and the source second, as `Tensor.copy_` does.
Copy = Callable[[torch.Tensor, torch.Tensor], object]


def accelerators() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return [] if kind is None else [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())]


def probe_devices(
    devices: Sequence[torch.device], sizes: Sequence[int], repeats: int, limit: float, copy: Copy = torch.Tensor.copy_
) -> list[Result]:
    """Test each ordered pair of `devices` with copies of `sizes` bytes, allowing `limit` seconds for each copy."""
    results, seeds = [], itertools.count()
    for source, target in itertools.permutations(devices, 2):
        results.append(result := Result(f"{source} to {target}"))
        for size in (size for size in sizes for _ in range(repeats)):
            try:
                result.add(*_transfer(source, target, checks.pattern(max(1, size // 4), next(seeds)), limit, copy))
            except TimeoutError as error:
                result.add(checks.NO_ANSWER, str(error))
                break
            except RuntimeError as error:  # The device is most likely out of memory, which says nothing about the link.
                result.add(checks.UNTESTED, checks.first_line(error))
    return results


def _transfer(
    source: torch.device, target: torch.device, words: torch.Tensor, limit: float, copy: Copy
) -> tuple[str, str, float]:
    before = checks.marked(len(words))
    sent, received = words.to(source, copy=True), before.to(target, copy=True)
    for tensor, expected in ((sent, words), (received, before)):
        if not torch.equal(tensor.cpu(), expected):
            return checks.WRITTEN_WRONG, f"between the host and {tensor.device}", 0.0

    def send() -> None:
        copy(received, sent)
        for device in (source, target):
            checks.finish(device)

    start = time.perf_counter()
    checks.within(limit, send)
    seconds = time.perf_counter() - start
    return *checks.judge(before, received.cpu(), words), words.nbytes / seconds


def topology() -> str:
    """Return the link topology as printed by the first vendor tool that works, or an empty string if none does."""
    for command in (command for command in _TOPOLOGY_TOOLS if shutil.which(command[0])):
        try:
            printed = subprocess.run(command, capture_output=True, errors="replace", timeout=20, check=True).stdout
            return re.sub(r"\x1b\[\d*m", "", printed)  # nvidia-smi underlines its header, even in a pipe.
        except (OSError, subprocess.SubprocessError):
            continue
    return ""
