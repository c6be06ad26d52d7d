"""megatron-core on real gloo ranks. Only the ranks import it."""

import contextlib
import functools
import re
from functools import partial

import pytest
import torch

import trainmon
from tests.support import OUTPUT, jobs
from tests.support.harness import scalar
from tests.support.jobs import ALL_MICRO_STEPS, Job, NanAt
from tests.support.models import with_nan
from tests.support.ranks import Ranks, on_ranks
from trainmon.analysis.report import analyse
from trainmon.engines.discovery import Census

pytestmark = pytest.mark.slow
LAYERS = 4
EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"


def on_the_cpu():
    """Megatron names CUDA wherever it means the device, so those few calls of torch's are pointed at the CPU."""

    def on_cpu(make):
        return lambda *args, **kwargs: make(*args, **{**kwargs, **({"device": "cpu"} if "device" in kwargs else {})})

    def cuda_type(tensor, *args, type_of=torch.Tensor.type, **kwargs):
        return type_of(tensor, *args, **kwargs) if args or kwargs else type_of(tensor).replace("torch.", "torch.cuda.")

    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = None  # it leaves this undefined without Transformer Engine
    torch.cuda.current_device = lambda: torch.device("cpu")
    torch.tensor, torch.zeros, torch.Tensor.type = on_cpu(torch.tensor), on_cpu(torch.zeros), cuda_type
    torch.cuda.get_rng_state = random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    torch.cuda.set_rng_state = random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.Tensor.cuda = lambda tensor: tensor


@pytest.fixture(scope="module")
def two():
    with Ranks(2, on_the_cpu) as ranks:
        yield ranks


@functools.lru_cache(maxsize=1)
def lay_out(tp, pp, chunks=None, ep=1):
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp, chunks, expert_model_parallel_size=ep)


def wrapped(config, models, dtype, is_distributed, overlaps=False):
    from megatron.core import distributed, optimizer
    from megatron.core.transformer.module import Float16Module

    settings = distributed.DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=is_distributed,
        overlap_grad_reduce=overlaps,
        overlap_param_gather=overlaps and is_distributed,
        bucket_size=300,
    )
    models = models if dtype is torch.float32 else [Float16Module(config, model) for model in models]
    models = [distributed.DistributedDataParallel(config, settings, model) for model in models]
    precision = {"bf16": dtype is torch.bfloat16, "fp16": dtype is torch.float16, "params_dtype": dtype}
    adam = optimizer.OptimizerConfig(
        lr=jobs.ADAM["lr"],
        adam_eps=jobs.ADAM["eps"],
        weight_decay=0.01,
        clip_grad=jobs.CLIP,
        use_distributed_optimizer=is_distributed,
        overlap_param_gather=settings.overlap_param_gather,
        initial_loss_scale=256,
        hysteresis=1,
        **precision,
    )
    return models, optimizer.get_megatron_optimizer(adam, models)


def transformer_config(dtype, **settings):
    from megatron.core.transformer import TransformerConfig

    precision = {"bf16": dtype is torch.bfloat16, "fp16": dtype is torch.float16, "params_dtype": dtype}
    sizes = {
        "num_layers": LAYERS,
        "hidden_size": 16,
        "num_attention_heads": 4,
        "hidden_dropout": 0,
        "attention_dropout": 0,
    }
    return TransformerConfig(
        use_cpu_initialization=True, batch_p2p_sync=False, pipeline_dtype=dtype, **precision, **sizes, **settings
    )


def small(rank, dtype=torch.float32, is_distributed=False, overlaps=False):
    lay_out(1, 1)
    (model,), optimizer = wrapped(transformer_config(dtype), [jobs.Net()], dtype, is_distributed, overlaps)

    def train(step):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        losses = []
        for micro_step, (x, target) in enumerate(jobs.batches(step, rank, 2)):
            with model.no_sync() if micro_step < jobs.MICRO_STEPS - 1 else contextlib.nullcontext():
                losses.append(jobs.loss_of(model(x), target) / jobs.MICRO_STEPS)
                optimizer.scale_loss(losses[-1]).backward()
        model.finish_grad_sync()
        optimizer.step()
        return losses

    return Job(model, optimizer, train)


