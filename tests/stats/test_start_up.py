"""The CPU kernel's compilation: cached, shared by ranks, and never a reason to fail."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow

READ = """
import torch
from trainmon.stats import cpu_kernel
from trainmon.stats import results
from trainmon.stats import table
read = table.StatTable(0)
read.read(torch.full((4,), 3.0))
assert not read.on_device and results.Transfer([read]).wait()[0, 3] == 6
print("cached" if cpu_kernel.scan.stats.cache_hits else "compiled", cpu_kernel.scan.stats.cache_path)
"""


def start(script, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | variables
    return subprocess.Popen([sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE, text=True)


def outcome(process):
    printed = process.communicate()[0]
    assert process.returncode == 0
    return printed.split(maxsplit=1)


def test_ranks_that_start_at_once_leave_a_cache_and_a_damaged_one_does_no_harm():
    ranks = [start(READ, NUMBA_CACHE_DIR="cache") for _ in range(2)]
    assert "compiled" in [outcome(rank)[0] for rank in ranks]
    assert outcome(start(READ, NUMBA_CACHE_DIR="cache"))[0] == "cached"

    for path in Path("cache").rglob("cpu_kernel.scan-*"):
        path.write_bytes(path.read_bytes()[:100])
    assert outcome(start(READ, NUMBA_CACHE_DIR="cache"))[0] == "compiled"


def test_with_nowhere_to_write_it_compiles_in_memory():
    # Files stand where the folders would be, since no permission stops root.
    shutil.copytree(ROOT / "trainmon", "trainmon", ignore=shutil.ignore_patterns("__pycache__"))
    for path in ("trainmon/stats/__pycache__", "home"):
        Path(path).touch()
    home = str(Path("home").absolute())
    assert outcome(start(READ, HOME=home, XDG_CACHE_HOME=home)) == ["compiled", "None\n"]


def test_torch_ops_serve_when_numba_cannot_be_imported():
    script = """
import sys
sys.modules["numba"] = None
import torch, trainmon
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
monitor = trainmon.TrainerMon({"format": "api"}).set_monitor(model, optimizer)
model(torch.full((1, 4), 2.0)).sum().backward()
optimizer.step()
print(monitor.latest().query("kind == 'grad_reduced' and name == 'weight'").norm.item())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert float(done.stdout) == 4.0
    assert done.stderr.count("Numba is unusable") == 1
