"""Real crashes and hangs of processes on a GPU, whose host runs ahead of the device."""

import json

import pytest

import trainmon
from tests.lifecycle.scripts import ALONE, RANKS, stall_after
from tests.support import OUTPUT
from tests.support.processes import wait_for

pytestmark = pytest.mark.cuda

ON_GPU = "import torch; torch.set_default_device('cuda')\n" + ALONE
ON_NCCL = "import os; from tests.support.ranks import share_a_gpu; share_a_gpu(os.environ['RANK'])\n"
ON_NCCL += RANKS.replace("gloo", "nccl")


@pytest.mark.parametrize("config", [{}, {"budget": 0.02}])
def test_a_device_side_assert_is_a_crash_that_loses_no_step(config, start, verdict):
    source = """
train(40)
torch.cuda.synchronize(); time.sleep(0.1)
model.fc2.register_forward_pre_hook(lambda _, args: args[0][torch.full([16], 99)])
train()
"""
    assert start(ON_GPU + source, json.dumps(config)).wait() == 1
    report = verdict()
    assert (report["status"], report["found"]) == ("crashed", [("crashed", "critical")])
    assert "CUDA_LAUNCH_BLOCKING=1" in report["incidents"][0]["advice"]
    assert set(trainmon.load(OUTPUT, kinds="grad_unreduced").step) == set(range(40))
    assert not [note for note in report["not_observed"] if "stopped by" in note["reason"]]


def test_a_lack_of_device_memory_shows_the_unusual_batch(start, verdict):
    source = """
def allocate(_, args):
    torch.empty(2**40 if len(args[0]) > 99 else 1)

model.fc2.register_forward_pre_hook(allocate)
train(10)
train_step(model, optimizer, batch=torch.ones(16_000, 4))
"""
    start(ON_GPU + source).wait()
    (incident,) = verdict()["incidents"]
    assert (incident["rule"], incident["step"], incident["module"]) == ("crashed", 10, "fc2")
    assert "(usually [16, 4]; 1,000 times as large)" in incident["message"]
    assert "Device memory " in incident["message"]


def test_a_rank_that_raises_is_the_origin(start, verdict):
    source = "train()\nif rank == 1:\n    raise KeyError('out of luck')\ntrain(10**6)"
    assert start(ON_NCCL + source, torchrun=2).wait() != 0
    (incident,) = verdict()["incidents"]
    assert (incident["rule"], incident["rank"], incident["step"]) == ("crashed", 1, 3)


@pytest.mark.parametrize("after_step", ["loss.item()", "pass"])
def test_a_stall_names_the_rank_that_is_not_waiting(after_step, start, verdict):
    source = f"""
for step in range(10**6):
    if (rank, step) == (1, 6):
        time.sleep(600)
    loss = train_step(model, optimizer)
    {after_step}
"""
    process = start(ON_NCCL + source, stall_after(10, ratio=1), torchrun=2)
    wait_for(lambda: process.output.count("critical: stalled") >= 2, 120)
    (incident,) = verdict()["incidents"]
    assert (incident["rule"], incident["rank"], incident["step"]) == ("stalled", 1, 6), incident["message"]
    assert "Waiting: rank 0, in all_reduce of [" in incident["message"]
