"""The Triton kernel, tried with no GPU, in processes of their own: Triton picks its mode on import."""

import json
import re
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.kernels import WITH_TRITON

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Triton is made for Linux")]

# Takes the way of a real launch, with its checks that the interpreter skips. Only the driver is a stand-in.
COMPILE = """
import json, sys, types, torch, triton
from triton.backends.compiler import GPUTarget
from trainmon.stats import gpu
from trainmon.stats import launch_plan
from trainmon.stats.table import Samples
from trainmon.stats.table import StatTable

launched, given = [], []
driver = types.SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
    launcher_cls=lambda source, metadata: lambda *arguments: (launched.append(metadata.name), given.append(arguments)),
    utils=types.SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 1 << 16},
        load_binary=lambda *_: (1, 2, 0, 0, 1024),
        unload_module=lambda *_: None,
    ),
)
triton.runtime.driver.set_active(driver)
kernel = gpu.GpuKernel(torch.device("cpu"), 1)
launch_plan.LOADERS["cpu"] = lambda device: kernel
table, tensors = StatTable(1e-8), [torch.ones(16), torch.ones(4, 7, dtype=torch.bfloat16)]
table.read(tensors[0], torch.tensor(2.0))
table.read(tensors[1][:, :3])
table.read_many(tensors, checksum=True)
table.read_changes(Samples(tensors), tensors)
assert (launched, table.unobservable) == (["measure"] * 3 + ["sample"] * 2, {}), table.unobservable
# A kernel that is launched directly gets what it would get through Triton's own lookup.
for _ in range(2):
    kernel._launch(kernel._compiled.measure, 3, *range(13), 0.5, False)
    kernel._built.clear()
assert len(given[-1]) > 15 and given[-1][:6] == given[-2][:6] and given[-1][7:] == given[-2][7:], given[-2:]
functions = kernel._compiled.measure, kernel._compiled.sample
built = [one for function in functions for one in function.device_caches[0][0].values()]
print(json.dumps([(one.asm["ptx"], len(one.asm["cubin"])) for one in built]))
"""


@pytest.mark.parametrize(
    "tests", ["stats/test_kernels.py", "stats/test_triton.py tests/stats/test_streams.py", "collect -k float32"]
)
def test_in_the_interpreter(tests, in_own_folder):
    command = [sys.executable, "-m", "pytest", "--triton", "-q", "-p", "no:cacheprovider", *f"tests/{tests}".split()]
    command += ["--basetemp", in_own_folder / "inner"]
    done = subprocess.run(
        command, cwd=ROOT, env={**WITH_TRITON, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr


@pytest.mark.parametrize("capability", [80, 90])
def test_its_launches_compile_to_wide_loads_that_overlap_and_no_float_atomic(capability, in_own_folder):
    environment = {**WITH_TRITON, "TRITON_CACHE_DIR": str(in_own_folder), "TRITON_DEBUG": str(int(capability == 80))}
    built = json.loads(subprocess.check_output([sys.executable, "-c", COMPILE, str(capability)], env=environment))
    assert len(built) == 3  # with and without a checksum, and the sampler: no size or dtype compiles anew
    for ptx, cubin_size in built:
        assert f".target sm_{capability}" in ptx
        assert cubin_size > 1000
        assert "__assertfail" not in ptx
    for ptx, _ in built[:2]:
        # A tile takes each thread eight loads of 16 bytes in fp32, and four in each 16-bit type, in each of 3 stages.
        assert len(re.findall(r"cp\.async\.cg\.shared\.global.*0x10", ptx)) >= 3 * 16
        assert re.findall(r"\b(?:atom|red)\.global\S*\.(\w+) ", ptx) == ["u32"]
