import gc
import os
import runpy
import shutil
from pathlib import Path

# Before torch is imported, and inherited by every process that a test starts.
os.environ["TRAINMON_STRICT"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
for name in ("MONITOR_OUTPUT_DIR", "DYNAMIC_MONITOR", "RANK", "WORLD_SIZE", "TRAINMON_NOTIFY", "TRAINMON_RUN"):
    os.environ.pop(name, None)
START_UP = str(Path(__file__).parent / "support" / "start_up")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [START_UP, os.environ.get("PYTHONPATH")]))
runpy.run_path(f"{START_UP}/sitecustomize.py")

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

pytest.register_assert_rewrite("tests.support")

from tests.support import DATA, interpreter, kernels  # noqa: E402
from tests.support.ranks import Ranks  # noqa: E402
from tests.support.receiver import Receiver  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, max_examples=80, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--triton", action="store_true", help="the tests of kernels, in Triton's interpreter")
    parser.addoption("--cuda", action="store_true", help="the tests of kernels, and those marked cuda, on a GPU")


def pytest_configure(config):
    if config.getoption("triton"):
        interpreter.speed_up()
    if not config.getoption("cuda"):  # Libraries would take a GPU, and a process that has used one cannot be forked.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_generate_tests(metafunc):
    if "kernel" in metafunc.fixturenames:
        metafunc.parametrize("kernel", kernels.kernels_of(metafunc.config), indirect=True)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not kernels.is_selected(item)])
    items[:] = filter(kernels.is_selected, items)


@pytest.fixture
def kernel(request):
    """Runs the test on each kernel in turn, and gives its name."""
    torch.manual_seed(0)
    with kernels.using(request.param, request.config.getoption("cuda")):
        yield request.param


@pytest.fixture
def on_gpu():
    with torch.device("cuda", 0):
        yield


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """Hides the loaded libraries from the garbage collector, which would spend an eighth of the time on them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    """Each test works in an empty folder whose path has a space and a letter outside ASCII."""
    folder = tmp_path / "läuft hier"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture(scope="module")
def two():
    with Ranks(2) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def four():
    with Ranks(4) as ranks:
        yield ranks


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


@pytest.fixture
def msprobe_sample(in_own_folder):
    """Gives a copy of one of the folders that msProbe wrote."""
    return lambda name: shutil.copytree(DATA / "msprobe" / name / "monitor_output", in_own_folder / name)


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and gives (exit status, stdout, stderr)."""
    from trainmon.cli import main

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
