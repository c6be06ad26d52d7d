"""Each way in which one real process can end gets the right status, and its healthy twin gets none."""

import json
import random
import shutil
import signal
import time
from pathlib import Path

import pytest

import trainmon
from tests.lifecycle.scripts import ALONE
from tests.support.processes import wait_for

CRASHES = {
    "uncaught": "train(); fail()",
    "with": "with monitor:\n    train(); fail()",
    "with, and caught outside": "try:\n    with monitor:\n        train(); fail()\nexcept KeyError:\n    pass",
    "finally": "try:\n    train(); fail()\nfinally:\n    monitor.close()",
    "raised again": "try:\n    train(); fail()\nexcept Exception:\n    monitor.close()\n    raise",
    "exit 1": "try:\n    train(); fail()\nexcept Exception:\n    sys.exit(1)",
    "close and exit 1": "try:\n    train(); fail()\nexcept Exception:\n    monitor.close()\n    sys.exit(1)",
    "a cleanup after the close": "try:\n    train(); fail()\nfinally:\n    monitor.close()\n    try:\n        fail()\n"
    "    except KeyError:\n        pass",
    "a helper that exits": "def end():\n    monitor.close(); sys.exit(2)\n"
    "try:\n    train(); fail()\nexcept KeyError:\n    end()",
    "raised again if": "try:\n    train(); fail()\nexcept KeyError:\n    monitor.close()\n    if sys:\n        raise",
    "closed at exit": "import atexit; atexit.register(monitor.close)\ntry:\n    train(); fail()\nexcept KeyError:\n"
    "    sys.exit(1)",
    "another excepthook": "sys.excepthook = lambda *_: None\ntrain(); fail()",
    "in a thread": "threading.Thread(target=lambda: (train(), fail())).start()",
}


@pytest.mark.parametrize("ending", CRASHES)
def test_an_exception_that_ends_the_run_is_a_crash(ending, start, verdict):
    start(ALONE + CRASHES[ending]).wait()
    report = verdict()
    assert (report["status"], report["exit"], report["found"]) == ("crashed", 1, [("crashed", "critical")])
    assert report["ranks"] == [{"rank": 0, "status": "crashed", "step": 3, "phase": "between_steps"}]
    message = report["incidents"][0]["message"]
    assert message.startswith("KeyError at step 3, before the forward (")
    assert "train.py:14: raise KeyError(\"out of luck\")): 'out of luck'" in message


NO_CRASHES = {
    "the script ends": ("train()", 0, "finished after step 2"),
    "exit 0": ("train(); sys.exit(0)", 0, "finished after step 2"),
    "exit 0 within with": ("with monitor:\n    train(); sys.exit()", 0, "finished after step 2"),
    "caught": ("try:\n    train(); fail()\nexcept KeyError:\n    pass", 0, "finished after step 2"),
    "a caught exit": ("try:\n    sys.exit(2)\nexcept SystemExit:\n    train()", 0, "finished after step 2"),
    "early stopping": (
        "try:\n    train(); fail()\nexcept KeyError:\n    monitor.close()",
        0,
        "finished after step 2 (closed after a KeyError was caught)",
    ),
    "printed": (
        "try:\n    fail()\nexcept KeyError:\n    sys.excepthook(*sys.exc_info())\ntrain()",
        0,
        "finished after step 2",
    ),
    "not raised again": (
        "try:\n    train(); fail()\nexcept KeyError:\n    monitor.close()\n    if not sys:\n        raise",
        0,
        "finished after step 2 (closed after a KeyError was caught)",
    ),
    "another thread's error": ("threading.Thread(target=fail).start(); train()", 0, "finished after step 2"),
    "Ctrl-C": (
        "train(); os.kill(os.getpid(), signal.SIGINT); time.sleep(9)",
        -signal.SIGINT,
        "finished after step 2 (interrupted by Ctrl-C or a signal)",
    ),
    "preemption": (
        "signal.signal(15, lambda *_: sys.exit(1)); train(); os.kill(os.getpid(), 15); time.sleep(9)",
        1,
        "finished after step 2 (interrupted by Ctrl-C or a signal)",
    ),
}


@pytest.mark.parametrize("ending", NO_CRASHES)
def test_these_endings_are_no_crash(ending, start, verdict):
    source, exit_status, summary = NO_CRASHES[ending]
    assert start(ALONE + source).wait() == exit_status
    report = verdict()
    assert (report["status"], report["summary"], report["exit"], report["found"]) == ("finished", summary, 0, [])