@pytest.mark.parametrize(
    ("dtype", "is_distributed", "overlaps"),
    [
        (torch.float32, False, False),
        (torch.float32, False, True),
        (torch.float32, True, False),
        (torch.float32, True, True),
        (torch.bfloat16, False, False),
        (torch.bfloat16, True, False),
        (torch.float16, False, False),
        (torch.float16, True, False),
    ],
)
def test_its_optimizers(two, dtype, is_distributed, overlaps):
    report = jobs.assert_harmless_and_quiet(
        two, partial(small, dtype=dtype, is_distributed=is_distributed, overlaps=overlaps)
    )
    assert report.rules >= {"replica_mismatch", "rank_outlier", "collective_mismatch"}
    reference, rtol = (
        jobs.single_process(has_groups=False),
        {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.15}[dtype],
    )
    jobs.assert_merges(reference, rtol)
    jobs.assert_local_rows(reference, ALL_MICRO_STEPS, rtol)


def test_an_overflow_is_a_skipped_step_and_no_incident(two):
    two(
        jobs.run_job,
        partial(small, dtype=torch.float16, is_distributed=True),
        {"output_dir": OUTPUT},
        NanAt(1, "backward"),
        4,
    )
    frame = trainmon.load(OUTPUT, merge=True)
    assert scalar(frame, "skipped") == {0: 0, 1: 0, 2: 1, 3: 0}
    assert scalar(frame, "loss_scale") == {0: 256, 1: 256, 2: 256, 3: 128}
    assert frame[frame.kind == "grad_reduced"].groupby("step").size().nunique() == 1
    assert analyse(OUTPUT).incidents == []


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_nan_is_traced_to_its_rank_and_layer(two, fault):
    jobs.assert_traced(two, partial(small, is_distributed=True), NanAt(1, fault), "blocks.0.act")


def test_stop_comes_before_the_distributed_optimizer(two):
    assert two(jobs.run_to_the_stop, partial(small, is_distributed=True), NanAt(1, "forward")) == [((2, 1), True)] * 2


def global_name(name, stage, stages):
    """Each stage counts its layers from 0."""
    return re.sub(r"(?<=layers\.)\d", lambda layer: str(int(layer[0]) + stage * LAYERS // stages), name)


def gpt_stage(config, stage, stages, chunk, is_tied):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    ends = {"pre_process": stage == 0, "post_process": stage == stages - 1}
    spec = get_gpt_layer_local_spec(config.num_moe_experts)
    model = GPTModel(config, spec, 32, 6, share_embeddings_and_output_weights=is_tied, vp_stage=chunk, **ends)
    tp, tp_rank = config.tensor_model_parallel_size, parallel_state.get_tensor_model_parallel_rank()
    for name, parameter in model.named_parameters():
        # The same weights however the model is laid out.
        name = EMBEDDING if is_tied and name == HEAD else global_name(name, stage, stages)
        splits, axis = (tp, parameter.partition_dim) if getattr(parameter, "tensor_model_parallel", False) else (1, 0)
        shape = [size * (splits if index == axis else 1) for index, size in enumerate(parameter.shape)]
        generator = torch.Generator().manual_seed(sum(name.encode()))
        values = 0.2 * torch.randn(shape, generator=generator) + ("norm.weight" in name)
        parameter.data.copy_(values.chunk(splits, axis)[tp_rank % splits])
    return model


def gpt(rank, tp=1, pp=1, chunks=None, ep=1, experts=None, is_distributed=False, is_tied=False):
    from megatron.core import parallel_state
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    lay_out(tp, pp, chunks, ep)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
    if experts:
        sizes.update(num_moe_experts=experts, expert_model_parallel_size=ep, add_bias_linear=False)
    config = transformer_config(
        torch.float32, virtual_pipeline_model_parallel_size=chunks, batch_p2p_comm=not chunks, **sizes
    )
    config.finalize_model_grads_func = finalize_model_grads
    place = parallel_state.get_pipeline_model_parallel_rank()
    stages = [
        gpt_stage(config, place + pp * chunk, pp * (chunks or 1), chunks and chunk, is_tied)
        for chunk in range(chunks or 1)
    ]
    models, optimizer = wrapped(config, stages, torch.float32, is_distributed)
    replica, replicas = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    mask = torch.ones(1, 1, 6, 6).triu(1).bool()

    def forward(batches, chunk):
        tokens = next(batches)
        output = chunk(tokens[:, :-1], torch.arange(6).expand(len(tokens), 6), mask, labels=tokens[:, 1:])
        return output, lambda losses: (losses.mean(), {"loss": losses.mean().detach()})

    def train(step):
        for model in models:
            model.zero_grad_buffer()
        optimizer.zero_grad()
        tokens = torch.randint(32, (jobs.MICRO_STEPS, 8, 7), generator=torch.Generator().manual_seed(step))
        results = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(tokens.chunk(replicas, 1)[replica]) for _ in models],
            model=models,
            num_microbatches=jobs.MICRO_STEPS,
            seq_length=6,
            micro_batch_size=8 // replicas,
        )
        _, norm, _ = optimizer.step()
        return [*(result["loss"] for result in results), torch.as_tensor(norm)]

    return Job(models, optimizer, train)


