"""The job of `jobs.py` under torch's own engines. Each function takes the rank, and gives a `Job`."""

import contextlib
from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.nn.parallel import DistributedDataParallel

from tests.support.jobs import (
    ADAM,
    CLIP,
    MICRO_STEPS,
    Block,
    Job,
    Net,
    batches,
    clip_gradients,
    groups_of,
    halve_gradients,
    loss_of,
)


@cache
def mesh_of(**sizes):
    return init_device_mesh(torch.get_default_device().type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _job(model, optimizer, replica, replicas, clip, no_sync=None, scaler=None):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)

    def train(step):
        optimizer.zero_grad()
        losses = []
        for micro_step, (x, target) in enumerate(batches(step, replica, replicas)):
            with no_sync() if no_sync and micro_step < MICRO_STEPS - 1 else contextlib.nullcontext():
                losses.append(loss_of(model(x), target) / MICRO_STEPS)
                scaler.scale(losses[-1]).backward()
        scaler.unscale_(optimizer)
        clip()
        scaler.step(optimizer)
        scaler.update()
        return losses

    return Job(model, optimizer, train)


def _clipping(model):
    return lambda: clip_gradients(model.parameters())


def _halving(model):
    return lambda: halve_gradients(model.parameters())


def ddp(rank, shares_state=False, net=Net, has_hook=False):
    model = DistributedDataParallel(net(), gradient_as_bucket_view=has_hook)
    if has_hook:
        model.register_comm_hook(None, allreduce_hook)
    if shares_state:
        optimizer = ZeroRedundancyOptimizer(groups_of(model), torch.optim.AdamW, **ADAM)
    else:
        optimizer = torch.optim.AdamW(groups_of(model), **ADAM)
    return _job(model, optimizer, rank, dist.get_world_size(), _clipping(model), model.no_sync)


def _fully_sharded(model, mesh, **arguments):
    for module in (*model.blocks.values(), model):
        fsdp.fully_shard(module, mesh=mesh, **arguments)
    return model


def fsdp2(rank, defers=False, dtype=None, is_hybrid=False, change_block=None, net=Net):
    model = net()
    for block in model.blocks.values() if change_block else ():
        change_block(block)
    mesh = mesh_of(replicas=2, shards=2) if is_hybrid else mesh_of(shards=dist.get_world_size())
    _fully_sharded(model, mesh, mp_policy=fsdp.MixedPrecisionPolicy(dtype, dtype and torch.float32))

    @contextlib.contextmanager
    def no_sync():
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    optimizer = torch.optim.AdamW(groups_of(model), **ADAM)
    return _job(model, optimizer, rank, dist.get_world_size(), _clipping(model), no_sync if defers else None)


def fsdp1(rank, use_orig_params, defers=False, strategy="FULL_SHARD", dtype=None, net=Net, scales=False):
    model = fsdp.FullyShardedDataParallel(
        net(),
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        device_id=torch.get_default_device(),
        use_orig_params=use_orig_params,
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        mixed_precision=fsdp.MixedPrecision(dtype),
    )
    optimizer = torch.optim.AdamW(groups_of(model) if use_orig_params else model.parameters(), **ADAM)
    no_sync, scaler = model.no_sync if defers else None, ShardedGradScaler("cpu", 256.0) if scales else None
    return _job(model, optimizer, rank, 2, lambda: model.clip_grad_norm_(CLIP), no_sync, scaler)


def _split_blocks(model, mesh, splits_sequence=False):
    for block in model.blocks.values():
        up = parallel.ColwiseParallel(input_layouts=Shard(1) if splits_sequence else None)
        parallel.parallelize_module(block, mesh, {"up": up, "down": parallel.RowwiseParallel()})
        if splits_sequence:
            scatter = parallel.PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1))
            for style in (scatter, parallel.SequenceParallel()):
                parallel.parallelize_module(block, mesh, {"norm": style})
    return model


def tensor_parallel(rank, splits_sequence=False, change_block=None):
    model = _split_blocks(Net(), mesh_of(tp=2), splits_sequence)
    for block in model.blocks.values() if change_block else ():
        change_block(block)
    # A GPU's default, `foreach`, cannot mix plain tensors with DTensors.
    return _job(model, torch.optim.AdamW(groups_of(model), foreach=False, **ADAM), 0, 1, _halving(model))


def fsdp2_and_tensor_parallel(rank):
    mesh = mesh_of(dp=2, tp=2)
    model = _fully_sharded(_split_blocks(Net(), mesh["tp"]), mesh["dp"])
    return _job(model, torch.optim.AdamW(groups_of(model), **ADAM), rank // 2, 2, _halving(model))


def pipeline(rank, schedule, data_parallel=None, renames=False, scales=False, clip=halve_gradients):
    mesh = mesh_of(pp=2, dp=dist.get_world_size() // 2)
    (place, replica), replicas = mesh.get_coordinate(), mesh["dp"].size()
    count = 4 if "Interleaved" in schedule else 2
    modules = [Net().cut_to(stage, count) for stage in range(place, count, 2)]
    for module in modules if renames else ():
        module.blocks = nn.ModuleDict({str(index): block for index, block in enumerate(module.blocks.values())})
    if data_parallel == "ddp":
        # That keeps DDP from rebuilding its buckets, which fails after the pass that infers shapes.
        settings = {"process_group": mesh.get_group("dp"), "find_unused_parameters": True}
        modules = [DistributedDataParallel(module, **settings) for module in modules]
    elif data_parallel:
        modules = [_fully_sharded(module, mesh["dp"]) for module in modules]
    device = torch.get_default_device()
    stages = [
        pipelining.PipelineStage(module, place + 2 * index, count, device, group=mesh.get_group("pp"))
        for index, module in enumerate(modules)
    ]
    scaler = torch.amp.GradScaler("cpu", 256.0, enabled=scales)
    runner = getattr(pipelining, schedule)(
        stages if count > 2 else stages[0], MICRO_STEPS, lambda *pair: scaler.scale(loss_of(*pair))
    )
    everything = nn.ModuleList(modules)
    optimizer = torch.optim.AdamW(groups_of(everything), **ADAM)

    def train(step):
        optimizer.zero_grad()
        x, target = map(torch.cat, zip(*batches(step, replica, replicas), strict=True))
        losses = []
        scaler.scale(torch.ones(()))  # A stage without a loss must still make its scaler's scale.
        runner.step(x) if place == 0 else runner.step(target=target, losses=losses)
        clip(everything.parameters())
        scaler.step(optimizer)
        scaler.update()
        return losses

    return Job(modules if count > 2 else modules[0], optimizer, train)
