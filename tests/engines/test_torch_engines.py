"""torch's own engines on real gloo ranks, against one process that keeps whole tensors."""

import copy
import types
from functools import partial
from unittest import mock

import pytest
import torch
from torch.distributed import _functional_collectives
from torch.distributed._composable import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import trainmon
from tests.support import OUTPUT, jobs
from tests.support import torch_engines as engines
from tests.support.events import points_in
from tests.support.harness import scalar
from tests.support.jobs import ALL_MICRO_STEPS, LAST_MICRO_STEP, NanAt
from tests.support.models import monitored_run
from tests.support.ranks import fresh_process
from trainmon.analysis.report import analyse
from trainmon.engines import dtensor

pytestmark = pytest.mark.slow


def merged_tags():
    return {tag: dict(points) for tag, points in points_in(next(OUTPUT.glob("csv2tb/*/merged"))).items()}


def compile_block(block):
    block.compile(backend="aot_eager")


DATA_PARALLEL = {
    "DDP": (engines.ddp, ALL_MICRO_STEPS),
    "DDP, a hook": (partial(engines.ddp, has_hook=True), ALL_MICRO_STEPS),
    "ZeroRedundancy": (partial(engines.ddp, shares_state=True), ALL_MICRO_STEPS),
    "FSDP2": (engines.fsdp2, LAST_MICRO_STEP),
    "FSDP2, no sync": (partial(engines.fsdp2, defers=True), ALL_MICRO_STEPS),
    "FSDP2, no sync, bf16": (partial(engines.fsdp2, defers=True, dtype=torch.bfloat16), ALL_MICRO_STEPS),
    "FSDP2, checkpoints": (partial(engines.fsdp2, change_block=checkpoint), LAST_MICRO_STEP),
    "FSDP2, compiled": (partial(engines.fsdp2, change_block=compile_block), LAST_MICRO_STEP),
    "FSDP1": (partial(engines.fsdp1, use_orig_params=True), LAST_MICRO_STEP),
    "FSDP1, no sync, bf16": (
        partial(engines.fsdp1, use_orig_params=True, defers=True, dtype=torch.bfloat16),
        ALL_MICRO_STEPS,
    ),
    "FSDP1, no shards": (
        partial(engines.fsdp1, use_orig_params=True, strategy="NO_SHARD", defers=True),
        ALL_MICRO_STEPS,
    ),
    "FSDP1, a scaler": (partial(engines.fsdp1, use_orig_params=True, scales=True), LAST_MICRO_STEP),
    "FSDP1, flat": (partial(engines.fsdp1, use_orig_params=False), LAST_MICRO_STEP),
    "FSDP1, flat, no sync": (
        partial(engines.fsdp1, use_orig_params=False, defers=True, strategy="SHARD_GRAD_OP"),
        ALL_MICRO_STEPS,
    ),
}


@pytest.mark.parametrize("engine", DATA_PARALLEL)
def test_data_parallel(two, engine):
    build, covers = DATA_PARALLEL[engine]
    report = jobs.assert_harmless_and_quiet(two, build)
    assert report.rules >= {"rank_outlier", "straggler", "collective_mismatch", "rank_stopped"}
    reference, rtol = jobs.single_process(has_groups="flat" not in engine), 0.1 if "bf16" in engine else 1e-4
    jobs.assert_merges(reference, rtol)
    jobs.assert_local_rows(reference, covers, rtol)


@pytest.mark.parametrize("engine", ["ZeroRedundancy", "FSDP2", "FSDP1"])
def test_tied_and_frozen_parameters(two, engine):
    build, covers = DATA_PARALLEL[engine]
    jobs.assert_harmless_and_quiet(two, partial(build, net=jobs.Irregular))
    reference = jobs.single_process(net=jobs.Irregular)
    jobs.assert_merges(reference)
    jobs.assert_local_rows(reference, covers)


def run_with_works_that_lag_their_futures(rank):
    with mock.patch.object(torch.distributed.Work, "is_completed", lambda work: False):
        jobs.run_job(rank, DATA_PARALLEL["DDP, a hook"][0], jobs.EVERYTHING)