@pytest.mark.parametrize("interval", [1, 10])
@pytest.mark.parametrize(
    ("fault", "phase", "module"),
    [
        ("model.fc2.forward = fail", "forward", "fc2"),
        ("model.fc1.weight.register_hook(fail)", "backward", None),
        ("optimizer.register_step_pre_hook(fail)", "optimizer", None),
        ("train_step = lambda *_: fail(model(torch.ones(3, 4)))", "loss", None),
        ("next(iter(torch.utils.data.DataLoader([1], collate_fn=fail)))", "data_loading", None),
    ],
)
def test_a_crash_names_its_phase_and_module(fault, phase, module, interval, start, verdict):
    process = start(f"{ALONE}train()\n{fault}\ntrain()", json.dumps({"step_interval": interval}))
    assert (process.wait(), process.output.count("critical: crashed at step 3")) == (1, 1)
    (incident,) = verdict()["incidents"]
    assert (incident["step"], incident["op"], incident["module"]) == (3, phase, module)


@pytest.mark.parametrize("interval", [1, 3])
def test_out_of_memory_shows_the_unusual_batch(interval, start, verdict):
    source = """
model.fc2.register_forward_pre_hook(allocate)
for size in [3] * 10 + [3000]:
    model(torch.ones(size, 4)).sum().backward()
    optimizer.step(); optimizer.zero_grad()
"""
    allocate = "def allocate(_, args):\n    torch.empty(2**58 if len(args[0]) > 99 else 1)\n"
    start(ALONE + allocate + source, json.dumps({"step_interval": interval})).wait()
    (incident,) = verdict()["incidents"]
    assert (incident["rule"], incident["step"], incident["module"]) == ("crashed", 10, "fc2")
    assert "Inputs in this step: input [3000, 4] (usually [3, 4]; 1,000 times as large)." in incident["message"]
    assert "Largest activations in this step: fc" in incident["message"]
    assert "Host memory " in incident["message"]
    assert "cap their length" in incident["advice"]


def test_a_devices_error_is_said_to_come_late_and_is_no_failure_of_the_monitor(start, verdict):
    source = """
def on_device(*_):
    raise RuntimeError("CUDA error: device-side assert triggered")

from trainmon.stats.table import StatTable
train(); StatTable.read = on_device; train(1); on_device()
"""
    start(ALONE + source).wait()
    report = verdict()
    assert (report["incidents"][0]["step"], "CUDA_LAUNCH_BLOCKING=1" in report["incidents"][0]["advice"]) == (4, True)
    assert {"name": "the last steps", "reason": "the device has failed (device-side assert)"} in report["not_observed"]


def test_a_crash_before_any_step_is_not_hidden_by_an_older_run(start, verdict):
    start(ALONE + "train()").wait()
    time.sleep(0.01)
    start(ALONE + "fail()").wait()
    report = verdict()
    assert (report["status"], report["exit"], len(report["other_runs"])) == ("crashed", 1, 1)
    assert {"name": "all steps", "reason": "no step was observed"} in report["not_checked"]


@pytest.mark.parametrize(
    ("source", "summary"),
    [
        ("train(); next(iter(()))", "crashed at step 3 (StopIteration)"),
        ("train(); sys.exit('no data')", "crashed at step 3 (SystemExit)"),
        ("model.fc2.forward = fail; threading.Thread(target=train).start()", "crashed at step 0 (KeyError)"),
    ],
)
def test_less_usual_crashes(source, summary, start, verdict):
    start(ALONE + source).wait()
    assert verdict()["summary"] == summary


def test_a_rule_that_exits_ends_the_script_and_does_not_hang_it(start):
    source = "import trainmon\n@trainmon.rule\ndef leave(rows):\n    sys.exit(7)\n"
    assert start(f"{ALONE}{source}monitor.reconfigure(alert={{}}); train(100)").wait() == 7


def test_the_stop_action_gives_one_incident(start, verdict):
    start(ALONE + "train(); train_step(model, optimizer, float('nan'))", '{"alert": {"action": "stop"}}').wait()
    report = verdict()
    assert (report["status"], report["found"]) == ("crashed", [("non_finite", "critical")])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV])
def test_a_kill_is_known_at_once_on_the_same_host(number, start, verdict, cli):
    process = start(ALONE + "train(); model.fc2.forward = say_and_sleep; train()")
    process.wait_for("asleep")
    wait_for(lambda: verdict().get("ranks") == [{"rank": 0, "status": "running", "step": 3, "phase": "forward"}])
    process.send(number)
    assert process.wait() == -number
    report = verdict()
    assert (report["status"], report["exit"], report["found"]) == ("killed", 1, [("killed", "critical")])
    assert "last seen at step 3, in the forward (" in report["incidents"][0]["message"]
    status, out, _ = cli("anomaly-analyse", "monitor_output", "--follow")
    assert (status, "1. critical: killed at step 3" in out, "Status: killed at step 3." in out) == (0, True, True)


def edit_status(**changes):
    (path,) = Path("monitor_output").glob("*/status.json")
    status = json.loads(path.read_text())
    path.write_text(json.dumps({**status, **{key: change(status[key]) for key, change in changes.items()}}))


