"""Two real gloo processes under DistributedDataParallel."""

import contextlib
import json
import math
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import trainmon
from tests.support import ALL_OPS, OUTPUT, rank_folders, reference
from tests.support.harness import rows_by_key, scalar
from tests.support.loops import Apply
from tests.support.models import mixer_net, mlp, train_step, train_with_own_masters, with_nan
from tests.support.ranks import on_ranks
from trainmon import TrainerMon
from trainmon.analysis.report import analyse
from trainmon.stats.table import StatTable

pytestmark = pytest.mark.slow


def accumulate(rank, no_sync, bucket_view, give_wrapper):
    """Per monitored or not: the final weights. Per step: the local gradients of each micro step, from a twin."""
    finals, local = [], []
    for is_monitored in (False, True):
        torch.manual_seed(0)
        model, twin = mlp(), mlp()
        ddp = DistributedDataParallel(model, gradient_as_bucket_view=bucket_view)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        monitor = TrainerMon({"ops": ALL_OPS})
        if is_monitored:
            monitor.set_monitor(ddp if give_wrapper else model, optimizer)
        torch.manual_seed(1 + rank)
        local.clear()
        for _ in range(3):
            optimizer.zero_grad()
            twin.load_state_dict(model.state_dict())
            local.append([])
            for micro_step, x in enumerate(torch.randn(2, 5, 4)):
                with ddp.no_sync() if no_sync and micro_step == 0 else contextlib.nullcontext():
                    ddp(x).square().mean().backward()
                names, weights = zip(*twin.named_parameters(), strict=True)
                local[-1].append(dict(zip(names, torch.autograd.grad(twin(x).square().mean(), weights), strict=True)))
            optimizer.step()
        monitor.close()
        finals.append(torch.nn.utils.parameters_to_vector(model.parameters()).detach())
    return finals, local


@pytest.mark.parametrize(
    ("no_sync", "bucket_view", "give_wrapper"),
    [(False, False, True), (True, False, True), (False, True, True), (True, True, True), (True, True, False)],
)
def test_unreduced_gradients_differ_by_rank_and_reduced_ones_are_their_mean(no_sync, bucket_view, give_wrapper):
    results = on_ranks(accumulate, no_sync, bucket_view, give_wrapper)
    frame = trainmon.load(OUTPUT)
    rows = [rows_by_key(frame[frame["rank"] == rank]) for rank in (0, 1)]
    for step in range(3):
        squares = 0
        for name in ("fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"):
            first, last = ([local[step][micro_step][name] for _, local in results] for micro_step in (0, 1))
            unreduced = [(first[rank] if no_sync else sum(first) / 2) + last[rank] for rank in (0, 1)]
            for rank in (0, 1):
                reference.assert_statistics(rows[rank]["grad_unreduced", name, step, None, None], unreduced[rank])
                reference.assert_statistics(rows[rank]["grad_reduced", name, step, None, None], sum(unreduced) / 2)
            assert not torch.allclose(*unreduced, rtol=1e-3)
            squares += (sum(unreduced) / 2).square().sum().item()
        for rank in (0, 1):
            assert scalar(frame[frame["rank"] == rank], "grad_norm")[step] == pytest.approx(squares**0.5, rel=1e-5)
    assert all(torch.equal(*finals) for finals, _ in results)

    assert not frame.name.str.contains("module").any()
    assert len({folder.name.replace("rank1", "rank0") for folder in rank_folders()}) == 1
    facts = json.loads((rank_folders()[0] / "run.json").read_text())
    assert (facts["grad_unreduced_covers"] == "all micro steps") == no_sync
    assert (facts["sharding"], facts["topology"]["world_size"]) == ({"*": "replicated"}, 2)


