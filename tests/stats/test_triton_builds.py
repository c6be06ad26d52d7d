"""The Triton kernel, tried with no GPU, in processes of their own: Triton picks its mode on import."""

import json
import re
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.kernels import WITH_TRITON

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Triton is made for Linux")]

COMPILE = """
import json, sys, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from trainmon.stats.gpu_kernel import OPTIONS, measure, sample

found = []
for function, constants in ((measure, {"DIGEST": False}), (measure, {"DIGEST": True}), (sample, {})):
    signature = {p.name: "constexpr" if p.is_constexpr else p.annotation_type for p in function.params}
    built = triton.compile(ASTSource(function, signature, constants), GPUTarget("cuda", int(sys.argv[1]), 32), OPTIONS)
    found.append((built.asm["ptx"], len(built.asm["cubin"])))
print(json.dumps(found))
"""


@pytest.mark.parametrize("tests", ["stats/test_kernels.py", "stats/test_triton.py", "collect -k float32"])
def test_in_the_interpreter(tests, in_own_folder):
    command = [sys.executable, "-m", "pytest", "--triton", "-q", "-p", "no:cacheprovider", *f"tests/{tests}".split()]
    command += ["--basetemp", in_own_folder / "inner"]
    done = subprocess.run(
        command, cwd=ROOT, env={**WITH_TRITON, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr


@pytest.mark.parametrize("capability", [80, 90])
def test_it_compiles_to_wide_loads_and_no_float_atomic(capability, in_own_folder):
    environment = {**WITH_TRITON, "TRITON_CACHE_DIR": str(in_own_folder)}
    built = json.loads(subprocess.check_output([sys.executable, "-c", COMPILE, str(capability)], env=environment))
    for ptx, cubin_size in built:
        assert f".target sm_{capability}" in ptx
        assert cubin_size > 1000
    for ptx, _ in built[:2]:
        # A tile takes each thread eight loads of 16 bytes in fp32, and four in each of the 16-bit types.
        assert ptx.count("ld.global.v4.b32") >= 16
        assert re.findall(r"\b(?:atom|red)\.global\S*\.(\w+) ", ptx) == ["u32"]