def keep_whole_tensors(rank, is_tied=False):
    on_the_cpu()
    job, found = gpt(rank, is_tied=is_tied), jobs.Reference()
    named, inner = dict(job.model[0].module.named_parameters()), job.optimizer.chained_optimizers[0].optimizer
    for step in range(jobs.COMPARED_STEPS):
        found.kept.update({("param_origin", name, step): p.detach().clone() for name, p in named.items()})
        found.norms[step] = float(job.train(step)[-1])
        for name, p in named.items():
            tensors = {"param_updated": p, "grad_reduced": p.grad, **inner.state[p]}
            found.kept.update({(kind, name, step): tensors[kind].detach().clone() for kind in jobs.MERGED_KINDS[1:]})
    return found


@pytest.fixture(scope="module")
def gpt_in_one_process():
    return on_ranks(keep_whole_tensors, world_size=1)[0]


@pytest.mark.parametrize("layout", [{"is_distributed": True}, {"tp": 2}, {"pp": 2}, {"pp": 2, "chunks": 2}], ids=str)
def test_a_gpt(two, gpt_in_one_process, layout):
    jobs.assert_harmless_and_quiet(two, partial(gpt, **layout))
    stages = layout.get("pp", 1) * layout.get("chunks", 1)
    jobs.assert_merges(gpt_in_one_process, 1e-3, rename=partial(global_name, stages=stages))


def test_an_embedding_that_two_stages_share_counts_once_in_the_norm(two):
    jobs.assert_harmless_and_quiet(two, partial(gpt, pp=2, is_tied=True))
    (reference,) = on_ranks(keep_whole_tensors, True, world_size=1)
    frame = trainmon.load(OUTPUT, merge=True, steps=range(jobs.COMPARED_STEPS))
    assert scalar(frame, "grad_norm") == pytest.approx(reference.norms, rel=1e-3)
    rows = frame[(frame.kind == "grad_reduced") & frame.name.isin([EMBEDDING, HEAD]) & (frame.step == 1)]
    assert list(rows.norm) == pytest.approx([float(reference.kept["grad_reduced", EMBEDDING, 1].norm())] * 2, rel=1e-3)


def test_a_gpt_under_tensor_and_data_parallelism(gpt_in_one_process):
    with Ranks(4, on_the_cpu) as four:
        jobs.assert_harmless_and_quiet(four, partial(gpt, tp=2, is_distributed=True))
    jobs.assert_merges(gpt_in_one_process, 1e-3)


@pytest.mark.parametrize("is_distributed", [False, True])
def test_experts_of_one_name_stay_each_ranks_own(two, is_distributed):
    jobs.assert_harmless_and_quiet(two, partial(gpt, ep=2, experts=4, is_distributed=is_distributed), ["grad_norm"])
    frame = trainmon.load(OUTPUT, merge=True, steps=1, kinds="grad_reduced")
    ranks = frame.groupby("name")["rank"].agg(list)
    assert ranks["decoder.layers.0.mlp.router.weight"] == [0]
    assert ranks["decoder.layers.0.mlp.experts.local_experts.1.linear_fc1.weight"] == [0, 1]


def nan_in_the_attention(rank, step, job):
    if (rank, step) == (1, 2):
        attention = job.model[0].module.decoder.layers[0].self_attention
        attention.register_forward_hook(lambda _, __, output: (with_nan(output[0]), *output[1:]))


def test_a_nan_in_a_stage_of_one_layer_is_not_blamed_on_an_expert(two):
    build = partial(gpt, pp=2, chunks=2, experts=4)
    two(jobs.run_at_sentinel_depth, build, nan_in_the_attention)
    (incident,) = analyse("budget").incidents
    assert (incident.rank, incident.vpp_stage, incident.module) == (1, 0, "decoder.layers.0")
    assert not trainmon.load("budget", kinds="actv", steps=1).name.str.contains("experts").any()


def is_found_unaided(rank):
    job = gpt(rank, pp=2, chunks=2, is_distributed=True)
    found = Census().training([], None)
    return (found.model, found.optimizer) == (job.model, [job.optimizer])


def test_trainmon_run_finds_the_virtual_stages_in_order_and_the_outermost_optimizer():
    with Ranks(2, on_the_cpu) as ranks:  # Other tests leave their models behind.
        assert ranks(is_found_unaided) == [True, True]
