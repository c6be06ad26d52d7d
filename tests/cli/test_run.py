"""`trainmon run` around real commands, in the environment in which trainmon is installed."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import trainmon
from tests.support import OUTPUT
from tests.support.processes import wait_for
from trainmon.analysis.report import analyse

pytestmark = pytest.mark.slow

RUN = [sys.executable, "-m", "trainmon", "run"]
TRAIN = """
import hashlib, os, signal, sys, time, torch

fault, rank = sys.argv[-1], int(os.environ.get("RANK", 0))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(rank)
for step, x in enumerate(torch.utils.data.DataLoader(torch.randn(40, 4), 4, num_workers=fault == "none")):
    if step == 5 and fault == "nan" and rank == 1:
        x[0, 0] = float("nan")
    if step == 5 and fault == "segfault":
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGSEGV)
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
while fault == "nan" and not os.path.exists("enough"):
    time.sleep(0.05)
state = torch.cat([one.detach().flatten() for one in model.parameters()]).numpy().tobytes()
print(hashlib.sha256(state + torch.get_rng_state().numpy().tobytes()).hexdigest())
"""


@pytest.fixture(autouse=True)
def script(in_own_folder):
    Path("train.py").write_text(TRAIN)


def run(*words, **options):
    return subprocess.run([*RUN, *words], capture_output=True, text=True, timeout=180, **options)


@contextlib.contextmanager
def running(*words, **options):
    with subprocess.Popen([*RUN, *words], text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_a_shell_scripts_training_is_bit_identical_and_gets_its_verdict():
    plain = subprocess.run([sys.executable, "train.py", "none"], capture_output=True, text=True, check=True)
    Path("elsewhere").mkdir()
    done = run(
        "-o",
        "out",
        "--fail-on",
        "info",
        "--",
        "sh",
        "-c",
        f"cd elsewhere && PYTHONPATH=.. {sys.executable} -m train none",
    )
    assert (done.returncode, done.stdout) == (0, plain.stdout)
    assert "trainmon: Status: finished after step 9." in done.stderr and "No incidents." in done.stderr
    (folder,) = Path("out").iterdir()
    assert json.loads((folder / "run.json").read_text())["config"]["budget"] == 0.02
    assert sorted(set(trainmon.load("out", kinds="actv").step)) == list(range(10))


def test_torchruns_incident_is_printed_and_sent_once_while_it_runs(receiver):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "train.py", "nan"]
    Path("config.yaml").write_text(f"alert: {{notify: '{receiver.address}'}}")
    log = Path("log")
    with (
        log.open("w") as file,
        running("--config", "config.yaml", "--fail-on", "critical", *command, stderr=file) as process,
    ):
        wait_for(lambda: receiver.posts and "Try:" in log.read_text(), 120)
        live = log.read_text()
        Path("enough").touch()
        assert process.wait(60) == 1
    assert (live.count("non_finite"), receiver.origins) == (1, [("non_finite", 1)])
    assert "critical: non_finite at step 5, rank 1: batch .input" in live.replace("actv", "batch")


def test_the_signal_that_ends_the_training_is_named_sent_and_passed_on(receiver, monkeypatch):
    monkeypatch.setenv("TRAINMON_NOTIFY", receiver.address)
    done = run(sys.executable, "train.py", "segfault")
    (incident,) = analyse(OUTPUT).incidents
    assert (done.returncode, receiver.origins) == (-signal.SIGSEGV, [("killed", 0)])
    assert "was ended by SIGSEGV" in incident.message and incident.message in done.stderr
    assert "PYTHONFAULTHANDLER" in receiver.posts[0]["text"]


def test_the_variable_alone_does_the_same():
    environment = {**os.environ, "TRAINMON_RUN": "light"}
    subprocess.run([sys.executable, "train.py", "-"], env=environment, check=True)
    assert set(trainmon.load(OUTPUT).kind) >= {"grad_reduced"} and analyse(OUTPUT).standing.status == "finished"


def test_a_process_that_trains_nothing_is_left_alone_and_that_is_said():
    Path("sitecustomize.py").write_text("print('mine')")
    source = """
import importlib.util, sys
importlib.util.find_spec("torch")
print(input(), {"torch", "numpy", "pydantic"} & set(sys.modules))
sys.exit(7)
"""
    done = run("--", "env", "PYTHONPATH=.", sys.executable, "-c", source, input="typed")
    assert (done.returncode, done.stdout, OUTPUT.exists()) == (7, "mine\ntyped set()\n", False)
    assert done.stderr.startswith("trainmon: nothing trained")
    assert (run("true").returncode, run("--fail-on", "critical", "true").returncode) == (0, 1)


COUNT = """
import pathlib, signal, sys, time
got = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: got.append(number))
pathlib.Path("ready").touch()
while not got:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(got[0] + 100 * len(got))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_command(number):
    # Tests that run in the background inherit an ignored SIGINT, which `trainmon run` would leave ignored.
    with running(sys.executable, "-c", COUNT, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)) as process:
        wait_for(Path("ready").exists)
        process.send_signal(number)
        assert process.wait(60) == 100 + number


def test_ctrl_c_reaches_the_command_once():
    keyboard, terminal = pty.openpty()
    name = os.ttyname(terminal)
    # The first terminal that a session's leader opens becomes that session's.
    with running(sys.executable, "-c", COUNT, preexec_fn=lambda: os.open(name, os.O_RDWR)) as process:
        wait_for(Path("ready").exists)
        os.write(keyboard, b"\x03")
        assert process.wait(60) == 100 + signal.SIGINT
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", "no-such-program"], "no-such-program: no such command"),
        (["train.py"], "train.py: no such command; put `python` before a script"),
        (["--"], "give the command to run"),
        (["--config", "lite", "true"], "did you mean 'light'?"),
        (["-o", "train.py/out", "true"], "cannot write in"),
    ],
)
def test_what_cannot_start_gets_one_line(words, message, cli):
    status, out, err = cli("run", *words)
    assert (status, out, len(err.splitlines()), OUTPUT.exists()) == (2, "", 1, False)
    assert message in err
