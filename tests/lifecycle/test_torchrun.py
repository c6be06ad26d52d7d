"""Under torchrun, the rank that failed first is named, and not those that lost it or waited for it."""

import pytest

from tests.lifecycle.scripts import RANKS, stall_after
from tests.support.processes import wait_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("fault", "status"),
    [("raise KeyError('out of luck')", "crashed"), ("os.kill(os.getpid(), signal.SIGKILL)", "killed")],
)
def test_the_rank_that_failed_first_is_the_origin(fault, status, start, verdict):
    # Leaving the group first lets the peer fail before this rank's own exception has reached the top.
    source = f"""
try:
    train(); monitor.flush()
    if rank == 1:
        time.sleep(0.5); {fault}
    train()
finally:
    dist.destroy_process_group()
"""
    assert start(RANKS + source, torchrun=2).wait() != 0
    report = verdict()
    assert (report["status"], report["exit"], report["found"]) == (status, 1, [(status, "critical")])
    (incident,) = report["incidents"]
    assert (incident["rank"], incident["step"], incident["ranks"]) == (1, 3, [0, 1])
    assert [rank["status"] in ("crashed", "killed") for rank in report["ranks"]] == [True, True]


def test_a_stall_names_the_rank_that_is_not_waiting_but_an_evaluation_on_one_rank_is_none(start, verdict):
    source = """
train()
with torch.no_grad():
    for _ in range(60 if rank == 0 else 0):
        inner(torch.ones(3, 4)); time.sleep(0.1)
dist.barrier(); train()
if rank == 1:
    time.sleep(600)
train()
"""
    process = start(RANKS + source, stall_after(3, ratio=1), torchrun=2)
    wait_for(lambda: process.output.count("critical: stalled") == 2)
    report = verdict()
    assert (report["status"], report["exit"], report["found"]) == ("stalled", 1, [("stalled", "critical")])
    (incident,) = report["incidents"]
    assert (incident["rank"], incident["step"]) == (1, 6)
    assert "Rank 1 is not waiting for the others: it is at step 6, before the forward (" in incident["message"]
    assert "Waiting: rank 0, in all_reduce of [" in incident["message"]


def test_a_stall_names_the_collective_on_which_the_ranks_disagree(start, verdict):
    source = "train()\ndist.all_reduce(torch.ones(5)) if rank else dist.broadcast(torch.ones(5), 1)"
    process = start(RANKS + source, stall_after(3), torchrun=2)
    wait_for(lambda: process.output.count("critical: stalled") == 2)
    (incident,) = verdict()["incidents"]
    assert "The ranks disagree on call " in incident["message"]
    assert "broadcast of [5] on rank 0" in incident["message"]
    assert "all_reduce of [5] on rank 1" in incident["message"]
