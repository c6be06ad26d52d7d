"""One small training job, in a single process as the reference and under any engine, and what must hold of it."""

import contextlib
import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist
from torch import nn

import trainmon
from tests.support import ALL_OPS, OUTPUT, rank_folders
from tests.support.depths import SPARSE, full_steps_at
from tests.support.harness import rows_by_key, scalar
from tests.support.models import Spoil, with_nan
from tests.support.reference import assert_statistics, statistics
from trainmon.analysis.report import analyse
from trainmon.config import DEFAULT_SOURCES
from trainmon.config.alerts import default_rules

STEPS, COMPARED_STEPS, MICRO_STEPS, BATCH, CLIP = 7, 3, 2, 16, 0.1
# A large eps keeps Adam from magnifying the rounding of a sum over ranks.
ADAM = {"lr": 1e-2, "eps": 1e-3}
# Ranks that share a core do straggle.
RULES = [
    {"rule_name": "straggler", "args": {"seconds": 3600}} if one.rule_name == "straggler" else one.rule_name
    for one in default_rules()
]
EVERYTHING = {"collect": [*DEFAULT_SOURCES, "collectives", "timing"], "ops": ALL_OPS, "alert": {"rules": RULES}}
MERGED_KINDS = ("param_origin", "param_updated", "grad_reduced", "exp_avg", "exp_avg_sq")
DEFAULT_KINDS = {*MERGED_KINDS, "batch", "actv", "actv_grad", "grad_unreduced", "update", "scalars"}


class Activation(nn.Module):
    fault = None

    def forward(self, x):
        y = nn.functional.gelu(Spoil.apply(x) if self.fault == "backward" else x)
        return with_nan(y) if self.fault == "forward" else y


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(8), nn.Linear(8, 14), Activation(), nn.Linear(14, 8)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Net(nn.Module):
    """Its head's sizes give uneven and empty shards."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Linear(5, 8)
        self.blocks = nn.ModuleDict({str(index): Block() for index in range(4)})
        self.head = nn.Sequential(nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 1))

    def forward(self, x):
        for part in (self.embed, *self.blocks.values(), self.head):
            x = x if part is None else part(x)
        return x

    def cut_to(self, stage, stages):
        self.embed, self.head = self.embed if stage == 0 else None, self.head if stage == stages - 1 else None
        self.blocks = nn.ModuleDict(
            {key: block for key, block in self.blocks.items() if int(key) * stages // 4 == stage}
        )
        return self


class Irregular(Net):
    """With a tied weight, frozen parameters, and a module that is called twice."""

    def __init__(self):
        super().__init__()
        first, second, norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8)
        second.weight = first.weight
        self.head = nn.Sequential(first, norm, second, norm, nn.Linear(8, 1))
        self.blocks["1"].up.requires_grad_(False)
        self.blocks["2"].requires_grad_(False)
        self.embed.bias.requires_grad_(False)


def trainable_in(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def groups_of(model):
    named = trainable_in(model)
    # Under ZeRO 3 and FSDP1 a parameter's own shape says nothing.
    is_weight = [name.endswith("weight") and "norm" not in name for name in named]
    return [
        {
            "params": [p for p, chosen in zip(named.values(), is_weight, strict=True) if chosen == side],
            "weight_decay": decay,
        }
        for side, decay in ((True, 0.1), (False, 0.0))
    ]


def batches(step, replica=0, replicas=1, dtype=torch.float32):
    """A replica's (input, target) for each micro step."""
    x = torch.randn(BATCH, 4, 5, generator=torch.Generator(torch.get_default_device()).manual_seed(step))
    pairs = (part.chunk(replicas)[replica].to(dtype) for part in x.chunk(MICRO_STEPS))
    return [(part, 1 + part.sum(-1, keepdim=True).tanh()) for part in pairs]


def loss_of(output, target):
    return (output.float() - target.float()).square().mean()


def clip_gradients(parameters):
    nn.utils.clip_grad_norm_(parameters, CLIP)


