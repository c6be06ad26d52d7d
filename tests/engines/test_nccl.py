"""The engines on two real NCCL ranks, which share one GPU. Those that are not torch's own may be absent."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch

from tests.engines import test_deepspeed, test_megatron, test_torch_engines
from tests.support import jobs
from tests.support import torch_engines as engines
from tests.support.jobs import NanAt
from tests.support.ranks import Ranks

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("on_gpu")]

PIPELINE = partial(engines.pipeline, schedule="Schedule1F1B")


@pytest.fixture(scope="module")
def two():
    with Ranks(2, backend="nccl") as ranks:
        yield ranks


@pytest.mark.parametrize("engine", ["DDP", "DDP, a hook", "FSDP2", "FSDP1"])
def test_data_parallel(two, engine):
    build, covers = test_torch_engines.DATA_PARALLEL[engine]
    jobs.assert_harmless_and_quiet(two, build)
    jobs.assert_merges(reference := jobs.single_process())
    jobs.assert_local_rows(reference, covers)


@pytest.mark.parametrize(("build", "least_collectives"), [(engines.tensor_parallel, 1), (PIPELINE, 0)])
def test_a_model_that_is_split(two, build, least_collectives):
    jobs.assert_harmless_and_quiet(two, build, least_collectives=least_collectives)
    jobs.assert_merges(jobs.single_process(replicas=1, clip=jobs.halve_gradients))


@pytest.mark.parametrize("fault", ["forward", "backward"])
@pytest.mark.parametrize(("build", "rank"), [(engines.ddp, 1), (engines.fsdp2, 1), (PIPELINE, 0)])
def test_a_nan_is_traced_to_its_rank_and_layer(two, build, rank, fault):
    jobs.assert_traced(two, build, NanAt(rank, fault), "blocks.0.act")


def test_stop_ends_both_ranks_with_whole_weights(two):
    assert two(jobs.run_to_the_stop, engines.fsdp2, NanAt(1, "forward")) == [((2, 1), True)] * 2


@pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed")
@pytest.mark.parametrize(
    ("stage", "dtype", "settings"),
    [
        (2, "float32", {"zero_settings": {"overlap_comm": True}}),
        (2, "float32", test_deepspeed.OFFLOAD),
        (3, "float16", {}),
    ],
)
def test_zero(two, stage, dtype, settings):
    test_deepspeed.test_other_settings(two, stage, dtype, settings)


@pytest.mark.skipif(not find_spec("megatron"), reason="megatron-core is not installed")
@pytest.mark.parametrize(("dtype", "overlaps"), [(torch.float32, True), (torch.bfloat16, False)])
def test_megatrons_distributed_optimizer(two, dtype, overlaps):
    test_megatron.test_its_optimizers(two, dtype, True, overlaps)