def test_elsewhere_a_kill_is_known_from_the_heartbeat_and_has_its_likely_cause(start, verdict):
    process = start(ALONE + "train(); monitor.flush(); say_and_sleep()")
    process.wait_for("asleep")
    process.kill()
    edit_status(process=lambda process: {**process, "host": "another"})
    assert verdict()["status"] == "running"
    edit_status(time=lambda time: time - 70)
    assert "on another no longer gives a heartbeat" in verdict()["incidents"][0]["message"]
    assert "memory" not in verdict()["incidents"][0]["message"]
    edit_status(deadline=lambda _: time.time() - 60)
    assert "had reached its time limit" in verdict()["incidents"][0]["message"]
    edit_status(host_memory=lambda _: [31 * 2**30, 32 * 2**30])
    assert "it held 31 GiB of the 32 GiB" in verdict()["incidents"][0]["message"]


RESUMING = """
if os.path.exists("state.pt"):
    for part, state in zip((model, optimizer, monitor), torch.load("state.pt")):
        part.load_state_dict(state)
    torch.manual_seed(1); train(6)
else:
    train(2); torch.save([part.state_dict() for part in (model, optimizer, monitor)], "state.pt")
    train(2); train_step(model, optimizer, float("nan")); monitor.flush()
"""


@pytest.mark.parametrize(
    ("ending", "status", "severity"), [("fail()", "crashed", "critical"), ("os._exit(9)", "killed", "info")]
)
@pytest.mark.parametrize("rescan", [(), ("--rescan",)])
def test_a_resume_keeps_abandoned_incidents_and_passes(ending, status, severity, rescan, start, verdict, cli):
    start(f"{ALONE}{RESUMING}    {ending}").wait()
    assert (verdict()["exit"], verdict()["found"]) == (1, [("non_finite", "critical"), (status, "critical")])
    start(f"{ALONE}{RESUMING}    {ending}").wait()
    report = verdict(*rescan)
    assert (report["status"], report["exit"]) == ("finished", 0)
    assert [attempt["status"] for attempt in report["attempts"]] == [status, "finished"]
    assert report["found"] == [("non_finite", "critical"), (status, severity)]
    assert [(one["attempt"], one["abandoned"]) for one in report["incidents"]] == [(0, True)] * 2
    assert "non_finite at step 4, rank 0 of attempt 0 (abandoned)" in cli("anomaly-analyse", "monitor_output")[1]


AFTER_THE_NAN = {
    "sleep": "time.sleep(600)",
    "spin": "while True: pass",
    "evaluate": "with torch.no_grad():\n    while True: model(torch.ones(3, 4)); monitor.log(val=1.0)",
    "train": "train(10**9)",
}


@pytest.mark.slow
def test_no_kill_later_than_two_seconds_after_a_nan_step_loses_it(start, verdict):
    moments = random.Random(0)
    for then in AFTER_THE_NAN.values():
        script = f"{ALONE}train(); train_step(model, optimizer, float('nan')); print('done', flush=True)\n{then}"
        # The processes with an early kill may lose the step, but none may look healthy.
        delays = [moments.uniform(0, 2), moments.uniform(2, 2.2)]
        for delay in delays:
            shutil.rmtree("monitor_output", ignore_errors=True)
            process = start(script)
            process.wait_for("done")
            time.sleep(delay)
            process.send(moments.choice([signal.SIGKILL, signal.SIGTERM]))
            process.wait()
            report = verdict()
            assert (report["status"], report["exit"]) == ("killed", 1)
            if delay >= 2:
                assert (report["found"][0], report["incidents"][0]["step"]) == (("non_finite", "critical"), 3)
                assert trainmon.load("monitor_output", kinds="actv_grad", steps=[3]).nans.any()


def test_an_incident_is_on_disk_before_its_log_line(start, verdict):
    source = """
import logging
logging.getLogger("trainmon").addFilter(lambda record: os.kill(os.getpid(), signal.SIGKILL))
train(); train_step(model, optimizer, float("nan")); train(10**9)
"""
    assert start(ALONE + source).wait() == -signal.SIGKILL
    assert verdict()["found"] == [("non_finite", "critical"), ("killed", "critical")]


def test_no_signal_handler_is_installed_and_the_exit_hooks_are_removed(start):
    source = """
import signal, sys, threading
from tests.support.models import mlp_and_adamw
from trainmon import TrainerMon
handlers = lambda: [signal.getsignal(number) for number in signal.valid_signals()]
hooks = lambda: (sys.excepthook, threading.excepthook, sys.exit)
before = handlers(), hooks()
with TrainerMon().set_monitor(*mlp_and_adamw()):
    assert handlers() == before[0]
assert hooks() == before[1]
"""
    assert start(source).wait() == 0