def test_a_result_is_read_once_its_future_is_done(two):
    two(run_with_works_that_lag_their_futures)
    assert list(trainmon.load(OUTPUT, names="all_reduce.output", ranks=0).step) == list(range(jobs.STEPS))


def reload_and_evaluate(rank, step, job):
    if step:
        weights, state = copy.deepcopy(get_state_dict(job.model, job.optimizer))
        set_state_dict(job.model, job.optimizer, model_state_dict=weights, optim_state_dict=state)
        with torch.no_grad():
            job.model(torch.ones(3, 4, 5))


@pytest.mark.parametrize("engine", ["FSDP2", "FSDP1", "FSDP1, flat"])
def test_checkpoints_and_evaluation_between_steps(two, engine):
    two(jobs.run_job, DATA_PARALLEL[engine][0], jobs.EVERYTHING, reload_and_evaluate)
    jobs.assert_merges(jobs.single_process(has_groups="flat" not in engine))


@pytest.mark.parametrize("is_hybrid", [False, True])
def test_fsdp2_on_four_ranks(four, is_hybrid):
    report = jobs.assert_harmless_and_quiet(four, partial(engines.fsdp2, is_hybrid=is_hybrid))
    assert ("replica_mismatch" in report.rules) == is_hybrid
    jobs.assert_merges(jobs.single_process())


@pytest.mark.parametrize("change_block", [None, compile_block])
def test_tensor_parallel(two, change_block):
    report = jobs.assert_harmless_and_quiet(two, partial(engines.tensor_parallel, change_block=change_block))
    assert "replica_mismatch" in report.rules
    reference = jobs.single_process(replicas=1, clip=jobs.halve_gradients)
    frame = jobs.assert_merges(reference)
    outputs = frame[(frame.name == ".output") & (frame.kind == "actv") & (frame.step == 0) & (frame.micro_step == 0)]
    assert list(outputs.norm) == pytest.approx([float(reference.local[0, 0][0][1].norm())] * 2)
    assert set(frame[frame.name == "blocks.0.up.output"]["shape"]) == {"[8, 4, 7]"}


def test_sequence_parallel_marks_its_partial_sums(two):
    jobs.assert_harmless_and_quiet(two, partial(engines.tensor_parallel, splits_sequence=True), ["grad_norm"])
    jobs.assert_merges(jobs.single_process(clip=jobs.halve_gradients), partial=lambda name: ".norm." in name)


def test_fsdp2_with_tensor_parallel(four):
    jobs.assert_harmless_and_quiet(four, engines.fsdp2_and_tensor_parallel)
    assert set(
        jobs.assert_merges(jobs.single_process(clip=jobs.halve_gradients)).query("kind == 'exp_avg'")["rank"]
    ) == {0}


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B", "ScheduleInterleaved1F1B"])
def test_pipelines(two, schedule):
    jobs.assert_harmless_and_quiet(two, partial(engines.pipeline, schedule=schedule))
    reference = jobs.single_process(replicas=1, clip=jobs.halve_gradients)
    frame = jobs.assert_merges(reference)
    assert frame.groupby("name").pp_stage.max()[["embed.weight", "head.0.weight"]].tolist() == [0, 1]
    # Each micro batch once, with no row from the pass that infers shapes.
    for kind in ("actv", "actv_grad"):
        rows = frame[(frame.kind == kind) & (frame.name == "head.2.output") & (frame.step == 0)]
        assert list(zip(rows.micro_step, rows.call, strict=True)) == [(0, 0), (1, 0)]
    outputs = frame[(frame.kind == "actv") & (frame.name == "head.2.output") & (frame.step == 0)]
    assert list(outputs.norm) == pytest.approx([float(output.norm()) for _, output in reference.local[0, 0]])


def test_a_pipeline_of_fsdp2_stages(four):
    jobs.assert_harmless_and_quiet(four, partial(engines.pipeline, schedule="Schedule1F1B", data_parallel="fsdp2"))
    jobs.assert_merges(jobs.single_process(clip=jobs.halve_gradients))


