"""DeepSpeed on real gloo ranks. Only the ranks import it."""

import os
from functools import partial

import pytest
import torch

import trainmon
from tests.support import ALL_OPS, OUTPUT, jobs
from tests.support.harness import scalar
from tests.support.jobs import ALL_MICRO_STEPS, LAST_MICRO_STEP, Job, NanAt
from tests.support.ranks import Ranks
from trainmon.analysis.report import analyse

pytestmark = pytest.mark.slow

OFFLOAD = {"zero_settings": {"offload_optimizer": {"device": "cpu"}}, "zero_force_ds_cpu_optimizer": False}


def on_the_cpu():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # else it builds a C++ extension
    deepspeed.get_accelerator().is_fp16_supported = lambda: True


@pytest.fixture(scope="module")
def two():
    with Ranks(2, on_the_cpu) as ranks:
        yield ranks


def zero(
    rank, stage, dtype="float32", given="engine", zero_settings=(), net=jobs.Net, adam=torch.optim.AdamW, **settings
):
    import deepspeed

    buckets = {"reduce_bucket_size": 200, "allgather_bucket_size": 200, "sub_group_size": 300}
    config = {
        "train_micro_batch_size_per_gpu": jobs.BATCH // 2 // jobs.MICRO_STEPS,
        "gradient_accumulation_steps": jobs.MICRO_STEPS,
        "gradient_clipping": jobs.CLIP,
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 10,
            **buckets,
            **dict(zero_settings),
        },
        "bf16": {"enabled": dtype == "bfloat16"},
        "fp16": {"enabled": dtype == "float16", "initial_scale_power": 8, "hysteresis": 1},
        **settings,
    }
    model = net()
    client = adam(jobs.groups_of(model), **jobs.ADAM)
    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=client, config=config)

    def train(step):
        losses = []
        for x, target in jobs.batches(step, rank, 2, getattr(torch, dtype)):
            losses.append(jobs.loss_of(engine(x), target))
            engine.backward(losses[-1])
            engine.step()
        return losses

    objects = {
        "engine": (engine, optimizer),
        "alone": (engine, None),
        "twice": (engine, engine),
        "client": (engine, client),
    }
    return Job(*objects.get(given, (model, optimizer)), train)


def check(ranks, build, covers, rtol, steps_idly_first=False):
    report = jobs.assert_harmless_and_quiet(ranks, build)
    assert report.rules >= {"rank_outlier", "straggler", "collective_mismatch"}
    reference = jobs.single_process(steps_idly_first=steps_idly_first)
    frame = jobs.assert_merges(reference, rtol)
    jobs.assert_local_rows(reference, covers, rtol)
    assert [scalar(frame, name)[0] for name in ("lr_0", "lr_1", "skipped")] == [0.01, 0.01, 0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("stage", range(4))
def test_zero(two, stage, dtype):
    covers = ALL_MICRO_STEPS if stage < 2 else LAST_MICRO_STEP
    build, rtol = partial(zero, stage=stage, dtype=dtype), 1e-4 if dtype == "float32" else 0.15
    # That optimizer makes its state by a step on zero gradients.
    check(two, build, covers, rtol, steps_idly_first=(stage, dtype) == (0, "bfloat16"))


@pytest.mark.parametrize(
    ("stage", "dtype", "settings"),
    [
        (1, "bfloat16", {"data_types": {"grad_accum_dtype": "fp32"}}),
        (2, "float32", {"zero_settings": {"round_robin_gradients": True, "overlap_comm": True}}),
        (2, "float32", OFFLOAD),
        (2, "float16", {}),
        (3, "float16", {}),
    ],
)
def test_other_settings(two, stage, dtype, settings):
    covers = ALL_MICRO_STEPS if stage < 2 else LAST_MICRO_STEP
    rtol = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.15}[dtype]
    check(two, partial(zero, stage=stage, dtype=dtype, **settings), covers, rtol)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_tied_and_frozen_parameters(two, stage):
    jobs.assert_harmless_and_quiet(two, partial(zero, stage=stage, net=jobs.Irregular))
    jobs.assert_merges(jobs.single_process(net=jobs.Irregular))


@pytest.mark.parametrize("given", ["alone", "twice", "client", "module"])
def test_whichever_of_its_objects_are_passed(two, given):
    two(jobs.run_job, partial(zero, stage=2, given=given), {"ops": jobs.ALL_OPS})
    jobs.assert_merges(jobs.single_process())