def halve_gradients(parameters):
    """Stands for clipping where torch's own cannot mix plain tensors, meshes or stages."""
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.mul_(0.5)


@dataclass
class Reference:
    """By (kind, name, step): whole tensors. By (step, replica): each micro step's gradients and output."""

    kept: dict = field(default_factory=dict)
    norms: dict = field(default_factory=dict)
    local: dict = field(default_factory=dict)


def single_process(replicas=2, clip=clip_gradients, has_groups=True, steps_idly_first=False, net=Net):
    model, found = net(), Reference()
    optimizer = torch.optim.AdamW(groups_of(model) if has_groups else model.parameters(), **ADAM)

    if steps_idly_first:
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()

    def keep(kind, step, of):
        named = dict(model.named_parameters()) if kind == "param_origin" else trainable_in(model)
        found.kept.update({(kind, name, step): of(p).detach().clone() for name, p in named.items()})

    for step in range(COMPARED_STEPS):
        for replica in range(replicas):
            for x, target in batches(step, replica, replicas):
                twin = copy.deepcopy(model)
                twin.zero_grad()
                (loss_of(output := twin(x), target) / MICRO_STEPS).backward()
                gradients = {name: parameter.grad for name, parameter in trainable_in(twin).items()}
                found.local.setdefault((step, replica), []).append((gradients, output.detach()))
        optimizer.zero_grad()
        for x, target in batches(step):
            (loss_of(model(x), target) / MICRO_STEPS).backward()
        found.norms[step] = statistics(torch.cat([p.grad.flatten() for p in trainable_in(model).values()]))["norm"]
        assert found.norms[step] > CLIP
        clip(model.parameters())
        keep("param_origin", step, lambda p: p)
        keep("grad_reduced", step, lambda p: p.grad)
        optimizer.step()
        keep("param_updated", step, lambda p: p)
        for kind in ("exp_avg", "exp_avg_sq"):
            keep(kind, step, lambda p, kind=kind: optimizer.state[p][kind])
    return found


@dataclass
class Job:
    """`train(step)` gives the losses; `model` and `optimizer` are what the monitor is given."""

    model: object
    optimizer: object
    train: Callable
    arguments: dict = field(default_factory=dict)

    def modules(self):
        return [
            module
            for root in (self.model if isinstance(self.model, list) else [self.model])
            for module in root.modules()
        ]

    def weights(self):
        found = (getattr(p, "ds_tensor", p) for module in self.modules() for p in module.parameters(recurse=False))
        return [getattr(p, "_local_tensor", p).detach().clone() for p in found]


def _collectives_so_far():
    """As the backend counts them. Gloo counts point-to-point calls too."""
    return sum(group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map)


def run_job(rank, build, config, before_step=None, steps=STEPS):
    """With `config` None there is no monitor. Gives what training ended with, and how many collectives it took."""
    job, losses = build(rank), []
    before = _collectives_so_far()
    monitor = config and trainmon.TrainerMon(config).set_monitor(job.model, job.optimizer, **job.arguments)
    with monitor or contextlib.nullcontext():
        for step in range(steps):
            if before_step is not None:
                before_step(rank, step, job)
            losses += job.train(step)
    tensors = [*losses, *job.weights(), torch.get_rng_state()]
    return [
        tensor.detach().contiguous().flatten().view(torch.uint8) for tensor in tensors
    ], _collectives_so_far() - before


def run_under_a_budget(rank, build):
    with full_steps_at({0, 4, 2 * rank}):
        return run_job(rank, build, {**EVERYTHING, **SPARSE, "output_dir": "budget"})