def compiled(rank, backend):
    torch.manual_seed(0)
    sizes = {"first": (4, 600), "second": (600, 600), "third": (600, 600), "last": (600, 2)}
    model = torch.nn.Sequential(OrderedDict((name, torch.nn.Linear(*size)) for name, size in sizes.items()))
    ddp = torch.compile(DistributedDataParallel(model, bucket_cap_mb=1), backend=backend)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with TrainerMon().set_monitor(ddp, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            (ddp(torch.ones(3, 4)).sum() * (1 + rank)).backward()
            optimizer.step()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_ddp_split_into_buckets(backend):
    on_ranks(compiled, backend)
    for rank in (0, 1):
        rows = rows_by_key(trainmon.load(OUTPUT, ranks=rank))
        assert rows["actv_grad", "last.output", 2, 0, 0]["mean"] == 1 + rank
        assert rows["grad_unreduced", "last.bias", 2, None, None]["mean"] == 3 * (1 + rank)
        assert rows["grad_reduced", "last.bias", 2, None, None]["mean"] == 4.5
        assert [sum(key[::2][:2] == (kind, 2) for key in rows) for kind in ("actv", "actv_grad")] == [10, 8]


def gan_step(rank):
    generator, critic = (DistributedDataParallel(torch.nn.Linear(4, 4)) for _ in range(2))
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (critic, generator)]
    with TrainerMon().set_monitor({"G": generator, "D": critic}, optimizers) as monitor:
        critic(torch.ones(4) * rank).sum().backward()
        squares = sum(parameter.grad.square().sum() for parameter in critic.parameters())
        optimizers[0].step()
        fake = generator(torch.ones(4) * rank)
        with critic.no_sync():
            critic(fake).sum().backward()
        squares += sum(parameter.grad.square().sum() for parameter in generator.parameters())
        optimizers[1].step()
    return scalar(monitor.latest(), "grad_norm")[0], squares.sqrt().item()


def test_grad_norm_covers_two_wrappers_when_one_is_under_no_sync():
    for recorded, expected in on_ranks(gan_step):
        assert recorded == pytest.approx(expected, rel=1e-5)


def spoil_gradient(model):
    model.mixer.v.weight.register_hook(with_nan)


def spoil_accumulated_gradient(model):
    def spoil(weight):
        weight.grad.add_(math.nan)

    model.mixer.v.weight.register_post_accumulate_grad_hook(spoil)


def spoil_weight(model):
    model.mixer.out.weight.data[1, 1] = math.nan


FAULTS = {
    "activation": (lambda model: setattr(model.mixer.k, "fault", "forward"), "actv", "mixer.k.output"),
    "gradient": (spoil_gradient, "grad_unreduced", "mixer.v.weight"),
    "accumulated gradient": (spoil_accumulated_gradient, "grad_unreduced", "mixer.v.weight"),
    "weight": (spoil_weight, "param_origin", "mixer.out.weight"),
    "shared input": (lambda model: setattr(model.mixer.k, "fault", "backward"), "actv_grad", "mixer.k.input"),
}


def train_with_fault(rank, fault):
    torch.manual_seed(0)
    model = mixer_net()
    ddp = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + rank)
    TrainerMon().set_monitor(ddp, optimizer)  # never closed: the end of the process must do it
    for step in range(5):
        if (rank, step) == (1, 2):
            FAULTS[fault][0](model)
        train_step(ddp, optimizer)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_nan_on_rank_1_is_ranked_first(fault):
    on_ranks(train_with_fault, fault)
    (incident,) = analyse(OUTPUT).incidents
    assert (incident.rank, incident.step, incident.kind, incident.name) == (1, 2, *FAULTS[fault][1:])
    assert (incident.ranks, incident.last_step, incident.candidates) == ([0, 1], 4, [])
    assert analyse(OUTPUT, rescan=True).to_dict()["incidents"] == [incident.to_dict()]


def spoil_rank_1_quietly(rank, fault):
    model = mlp()
    ddp, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
    with TrainerMon("light").set_monitor(ddp, optimizer) as monitor:
        for micro_step in range(3 if fault == "early micro step" else 1):
            loss = ddp(torch.ones(2, 4)).sum() * (math.nan if (rank, micro_step) == (1, 0) else 1)
            loss.backward()
        optimizer.step()
        if fault == "averaged loss":
            dist.all_reduce(loss.detach())
            monitor.log(loss=loss)


