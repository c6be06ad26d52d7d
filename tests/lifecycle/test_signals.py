"""Signal handlers may call the monitor at any moment, and what they raise reaches the loop."""

import pytest

from tests.lifecycle.scripts import ALONE

pytestmark = pytest.mark.slow

TIMER = """
import faulthandler, gc, logging, random
faulthandler.dump_traceback_later(100, exit=True)
moments = random.Random(0)

def arm(longest=0.002):
    signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, longest))
"""


def run(start, source):
    process = start(ALONE + TIMER + source)
    assert process.wait() == 0, process.output
    return process.output


def test_two_thousand_handlers_flush_and_take_the_state(start, verdict):
    source = """
calls = steps = 0
def handle(*_):
    global calls
    calls += 1
    monitor.flush() if calls % 4 else monitor.state_dict()
    arm()
signal.signal(signal.SIGALRM, handle); train(1); arm()
while calls < 2000:
    train(1); monitor.log(loss=torch.ones(())); steps += 1
signal.signal(signal.SIGALRM, signal.SIG_IGN)
monitor.close()
import trainmon
sizes = trainmon.load("monitor_output", kinds="scalars").query("step > 0").groupby("step").size()
assert (len(sizes), sizes.nunique()) == (steps, 1), sizes
"""
    run(start, source)
    assert verdict()["status"] == "finished"


def test_a_handler_closes_at_any_moment_and_training_goes_on(start):
    source = """
monitor.close()
def handle(*_):
    monitor.close(); statuses.append(json.loads((monitor.output_path / "status.json").read_text())["is_closed"])
signal.signal(signal.SIGALRM, handle)
optimizer.register_step_post_hook(lambda *_: None)
statuses = []
for number in range(100):
    monitor = TrainerMon({"format": "csv"}).set_monitor(model, optimizer)
    late = optimizer.register_step_post_hook(lambda *_: None)
    train(1); arm(0.004)
    while len(statuses) == number:
        train(1)
    train(2); late.remove()
    assert not any(module._forward_hooks for module in model.modules())
assert set(statuses) == {True}, statuses
assert not [thread for thread in threading.enumerate() if thread.name.startswith("trainmon")]
"""
    run(start, source)


def test_a_handler_flushes_while_the_loop_holds_the_logs_lock(start, verdict):
    source = """
class Interrupted(logging.StreamHandler):
    def emit(self, record):
        if record.name == "root":
            train_step(model, optimizer, float("nan")); signal.raise_signal(signal.SIGTERM)
        super().emit(record)
logging.getLogger().addHandler(Interrupted())
signal.signal(signal.SIGTERM, lambda *_: monitor.flush())
train(); logging.warning("a line"); time.sleep(0.2)
"""
    assert "critical: non_finite" in run(start, source)


@pytest.mark.parametrize("error", ["KeyboardInterrupt", "TimeoutError"])
def test_what_a_handler_raises_is_never_swallowed(error, start):
    source = f"""
monitor.close(); del os.environ["TRAINMON_STRICT"]
monitor = TrainerMon({{"format": "api", "alert": {{"rules": []}}}}).set_monitor(model, optimizer)
def handle(*_):
    global has_raised
    has_raised = True
    raise {error}
signal.signal(signal.SIGALRM, handle); train()
for _ in range(1500):
    has_raised = False
    gc.collect()  # What the last exception left behind is finalised now, and not under this one.
    try:
        torch.set_grad_enabled(True); arm(0.003)
        while not has_raised:
            model(torch.ones(3, 4, requires_grad=True)).sum().backward(); optimizer.step(); model.zero_grad()
    except {error}:
        continue
    print("swallowed")
"""
    output = run(start, source)
    assert "swallowed" not in output
    assert "stopped by" not in output


@pytest.mark.parametrize("error", ["TimeoutError", "RuntimeError"])
def test_what_a_handler_raises_after_any_native_call_reaches_the_loop(error, start):
    source = """
monitor.close(); del os.environ["TRAINMON_STRICT"]
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
with open("config.json", "w") as file:
    json.dump({"collect": ["activations", "gradients", "parameters", "collectives"], "alert": {"rules": []}}, file)
monitor = TrainerMon("config.json").set_monitor(model, optimizer)
def handle(*_):
    raise Error
def interrupt_at_a_new_place(frame, event, _):
    if event == "c_return" and (place := (frame.f_code, frame.f_lasti)) not in places:
        places.append(place); signal.raise_signal(signal.SIGALRM)
signal.signal(signal.SIGALRM, handle); train(12); gc.freeze()
places, known = [], -1
while known < len(places):
    known = len(places); gc.collect(); torch.set_grad_enabled(True)
    try:
        sys.setprofile(interrupt_at_a_new_place)
        for _ in range(2):
            model(torch.ones(3, 4, requires_grad=True)).sum().backward()
            torch.distributed.all_reduce(torch.ones(3)); optimizer.step(); model.zero_grad()
        sys.setprofile(None)
    except Error:
        continue
    assert known == len(places), places[-1]
assert known > 300, known
"""
    assert "stopped by" not in run(start, f"Error = {error}{source}")