def assert_true_under_a_budget(ranks, build, plain):
    """The ranks choose different depths. Each gradient's row, and the merged norm, is as in a run of full steps."""
    for (tensors, count), (monitored, monitored_count) in zip(plain, ranks(run_under_a_budget, build), strict=True):
        assert all(torch.equal(*pair) for pair in zip(tensors, monitored, strict=True))
        assert count == monitored_count
    assert analyse("budget").incidents == []
    norms = [scalar(trainmon.load(output, merge=True), "grad_norm") for output in ("budget", OUTPUT)]
    assert norms[0] == pytest.approx(norms[1])
    sparse, whole = (
        trainmon.load(output, kinds=["grad_unreduced", "grad_reduced"])
        .set_index(["rank", "step", "kind", "vpp_stage", "name"])
        .norm
        for output in ("budget", OUTPUT)
    )
    assert sparse.to_dict() == whole[sparse.index].to_dict()
    assert {key[:2] for key in sparse.index} == {key[:2] for key in whole.index}
    sparse, whole = (
        trainmon.load(output, kinds="actv", names=[".input", ".output"]).groupby(["rank", "step", "name"]).numel.sum()
        for output in ("budget", OUTPUT)
    )
    assert sparse.to_dict() == whole.to_dict()
    sparse, whole = (
        trainmon.load(output, kinds="update", merge=True).set_index(["step", "pp_stage", "vpp_stage", "name"]).norm
        for output in ("budget", OUTPUT)
    )
    assert sparse.to_dict() == whole[sparse.index].to_dict()


def assert_harmless_and_quiet(ranks, build, not_observed=(), least_collectives=1):
    """Leaves the output of a run with every source on."""
    plain = ranks(run_job, build, None)
    for config in ({**EVERYTHING, "module_ranks": [1], "output_dir": "one", "step_interval": 2}, EVERYTHING):
        for (tensors, count), (monitored, monitored_count) in zip(plain, ranks(run_job, build, config), strict=True):
            assert all(torch.equal(*pair) for pair in zip(tensors, monitored, strict=True))
            assert count == monitored_count >= least_collectives
    assert_true_under_a_budget(ranks, build, plain)
    assert set(trainmon.load("one", kinds="grad_unreduced").step) == set(range(0, STEPS, 2))
    report, frame = analyse(OUTPUT), trainmon.load(OUTPUT)
    assert (report.incidents, report.notes) == ([], [])
    assert sorted(entry["name"] for entry in report.not_observed) == sorted(not_observed)
    for _, rows in frame.groupby(["rank", "step"]):
        # A later stage of a pipeline gets no batch of its own.
        assert set(rows.kind) >= {*DEFAULT_KINDS, "collectives", "timing"} - {"batch"}
    assert set(frame[(frame.kind == "batch") & (frame["rank"] == 0)].step) == set(range(STEPS))
    assert (frame["rank"].nunique(), frame.step.nunique()) == (ranks.world_size, STEPS)
    return report


def assert_close(row, tensor, key, rtol):
    """In 16-bit the size of a tensor is what can be compared, and one of a few elements hardly that."""
    if rtol < 1e-2:
        expected = statistics(tensor)
        for op in ("min", "max", "mean", "norm", "std", "rms", "absmax"):
            assert row[op] == pytest.approx(expected[op], rel=rtol, abs=rtol * expected["rms"]), (op, key)
    assert_statistics({op: row[op] for op in ("nans", "infs", "numel")}, tensor, key)
    assert row["norm"] == pytest.approx(statistics(tensor)["norm"], rel=rtol if tensor.numel() > 1 else 4 * rtol), key


def assert_merges(reference, rtol=1e-4, partial=lambda name: False, rename=lambda name, stage: name):
    frame = trainmon.load(OUTPUT, merge=True, steps=range(COMPARED_STEPS))
    stages = frame.pp_stage + (frame.pp_stage.max() + 1) * frame.vpp_stage
    frame["name"] = list(map(rename, frame.name, stages))
    merged = frame[frame.kind.isin(MERGED_KINDS)]
    assert sorted(zip(merged.kind, merged.name, merged.step, strict=True)) == sorted(reference.kept)
    for row in merged.to_dict("records"):
        tensor = reference.kept[key := (row["kind"], row["name"], row["step"])]
        assert row["shape"] == str(list(tensor.shape)), key
        assert row["partial"] == (row["kind"] == "grad_reduced" and partial(row["name"])), key
        if row["partial"]:
            assert row["mean"] == pytest.approx(float(tensor.mean()), abs=rtol * float(tensor.norm())), key
            assert row["norm"] != row["norm"]
        else:
            assert_close(row, tensor, key, rtol)
    assert set(frame[frame.kind == "update"].name) == set(merged[merged.kind == "param_updated"].name)
    has_partial = any(map(partial, merged.name))
    assert scalar(frame, "grad_norm") == pytest.approx({} if has_partial else reference.norms, rel=rtol)
    return frame