class ScalingAdam(torch.optim.AdamW):
    """Steps as DeepSpeedCPUAdam does, whose C++ is not built here: it scales each gradient as it reads it."""

    def grad_scale_supported(self):
        return True

    def step(self, closure=None, grad_scale=1.0):
        given = {one: one.grad for group in self.param_groups for one in group["params"] if one.grad is not None}
        for one, gradient in given.items():
            one.grad = gradient * grad_scale
        super().step()
        for one, gradient in given.items():
            one.grad = gradient


def with_cpu_adam(rank):
    job = zero(rank, 3, "float16", adam=ScalingAdam, zero_allow_untested_optimizer=True, **OFFLOAD)
    job.optimizer.deepspeed_adam_offload = True
    return job


def test_gradients_that_cpu_adam_unscales_and_clips_are_recorded_as_it_uses_them(two):
    two(jobs.run_job, with_cpu_adam, {"ops": ALL_OPS})
    jobs.assert_merges(jobs.single_process(), 0.15)


def with_late_copies(rank):
    """The offloaded gradients hold rubbish until DeepSpeed waits for their copies."""
    job = zero(rank, 2, **OFFLOAD)
    engine, wrapper, pending = job.model, job.optimizer, []
    step = engine.step

    def wait():
        while pending:
            torch.Tensor.copy_(*pending.pop())

    def step_before_the_copies_land():
        for master in wrapper.single_partition_of_fp32_groups if engine.is_gradient_accumulation_boundary() else ():
            pending.append((master.grad, master.grad.clone()))
            master.grad.fill_(7)
        step()

    wrapper._wait_for_offload_copies, engine.step = wait, step_before_the_copies_land
    return job


def test_offloaded_gradients_are_read_once_their_copies_have_landed(two):
    two(jobs.run_job, with_late_copies, {"ops": ALL_OPS})
    norms, expected = scalar(jobs.assert_merges(jobs.single_process()), "grad_norm"), jobs.single_process().norms
    assert {step: norms[step] for step in expected} == pytest.approx(expected, rel=1e-4)


def pass_what_was_given_to_deepspeed(rank):
    engine = zero(rank, 2).model
    with pytest.raises(trainmon.ConfigError, match="pass the engine"):
        trainmon.TrainerMon().set_monitor(engine.module, engine.basic_optimizer)


def test_a_model_without_its_engine_is_refused(two):
    two(pass_what_was_given_to_deepspeed)


@pytest.mark.parametrize("stage", [2, 3])
def test_an_overflow_is_a_skipped_step_with_all_its_rows_and_no_incident(two, stage):
    two(jobs.run_job, partial(zero, stage=stage, dtype="float16"), {"output_dir": OUTPUT}, NanAt(1, "backward"), 4)
    frame = trainmon.load(OUTPUT, merge=True)
    assert scalar(frame, "skipped") == {0: 0, 1: 0, 2: 1, 3: 0}
    assert scalar(frame, "loss_scale") == {0: 256, 1: 256, 2: 256, 3: 128}
    reduced = frame[frame.kind == "grad_reduced"].groupby("step")
    assert (reduced.size().nunique(), list(reduced.nans.sum() > 0)) == (1, [False, False, True, False])
    assert analyse(OUTPUT).incidents == []


@pytest.mark.parametrize("fault", ["forward", "backward"])
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_nan_is_traced_to_its_rank_and_layer(two, stage, fault):
    jobs.assert_traced(two, partial(zero, stage=stage), NanAt(1, fault), "blocks.0.act")


@pytest.mark.parametrize("block", [1, 2, 3])
def test_a_sentinel_step_names_the_block_whichever_rank_holds_its_gradients(two, block):
    jobs.assert_traced_to_the_block(two, partial(zero, stage=2), NanAt(0, "backward", block), f"blocks.{block}")


@pytest.mark.parametrize(("stage", "dtype", "stopped_at"), [(2, "bfloat16", (2, 1)), (3, "float16", None)])
def test_stop_comes_before_a_skip_unless_it_is_the_scalers(two, stage, dtype, stopped_at):
    found = two(jobs.run_to_the_stop, partial(zero, stage=stage, dtype=dtype), NanAt(1, "backward"))
    assert found == [(stopped_at, True)] * 2