def test_a_schedule_that_splits_the_backward(two):
    jobs.assert_harmless_and_quiet(two, partial(engines.pipeline, schedule="ScheduleInterleavedZeroBubble"))
    jobs.assert_merges(jobs.single_process(clip=jobs.halve_gradients))


@pytest.mark.parametrize("schedule", ["Schedule1F1B", "ScheduleInterleaved1F1B"])
def test_a_pipeline_of_ddp_stages(four, schedule):
    jobs.assert_harmless_and_quiet(four, partial(engines.pipeline, schedule=schedule, data_parallel="ddp"))
    jobs.assert_merges(jobs.single_process(clip=jobs.halve_gradients))


@pytest.mark.parametrize("build", [engines.fsdp2, partial(engines.fsdp1, use_orig_params=True)])
def test_gradients_alone_of_some_targets_still_give_the_whole_norm(two, build):
    two(jobs.run_job, build, {"collect": ["gradients"], "targets": ["blocks.1"], "step_interval": 2})
    frame, reference = trainmon.load(OUTPUT, merge=True, steps=range(3)), jobs.single_process()
    assert scalar(frame, "grad_norm") == pytest.approx({step: reference.norms[step] for step in (0, 2)}, rel=1e-4)
    assert frame[frame.kind != "scalars"].groupby(["kind", "step"]).name.nunique().tolist() == [6] * 4


def test_shards_of_ranks_that_do_not_monitor_are_not_made_up(two, caplog):
    two(jobs.run_job, engines.fsdp2, {"module_ranks": [0]})
    frame = trainmon.load(OUTPUT, merge=True)
    assert set(frame[frame.kind == "grad_reduced"].name) == {"head.2.weight", "head.2.bias"}  # all on rank 0
    assert scalar(frame, "grad_norm") == {}
    assert "not all their shards were recorded" in caplog.text


def test_stages_that_reuse_a_name_stay_apart(two, cli):
    two(jobs.run_job, partial(engines.pipeline, schedule="ScheduleGPipe", renames=True), {"output_dir": OUTPUT})
    kept = jobs.single_process(clip=jobs.halve_gradients).kept
    norms = [float(kept["param_updated", f"blocks.{block}.up.weight", 1].norm()) for block in (0, 2)]
    rows = trainmon.load(OUTPUT, merge=True, kinds="param_updated", names="blocks.0.up.weight", steps=1)
    assert (list(rows.pp_stage), list(rows.norm)) == ([0, 1], pytest.approx(norms))
    assert cli("csv2tb", OUTPUT)[0] == 0
    tags = merged_tags()
    assert [tags[f"param_updated/stage{stage}/blocks.0.up.weight/norm"][1] for stage in (0, 1)] == pytest.approx(norms)
    assert "param_updated/embed.weight/norm" in tags


def test_csv2tb_writes_the_whole_model_as_a_run_of_its_own(two, cli):
    two(jobs.run_job, engines.fsdp2, {"output_dir": OUTPUT})
    assert "2 ranks, and their whole model as `merged`" in cli("csv2tb", OUTPUT)[1]
    reference, tags = jobs.single_process(), merged_tags()
    for (kind, name, step), tensor in reference.kept.items():
        assert tags[f"{kind}/{name}/norm"][step] == pytest.approx(float(tensor.norm()), rel=1e-4)
    assert [tags["scalars/grad_norm/value"][step] for step in reference.norms] == pytest.approx(
        [*reference.norms.values()]
    )
    assert not [tag for tag in tags if tag.startswith(("actv", "grad_unreduced", "scalars/grad_norm_part"))]
    assert "2 already up to date" in cli("csv2tb", OUTPUT)[1]


def with_group(rank, build, argument):
    job = build(rank)
    job.arguments[argument] = torch.distributed.group.WORLD
    return job


