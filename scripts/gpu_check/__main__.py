"""Checks trainmon on this machine's GPU, in under 8 minutes and with no network, and prints a report to paste."""

import argparse
import importlib.util
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).absolute().parents[2]
SETUPS = ("bf16", "fp16 with a scaler", "compile", "reduce-overhead", "a CUDA graph", "DDP", "FSDP2")
KERNEL_CASES = [f"{dtype} {form}" for form in ("dense", "columns", "misaligned") for dtype in ("float32", "bfloat16")]
STOCK_MODELS = ("ResNet-50", "ViT-B", "Phi-3", "Qwen3-MoE", *["LoRA"] * bool(importlib.util.find_spec("peft")))
# The checks share the GPU until the first of these deadlines. The timings then have it alone until the second.
CHECK_SECONDS, TOTAL_SECONDS = 280, 460
_FOR_THE_GPU = re.compile(r'^def \w+\([^)]*\bkernel\b|usefixtures\("kernel"\)|mark\.cuda', re.MULTILINE)


class Job:
    """A `Job` is a process with its children, whose output goes to a log that a failure is quoted from."""

    def __init__(self, arguments: list[str], folder: Path, environment: dict[str, str], answers: bool = True) -> None:
        self.log = Path(tempfile.mkdtemp(dir=folder)) / "log.txt"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self.log.parent,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if answers else log,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            )

    def ask(self, deadline: float, go_on: bool = False) -> dict[str, Any]:
        """Return the job's next line of JSON, or an `error` if none comes before `deadline`."""
        source, sink = self.process.stdout, self.process.stdin
        assert source is not None and sink is not None
        if go_on and self.process.poll() is None:
            sink.write(b"\n")
        if not select.select([source], [], [], max(0, deadline - time.monotonic()))[0]:
            self.stop()
            return {"error": "out of time"}
        return json.loads(line) if (line := source.readline()) else {"error": self.tail(12)}

    def tail(self, count: int) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-count:])

    def stop(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


def _environment(is_rehearsal: bool) -> dict[str, str]:
    paths = [str(ROOT), str(ROOT / "scripts"), *filter(None, [os.environ.get("PYTHONPATH")])]
    local = {"HF_HUB_OFFLINE": "1", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    own = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    return {**os.environ, **local, **own, **({"CUDA_VISIBLE_DEVICES": ""} if is_rehearsal else {})}


def _start_tests(folder: Path, environment: dict[str, str], is_rehearsal: bool) -> Job:
    """Name only the files with a test for the GPU, since the others import packages that may be absent."""
    files = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if _FOR_THE_GPU.search(path.read_text())]
    arguments = ["-m", "pytest", "-q", "--tb=line", "--show-capture=no", "--disable-warnings", "-p", "no:cacheprovider"]
    if is_rehearsal:
        arguments += ["--triton", "-k", "test_streams"]
        # A CPU build of torch brings no Triton, so scripts/test.sh keeps one in this folder.
        paths = os.pathsep.join([environment["PYTHONPATH"], str(ROOT / ".venv" / "triton")])
        environment = {**environment, "TRITON_INTERPRET": "1", "PYTHONPATH": paths}
    else:
        workers = min(6, (os.cpu_count() or 1) // 2) if importlib.util.find_spec("xdist") else 0
        arguments += ["--cuda", *([f"-n{workers}"] if workers else [])]
    return Job([*arguments, *files], folder, environment, answers=False)


def _print_table(title: str, rows: list[dict[str, Any]]) -> bool:
    """Print rows of equal columns, and the errors below them. Return whether all have passed."""
    columns = [one for one in dict.fromkeys(key for row in rows for key in row) if one not in ("error", "passed")]
    lines = [[*columns, "Result"], ["---"] * (len(columns) + 1)]
    results = ["ERROR" if "error" in row else "ok" if row.get("passed", True) else "FAILED" for row in rows]
    lines += [[*(row.get(one, "") for one in columns), result] for row, result in zip(rows, results, strict=True)]
    print(f"\n## {title}\n", *("| " + " | ".join(map(str, line)) + " |" for line in lines), sep="\n", flush=True)
    for row in (row for row in rows if "error" in row):
        print(f"\n{next(iter(row.values()))}:\n```\n{row['error']}\n```", flush=True)
    return set(results) == {"ok"}


def _run(folder: Path, jobs: list[Job], is_rehearsal: bool) -> bool:
    began, environment = time.monotonic(), _environment(is_rehearsal)
    checked, finished = began + CHECK_SECONDS, began + TOTAL_SECONDS

    def start(*part: str) -> Job:
        jobs.append(Job(["-m", "gpu_check.parts", "cpu" if is_rehearsal else "cuda", *part], folder, environment))
        return jobs[-1]

    print("# trainmon on a GPU" + (": a rehearsal on the CPU, whose times say nothing of one" if is_rehearsal else ""))
    # This part also compiles the kernel, which the others then find in Triton's cache.
    if not _print_table("The machine", [{"Part": "machine", **start("machine").ask(checked)}]):
        return False
    jobs.append(tests := _start_tests(folder, environment, is_rehearsal))
    trainings = {name: start("setup", name) for name in SETUPS}
    rows = {name: {"Set-up": name, **job.ask(checked)} for name, job in trainings.items()}
    try:
        tests.process.wait(max(0, checked - time.monotonic()))
    except subprocess.TimeoutExpired:
        tests.stop()
    outcome = {0: "passed", -signal.SIGKILL: "OUT OF TIME"}.get(tests.process.returncode, "FAILED")
    print(f"\n## Tests: {outcome}\n\n```\n{tests.tail(1 if outcome == 'passed' else 40)}\n```", flush=True)
    for name, job in trainings.items():
        if "error" not in rows[name]:
            rows[name] |= job.ask(finished, go_on=True)
        job.stop()
    passed = [outcome == "passed", _print_table("A small Llama, with and without the monitor", list(rows.values()))]
    for title, part, names in (
        ("The kernel on one large tensor", "kernel", KERNEL_CASES),
        ("A Llama of 1B parameters under bf16 autocast", "billion", ("auto", "gradients", "everything")),
        ("The benchmark's deep model, which is bound by calls", "deep", ("auto",)),
    ):
        job = start(part, *names)
        passed.append(_print_table(title, [{"": name, **job.ask(finished)} for name in names]))
        job.stop()
    job = start("stock", *STOCK_MODELS)
    costs = [{"": f"{name}, {config}", **job.ask(finished)} for name in STOCK_MODELS for config in ("auto", "default")]
    passed.append(_print_table("Stock models", costs))
    print(f"\n{'All passed' if all(passed) else 'NOT ALL PASSED'}, in {time.monotonic() - began:.0f} s.")
    return all(passed)


def main() -> None:
    parser = argparse.ArgumentParser("python scripts/gpu_check", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run each part on the CPU, at a tiny size")
    arguments, jobs = parser.parse_args(), list[Job]()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            sys.exit(not _run(Path(folder), jobs, arguments.rehearse))
        finally:
            for job in jobs:
                job.stop()


main()
