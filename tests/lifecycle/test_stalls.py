"""A hang in one real process is raised live, and what only looks like one is not."""

import signal

import pytest

import trainmon
from tests.lifecycle.scripts import ALONE, stall_after
from tests.support import OUTPUT
from tests.support.processes import wait_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("hang", "phase", "line"),
    [
        ("model.fc2.forward = say_and_sleep; train()", "in the forward of fc2", "time.sleep(600)"),
        ("while True: pass", "before the forward", "while True: pass"),
        ("list(torch.utils.data.DataLoader([1], collate_fn=say_and_sleep))", "while waiting for data", "time.sleep"),
    ],
)
def test_a_hang_is_raised_live_with_the_stack(hang, phase, line, start, verdict):
    process = start(f"{ALONE}train()\n{hang}", stall_after(1))
    process.wait_for("critical: stalled at step 3")
    report = verdict()
    assert (report["status"], report["exit"], report["found"]) == ("stalled", 1, [("stalled", "critical")])
    for text in (report["incidents"][0]["message"], process.output):
        assert f"Training is at step 3, {phase} (" in text
        assert line in text
        assert "train.py:" in text.partition("Stack: ")[2]
    process.kill()
    assert (verdict()["status"], verdict()["found"]) == ("killed", [("stalled", "critical"), ("killed", "critical")])


def test_the_steps_before_a_hang_are_written_while_it_lasts(start):
    source = "monitor.reconfigure(record_interval=100); train(20); monitor.flush(); say_and_sleep()"
    start(ALONE + source, stall_after(1)).wait_for("critical: stalled")
    wait_for(lambda: {15, 19} <= set(trainmon.load(OUTPUT, kinds="actv").step))


def test_a_stall_that_passes_is_info_and_makes_such_pauses_usual(start, verdict):
    source = """
monitor.on_incident(lambda incident: print("callback:", incident.severity))
train(); time.sleep(2); train(); time.sleep(2.5); train()
print([(one.rule, one.severity) for one in monitor.incidents])
"""
    process = start(ALONE + source, stall_after(1))
    assert process.wait() == 0
    report = verdict()
    assert (report["status"], report["exit"], report["found"]) == ("finished", 0, [("stalled", "info")])
    assert "callback: info\n[('stalled', 'info')]" in process.output


def test_a_hang_that_ctrl_c_ends_has_not_passed(start, verdict):
    process = start(ALONE + "train(); say_and_sleep()", stall_after(1))
    process.wait_for("critical: stalled")
    process.send(signal.SIGINT)
    process.wait()
    assert (verdict()["status"], verdict()["exit"]) == ("stalled", 1)


def test_a_stopped_process_is_stalled_for_its_readers(start, verdict):
    process = start(ALONE + "train(); monitor.flush(); time.sleep(0.7); print('up'); train(10**9)", stall_after(1))
    process.wait_for("up")
    process.send(signal.SIGSTOP)
    wait_for(lambda: verdict()["status"] == "stalled")
    assert "no heartbeat" in verdict()["incidents"][0]["message"]
    process.send(signal.SIGCONT)
    wait_for(lambda: verdict()["status"] == "running")


LOOK_ALIKES = {
    "evaluation": """
with torch.no_grad():
    for _ in range(25):
        model(torch.ones(3, 4)); time.sleep(0.1)
""",
    "another model's work": """
from trainmon.demo.models import Transformer
other, end = Transformer(), time.time() + 2.5
while time.time() < end:
    other(torch.ones(8, 32, dtype=torch.long))
""",
    "checkpoint": """
class Slow:
    def __reduce__(self):
        time.sleep(2.5)
        return int, ()
torch.save(Slow(), "checkpoint.pt")
""",
    "compiling": """
def backend(graph, _):
    time.sleep(2.5)
    return graph
torch.compile(lambda x: x * 2, backend=backend)(torch.ones(2))
""",
    "a closed monitor": "monitor.close(); time.sleep(2.5)",
}


@pytest.mark.parametrize("pause", LOOK_ALIKES)
def test_a_look_alike_is_no_stall(pause, start, verdict):
    config = stall_after(1.5).replace("{", '{"step_interval": 2, ', 1)
    process = start(f"{ALONE}train()\n{LOOK_ALIKES[pause]}\ntrain()", config)
    assert (process.wait(), process.output) == (0, "")
    assert (verdict()["status"], verdict()["found"]) == ("finished", [])


def test_a_checkpoint_that_never_ends_is_a_stall(start):
    process = start(f"{ALONE}train()\n{LOOK_ALIKES['checkpoint']}".replace("2.5", "99"), stall_after(1, busy_seconds=2))
    process.wait_for("while saving or loading a checkpoint")


def test_reading_the_training_threads_stack_survives_garbage_collections(start):
    source = """
import gc, sys, threading, time
from trainmon.engines.call_stack import frames_of_thread

class Garbage:
    def __init__(self):
        self.cycle = self
    def __del__(self):
        time.sleep(1e-5)  # This lets the other thread run, in the middle of a collection.

def descend(depth, *filler):
    return descend(depth - 1, 5, 5, 5) if depth else time.sleep(0)

def sample(thread_id):
    for _ in range(3000):
        Garbage()
        frames_of_thread(thread_id)

gc.set_threshold(7); sys.setswitchinterval(1e-5)
sampler = threading.Thread(target=sample, args=(threading.get_ident(),))
sampler.start()
while sampler.is_alive():
    for depth in (40, 3, 300):
        descend(depth)
assert gc.get_threshold()[0] == 7
"""
    assert start(source).wait() == 0