def assert_local_rows(reference, covers, rtol=1e-4, factor=1):
    """For data-parallel ranks. `covers` is which micro steps the step's last reduction is handed."""
    frame = trainmon.load(OUTPUT, kinds=["grad_unreduced", "actv"])
    for (step, rank), micro_steps in reference.local.items():
        rows = rows_by_key(frame[frame["rank"] == rank])
        for name in micro_steps[0][0]:
            handed = factor * sum(gradients[name] for gradients, _ in micro_steps[covers])
            assert_close(rows["grad_unreduced", name, step, None, None], handed, (name, step, rank), rtol)
        for micro_step, (_, output) in enumerate(micro_steps):
            assert_close(rows["actv", ".output", step, micro_step, 0], output, (step, rank), rtol)
    facts = json.loads((rank_folders()[0] / "run.json").read_text())
    assert (facts["grad_unreduced_covers"] == "all micro steps") == (covers == ALL_MICRO_STEPS)


ALL_MICRO_STEPS, LAST_MICRO_STEP = slice(None), slice(-1, None)


@dataclass
class NanAt:
    """A `before_step` that has one rank's first faulty activation, or its last, make a NaN at step 2."""

    rank: int
    fault: str
    index: int = 0

    def __call__(self, rank, step, job):
        if rank == self.rank:
            [one for one in job.modules() if isinstance(one, Activation)][self.index].fault = (
                self.fault if step == 2 else None
            )


def run_at_sentinel_depth(rank, build, fault):
    with full_steps_at({0}):
        run_job(rank, build, {**SPARSE, "output_dir": "budget"}, fault, 4)


def assert_traced_to_the_block(ranks, build, fault, block):
    """The rank is known unless the first bad tensor that the step has read is a sum over the ranks."""
    ranks(run_at_sentinel_depth, build, fault)
    for rescan in (False, True):
        (incident,) = analyse("budget", rescan=rescan).incidents
        assert (incident.rule, incident.step, incident.module) == ("non_finite", 2, block)
        assert f"the {fault.fault} of {block}" in incident.message
        assert incident.micro_step is None or incident.kind != "grad_unclipped"
        assert ("Any rank may have made it" in incident.message) == (incident.kind == "grad_unclipped")
        assert incident.rank == fault.rank or incident.kind == "grad_unclipped" or "ranks at once" in incident.message


def assert_traced(ranks, build, fault, module):
    assert_traced_to_the_block(ranks, build, fault, module.rpartition(".")[0])
    ranks(run_job, build, {"output_dir": OUTPUT}, fault, 4)
    for rescan in (False, True):
        (incident,) = analyse(OUTPUT, rescan=rescan).incidents
        assert (incident.rule, incident.step, incident.rank, incident.module) == ("non_finite", 2, fault.rank, module)
        assert incident.kind == ("actv" if fault.fault == "forward" else "actv_grad")
        assert not incident.candidates
    return incident


def run_to_the_stop(rank, build, fault):
    """Gives the step and rank that the error names, if there is one, and whether the weights are whole."""
    job, found = build(rank), None
    config = {"alert": {"action": ["capture", "stop"]}}
    with trainmon.TrainerMon(config).set_monitor(job.model, job.optimizer):
        try:
            for step in range(4):
                fault(rank, step, job)
                job.train(step)
        except trainmon.TrainingAnomaly as stopped:
            assert torch.load(stopped.bundle, weights_only=True)["step"] == stopped.incident.step
            found = stopped.incident.step, stopped.incident.rank
    return found, all(weight.isfinite().all() for weight in job.weights())