@pytest.mark.parametrize(
    ("build", "argument", "kept"),
    [
        (engines.ddp, "dp_group", lambda name: False),
        (engines.fsdp2, "dp_group", lambda name: not name.startswith("head.2")),  # its shard of that is empty
        (engines.tensor_parallel, "tp_group", lambda name: ".up." in name or name.endswith("down.weight")),
    ],
)
def test_named_groups_drop_the_duplicates_of_reduced_gradients(two, build, argument, kept):
    two(jobs.run_job, partial(with_group, build=build, argument=argument), {"ops": jobs.ALL_OPS})
    reference = jobs.single_process(clip=jobs.clip_gradients if argument == "dp_group" else jobs.halve_gradients)
    names = {name for _, name, _ in reference.kept}
    frame = trainmon.load(OUTPUT, ranks=1)
    assert set(frame[frame.kind == "grad_reduced"].name) == set(filter(kept, names))
    assert set(frame[frame.kind == "grad_unreduced"].name) == names
    jobs.assert_merges(reference)


@pytest.mark.parametrize("fault", ["forward", "backward"])
@pytest.mark.parametrize(
    ("build", "rank", "module"),
    [
        (engines.ddp, 1, "blocks.0.act"),
        (partial(engines.ddp, has_hook=True), 1, "blocks.0.act"),
        (engines.fsdp2, 1, "blocks.0.act"),
        (partial(engines.fsdp1, use_orig_params=False), 1, "blocks.0.act"),
        (engines.tensor_parallel, 1, "blocks.0.act"),
        (partial(engines.pipeline, schedule="Schedule1F1B"), 0, "blocks.0.act"),
        (partial(engines.pipeline, schedule="ScheduleGPipe"), 1, "blocks.2.act"),
        (partial(engines.pipeline, schedule="ScheduleInterleaved1F1B"), 1, "blocks.1.act"),
    ],
)
def test_a_nan_is_traced_to_its_rank_and_layer(two, build, rank, module, fault):
    jobs.assert_traced(two, build, NanAt(rank, fault), module)


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_nan_is_traced_through_both_kinds_of_parallelism(four, fault):
    incident = jobs.assert_traced(four, engines.fsdp2_and_tensor_parallel, NanAt(3, fault, 2), "blocks.2.act")
    assert incident.ranks == [0, 1, 2, 3]


def test_stop_ends_all_stages_of_a_pipeline(two):
    found = two(
        jobs.run_to_the_stop, partial(engines.pipeline, schedule="ScheduleInterleaved1F1B"), NanAt(1, "forward")
    )
    assert found == [((2, 1), True)] * 2


def wait_after_the_monitor(rank):
    """On an accelerator the model may wait on another stream than ours, so our wait must leave one for it."""
    waits = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dtensor, "_event_on", lambda _: types.SimpleNamespace(wait=lambda: waits.append("event")))
        pending = _functional_collectives.all_reduce(torch.ones(2), "sum", torch.distributed.group.WORLD)
        waits.append(dtensor.arrived(pending).tolist())
        waits.append((pending + 1).tolist())
    return waits


def test_reading_a_pending_result_leaves_the_model_its_own_wait(two):
    assert two(wait_after_the_monitor)[0] == [[2, 2], "event", [3, 3]]


def train_with_fake_peers():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    monitored_run(steps=2)


def test_a_dry_run_on_torchs_fake_backend_is_monitored():
    process = fresh_process(train_with_fake_peers)
    process.join()
    assert (process.exitcode, set(trainmon.load(OUTPUT).step)) == (0, {0, 1})


def under_an_unknown_release(rank):
    with mock.patch("trainmon.engines.adapters.fsdp2._units_of", side_effect=AttributeError("no _fsdp_param_group")):
        return jobs.run_job(rank, engines.fsdp2, jobs.EVERYTHING)


def test_an_adapter_that_does_not_fit_is_left_out_and_named(two):
    for (plain, _), (monitored, _) in zip(
        two(jobs.run_job, engines.fsdp2, None), two(under_an_unknown_release), strict=True
    ):
        assert all(torch.equal(*pair) for pair in zip(plain, monitored, strict=True))
    report = analyse(OUTPUT)
    assert (report.incidents, "the internals of FSDP2" in [note["name"] for note in report.not_observed]) == ([], True)
    jobs.assert_merges(jobs.single_process())