@pytest.mark.parametrize("fault", ["early micro step", "averaged loss"])
def test_what_came_through_a_collective_is_not_blamed(fault):
    on_ranks(spoil_rank_1_quietly, fault)
    for rescan in (False, True):
        assert [(incident.rank, incident.ranks) for incident in analyse(OUTPUT, rescan=rescan).incidents] == [
            (1, [0, 1])
        ]


class SumsOverRanks(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.inner = torch.nn.Identity()

    def forward(self, x):
        y = self.inner(x + 0)
        dist.all_reduce(y)
        return self.inner(y) + self.bias


def on_rank_1_only(rank):
    model = SumsOverRanks()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    count = dist.group.WORLD._get_sequence_number_for_group
    before = count()
    with TrainerMon({"module_ranks": [1], "targets": ["inner", "bias", "elsewhere"]}).set_monitor(model, optimizer):
        model(torch.full((1, 4), 1.0 + rank)).sum().backward()
        optimizer.step()
    TrainerMon({"output_dir": "second"}).set_monitor(model, optimizer).close()
    return count() - before


def test_one_rank_may_monitor_alone_and_sees_what_a_collective_wrote():
    assert on_ranks(on_rank_1_only) == [1, 1]
    frame = trainmon.load(OUTPUT)
    assert set(frame["rank"]) == {1}
    assert list(frame.query("kind == 'actv' and name == 'inner.input'")["max"]) == [2, 3]
    assert {entry["name"] for entry in analyse(OUTPUT).not_observed} == {"a pattern", "grad_norm"}
    assert len({folder.name[-8:] for folder in rank_folders("second")}) == 1


def train_past_the_early_steps(rank, form):
    """Gives the last step's local gradients, and how many single tensors it read."""
    torch.manual_seed(0)
    model, twin, reads = mlp(), mlp(), []
    wrapped = Apply(lambda module, x: checkpoint(module.inner, x, use_reentrant=True), inner=model)
    ddp = DistributedDataParallel(wrapped if form == "reentrant" else model, gradient_as_bucket_view=form == "view")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(1 + rank)
    with (
        TrainerMon({"collect": "gradients", "ops": ALL_OPS}).set_monitor(model, optimizer),
        pytest.MonkeyPatch.context() as patch,
    ):
        read = StatTable.read
        patch.setattr(
            StatTable, "read", lambda table, tensor, *rest: reads.append(tensor.ndim) or read(table, tensor, *rest)
        )
        for _ in range(10):
            reads.clear()
            optimizer.zero_grad()
            twin.load_state_dict(model.state_dict())
            x = torch.randn(5, 4, requires_grad=True)
            ddp(x).square().mean().backward()
            optimizer.step()
    names, weights = zip(*twin.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(twin(x).square().mean(), weights), strict=True)), sum(map(bool, reads))


@pytest.mark.parametrize(("form", "single_reads"), [("plain", 0), ("view", 4), ("reentrant", 4)])
def test_local_gradients_are_read_together_where_ddp_leaves_them_alone(form, single_reads):
    results = on_ranks(train_past_the_early_steps, form)
    frame = trainmon.load(OUTPUT)
    for rank, (local, reads) in enumerate(results):
        rows = rows_by_key(frame[frame["rank"] == rank])
        for name, gradient in local.items():
            reference.assert_statistics(rows["grad_unreduced", name, 9, None, None], gradient)
        assert reads == single_reads


def with_own_masters(rank):
    torch.manual_seed(rank)
    return train_with_own_masters(DistributedDataParallel(mlp()))[0]


def test_the_norm_leaves_out_what_the_last_step_left_in_the_loops_master_weights():
    norms, _ = on_ranks(with_own_masters)
    assert scalar(trainmon.load(OUTPUT, ranks=0), "grad_norm") == pytest.approx(norms)
