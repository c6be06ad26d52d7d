"""A fault in a pipeline is named to its stage, although the others suffer from it, and whatever their depths."""

from functools import partial

import pytest
import torch

import trainmon
from tests.support import OUTPUT, jobs
from tests.support import torch_engines as engines
from tests.support.depths import SPARSE, full_steps_at
from tests.support.harness import scalar
from tests.support.jobs import NanAt
from trainmon.analysis.report import analyse

pytestmark = pytest.mark.slow


def run_with_full_steps_on(rank, full_ranks, build, fault):
    with full_steps_at(range(4) if rank in full_ranks else {0}):
        jobs.run_job(rank, build, SPARSE, fault, 4)


@pytest.mark.parametrize("is_peer_full", [False, True])
@pytest.mark.parametrize(
    ("schedule", "fault"),
    [
        ("Schedule1F1B", NanAt(1, "backward")),
        ("ScheduleInterleaved1F1B", NanAt(0, "backward", 1)),
        ("ScheduleInterleavedZeroBubble", NanAt(0, "backward", 1)),
    ],
)
def test_a_backward_nan_in_a_sentinel_step_is_not_blamed_on_the_stage_before(two, schedule, fault, is_peer_full):
    two(run_with_full_steps_on, [1 - fault.rank] * is_peer_full, partial(engines.pipeline, schedule=schedule), fault)
    for rescan in (False, True):
        (incident,) = analyse(OUTPUT, rescan=rescan).incidents
        assert (incident.rank, incident.module, incident.kind) == (fault.rank, "blocks.2", "grad_unreduced")


def nan_in_the_second_micro_step(rank, step, job):
    if (rank, step) == (0, 2):
        act = job.model[0].blocks["0"].act
        act.register_forward_hook(lambda *_: setattr(act, "fault", "backward"))


def test_a_nan_that_clipping_has_spread_comes_after_every_micro_step(two):
    build = partial(engines.pipeline, schedule="ScheduleInterleavedZeroBubble", clip=clip_by_the_whole_norm)
    two(jobs.run_job, build, {"format": "csv"}, nan_in_the_second_micro_step, 3)
    (incident,) = analyse(OUTPUT).incidents
    assert (incident.rank, incident.module) == (0, "blocks.0.act")


def clip_by_the_whole_norm(parameters):
    parameters = list(parameters)
    squares = sum(one.grad.square().sum() for one in parameters)
    torch.distributed.all_reduce(squares)
    torch.nn.utils.clip_grads_with_norm_(parameters, jobs.CLIP, squares.sqrt())


def test_each_sharded_stage_of_a_rank_shows_its_own_backward(four):
    build = partial(engines.pipeline, schedule="ScheduleInterleaved1F1B", data_parallel="fsdp2")
    for index, block in enumerate(["blocks.0", "blocks.2"]):
        jobs.assert_traced_to_the_block(four, build, NanAt(0, "backward", index), block)


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_the_only_block_of_a_replicated_last_stage_is_named_beside_its_head(four, fault):
    build = partial(engines.pipeline, schedule="ScheduleInterleaved1F1B", data_parallel="ddp")
    jobs.assert_traced_to_the_block(four, build, NanAt(3, fault, 1), "blocks.3")


def spike_in_the_first_stage(rank, step, job):
    if (rank, step) == (0, 24):
        job.model.blocks["1"].act.register_forward_hook(lambda _, __, output: 1000 * output)


def test_the_input_of_a_later_stage_is_no_bad_batch(two):
    build = partial(engines.pipeline, schedule="Schedule1F1B")
    two(jobs.run_job, build, {"format": "csv"}, spike_in_the_first_stage, 25)
    (incident,) = analyse(OUTPUT).incidents
    assert (incident.rule, incident.rank, incident.module) == ("spike", 0, "blocks.1.act")


def test_a_stage_that_has_not_yet_learnt_the_loss_scale_gives_no_norm_rather_than_a_wrong_one(two):
    norms = {}
    for output, scales in (("scaled", True), ("plain", False)):
        two(jobs.run_job, partial(engines.pipeline, schedule="Schedule1F1B", scales=scales), {"output_dir": output})
        norms[output] = scalar(trainmon.load(output, merge=True), "grad_norm")
    del norms["plain"][0]
    assert norms["scaled"] == pytest.approx(norms["plain"], rel=1e-4)
