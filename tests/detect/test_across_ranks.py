"""The rules across ranks, on faults injected into real gloo ranks."""

import json
import os
import signal
import subprocess
import sys
import time
import traceback
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import trainmon
from tests.support import OUTPUT, jobs
from tests.support import torch_engines as engines
from tests.support.depths import SPARSE, full_steps_at
from tests.support.models import mlp, mlp_and_adamw, monitored_run, train_step, with_nan
from tests.support.ranks import fresh_process
from trainmon.analysis.report import analyse
from trainmon.store import csv_reader, runs

pytestmark = pytest.mark.slow

DEFAULT = {"output_dir": OUTPUT}


def only_incident(**arguments):
    (incident,) = analyse(OUTPUT, **arguments).incidents
    return incident


def parameter(job, name):
    return next(p for key, p in job.model.named_parameters() if key.removeprefix("module.") == name)


@dataclass
class FlipBit:
    """A `before_step` that changes the last bit of one element of a weight at step 3."""

    rank: int
    name: str

    def __call__(self, rank, step, job):
        if (rank, step) == (self.rank, 3):
            weight = parameter(job, self.name).data
            getattr(weight, "_local_tensor", weight).view(torch.int32).view(-1)[1] ^= 1


@pytest.mark.parametrize(
    ("build", "rank", "name"),
    [
        (engines.ddp, 0, "blocks.2.up.weight"),
        (engines.ddp, 1, "head.0.bias"),
        (engines.tensor_parallel, 1, "blocks.1.norm.weight"),
        (engines.tensor_parallel, 0, "blocks.1.down.bias"),
    ],
)
def test_one_flipped_bit_in_a_replica(two, build, rank, name):
    two(jobs.run_job, build, DEFAULT, FlipBit(rank, name))
    incident = only_incident()
    assert (incident.rule, incident.step, incident.rank, incident.kind, incident.name) == (
        "replica_mismatch",
        3,
        rank,
        "param_origin",
        name,
    )
    assert (incident.candidates, incident.severity) == ([], "critical")
    assert f"on rank {rank} differs from that on rank {1 - rank}" in incident.message


def test_a_flipped_bit_in_a_shard_that_two_ranks_have(four):
    four(jobs.run_job, engines.fsdp2_and_tensor_parallel, DEFAULT, FlipBit(3, "embed.weight"))
    assert "embed.weight on rank 3 differs from that on rank 2" in only_incident().message


def scale_after_reduction(rank, step, job):
    if (rank, step) == (2, 2):
        job.optimizer.register_step_pre_hook(lambda *_: parameter(job, "embed.bias").grad.mul_(2) is None or None)


def test_the_majority_decides_a_difference_that_the_update_made(four):
    four(jobs.run_job, engines.ddp, DEFAULT, scale_after_reduction)
    incident = only_incident()
    assert (incident.step, incident.rank, incident.kind, incident.name) == (2, 2, "param_updated", "embed.bias")
    assert incident.last_step == jobs.STEPS - 1
    assert "from that on ranks 0, 1 and 3" in incident.message


def reduce_by_hand(rank, until):
    def before_step(step, model):
        torch.manual_seed(10 * step + rank)
        for weight in model.parameters() if step == 0 else ():
            weight.register_hook(lambda gradient: (steps[0] < until and dist.all_reduce(gradient)) or None)
        steps[0] = step

    steps = [0]
    monitored_run(None, 5, before_step)


@pytest.mark.parametrize(("until", "found"), [(0, []), (3, [(3, 2)]), (5, [])])
def test_with_no_engine_replicas_are_those_that_have_moved_together(two, until, found):
    two(reduce_by_hand, until)
    assert [(incident.step, len(incident.candidates)) for incident in analyse(OUTPUT).incidents] == found
    assert trainmon.load(OUTPUT, merge=True, kinds="exp_avg")["rank"].nunique() == (1 if until else 2)


def with_a_local_head(rank):
    torch.manual_seed(rank)
    (body, _), head = mlp_and_adamw(), torch.nn.Linear(2, 2)
    model = torch.nn.Sequential(torch.nn.parallel.DistributedDataParallel(body), head)
    optimizer = torch.optim.AdamW(model.parameters())
    with trainmon.TrainerMon().set_monitor(model, optimizer):
        for _ in range(3):
            train_step(model, optimizer)


def test_what_ddp_does_not_hold_is_each_ranks_own(two):
    two(with_a_local_head)
    assert analyse(OUTPUT).incidents == []
    ranks = trainmon.load(OUTPUT, merge=True, kinds="param_updated", steps=0).groupby("name")["rank"].agg(list)
    assert (ranks["0.fc1.weight"], ranks["1.weight"]) == ([0], [0, 1])


@dataclass
class ScaleBackward:
    rank: int
    factor: float

    def __call__(self, rank, step, job):
        if (rank, step) == (self.rank, 4):
            self.hook = job.modules()[-1].register_forward_hook(
                lambda module, args, output: output.register_hook(lambda gradient: gradient * self.factor) and None
            )
        elif (rank, step) == (self.rank, 5):
            self.hook.remove()


@pytest.mark.parametrize("factor", [100, 1e-3])
@pytest.mark.parametrize(("build", "rank"), [(engines.ddp, 0), (engines.fsdp2, 1)])
def test_a_rank_whose_gradients_depart(two, build, rank, factor):
    two(jobs.run_job, build, DEFAULT, ScaleBackward(rank, factor))
    incident = only_incident()
    assert (incident.rule, incident.step, incident.last_step, incident.rank) == ("rank_outlier", 4, 4, rank)
    assert incident.name.startswith("head.")
    assert factor / 3 < incident.value / incident.expected < factor * 3


def test_an_outlier_among_four_and_its_mute(four):
    four(jobs.run_job, engines.ddp, DEFAULT, ScaleBackward(2, 100))
    assert only_incident().ranks == [2]
    four(jobs.run_job, engines.ddp, {"alert": {"mute": "rank_outlier"}}, ScaleBackward(2, 100))
    assert analyse(OUTPUT).incidents == []


def regress(rank, errors):
    """Each step has one sample on each rank, whose error scales all of that rank's gradients."""
    model = torch.nn.parallel.DistributedDataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with trainmon.TrainerMon("light").set_monitor(model, optimizer):
        for step, error in enumerate(errors):
            optimizer.zero_grad()
            output = model(torch.randn(1, 4, generator=torch.Generator().manual_seed(2 * step + rank)))
            (output - output.detach() - error[rank]).square().mean().backward()
            optimizer.step()


EVEN, UNEVEN = [(1, 1)], [(1, 3), (3, 1)]


@pytest.mark.parametrize(
    ("errors", "found"),
    [
        ([(1, 1e-3), *EVEN * 7], []),
        ([(100, 1), (1, 100), (100, 1), (1, 100), (1, 100), *EVEN * 3], []),
        ([*UNEVEN * 15, (1, 1e-4), *EVEN], []),
        ([(1, 100)] * 8, [(0, 7, 1)]),
        ([*EVEN * 2, *[(100, 1)] * 4, *EVEN], [(2, 5, 0)]),
        ([*UNEVEN * 15, (1, 1e-9), *EVEN], [(30, 30, 1)]),
        ([*[(1, 1000)] * 3, *EVEN] * 3, [(0, 10, 1)]),
        ([(1, 1e7)], [(0, 0, 1)]),
        ([*EVEN * 2, (1, 1000), *EVEN * 7, (1, 1000)], [(10, 10, 1)]),
    ],
    ids=[
        *("fitted at first", "noisy at first", "fitted later", "always high", "high early on", "next to nothing"),
        *("mostly high", "gross at once", "an early glitch hides no later one"),
    ],
)
def test_a_sample_that_is_fitted_by_chance_makes_no_outlier(two, errors, found):
    two(regress, errors)
    outliers = [one for one in analyse(OUTPUT).incidents if one.rule == "rank_outlier"]
    assert [(one.step, one.last_step, one.rank) for one in outliers] == found


def garble(rank, op, wrong_rank):
    def before_step(step, model):
        x, is_wrong = torch.full((4,), 1.0 + rank), (rank, step) == (wrong_rank, 2)
        if op == "send":
            if rank == 0:
                work = dist.isend(x, 1)
                x += step == 2  # before the message has left
            dist.barrier()
            work.wait() if rank == 0 else dist.recv(x, 0) if rank == 1 else None
            return
        gathered = [torch.empty(4) for _ in range(dist.get_world_size())]
        arguments = {"all_reduce": [x], "broadcast": [x, 0], "all_gather": [gathered, x]}[op]
        work = getattr(dist, op)(*arguments, async_op=True)
        work.get_future().wait()
        (gathered[-1] if op == "all_gather" else x).view(torch.int32)[0] ^= is_wrong
        work.wait()

    monitored_run({"collect": ["collectives"]}, 4, before_step)


@pytest.mark.parametrize(("op", "rank"), [("all_reduce", 0), ("all_gather", 3), ("broadcast", 2), ("send", 1)])
def test_a_transfer_that_goes_wrong_by_one_bit(four, op, rank):
    four(garble, op, rank)
    incident = only_incident()
    name = f"{'recv' if op == 'send' else op}.output"
    assert (incident.rule, incident.step, incident.rank, incident.name) == ("collective_mismatch", 2, rank, name)
    assert "test_across_ranks.py[" in incident.message
    assert ("what rank 0 sent" in incident.message) == (op in ("send", "broadcast"))


def test_of_two_ranks_that_disagree_either_may_be_wrong(two):
    two(garble, "all_reduce", 0)
    assert only_incident().candidates == [f"all_reduce.output on rank {rank}" for rank in (0, 1)]


def load_slowly_on_a_fake_clock(rank, build):
    """Only the test moves the clock, so a busy machine changes nothing."""
    now = [0.0]

    def load(rank, step, job):
        now[0] += 0.5 if rank == 1 and step >= 2 else 0.01

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: now[0])
        jobs.run_job(rank, build, {"collect": ["timing"]}, load, 8)


@pytest.mark.parametrize("build", [engines.ddp, engines.fsdp2])
def test_a_straggler_is_named_with_the_phase_that_holds_it_up(two, build):
    two(load_slowly_on_a_fake_clock, build)
    incident = only_incident()
    assert (incident.rule, incident.rank, incident.name) == ("straggler", 1, "between_steps")
    assert (incident.step, incident.last_step) == (2, 7)
    assert (incident.value, incident.expected) == pytest.approx((0.5, 0.01))


def take_full_steps_alone_on_a_fake_clock(rank, is_slow):
    """Rank 1 has a full step of its own in every three, which costs it dearly, and then ten in a row."""
    now, full = [0.0], {0, *([*range(2, 14, 3), *range(14, 24)] if rank else [])}

    def load(rank, step, job):
        now[0] += 0.01 + 0.5 * (step in full) + 0.5 * (is_slow and rank == 1)

    with pytest.MonkeyPatch.context() as patch, full_steps_at(full):
        patch.setattr(time, "perf_counter", lambda: now[0])
        jobs.run_job(rank, engines.ddp, {"collect": ["timing"], **SPARSE}, load, 24)


@pytest.mark.parametrize("is_slow", [False, True])
def test_a_rank_is_timed_only_against_peers_at_its_own_depth(two, is_slow):
    two(take_full_steps_alone_on_a_fake_clock, is_slow)
    assert [(one.rule, one.rank) for one in analyse(OUTPUT).incidents] == [("straggler", 1)] * is_slow


def train_with_scaled_losses(rank, build, steps, factor_at, config, clips=False):
    """The rules have seen each step before the next begins."""
    job = build(rank)
    for group in job.optimizer.param_groups:
        group["eps"] = 1e-8
    with trainmon.TrainerMon(config).set_monitor(job.model, job.optimizer) as monitor:
        for step in range(steps):
            job.optimizer.zero_grad()
            for micro_step, (x, target) in enumerate(jobs.batches(step, rank, 2)):
                (jobs.loss_of(job.model(x), target) * factor_at(rank, step, micro_step)).backward()
            if clips:
                jobs.clip_gradients(job.model.parameters())
            job.optimizer.step()
            monitor.flush()


def sinking(rank, step, micro_step):
    return 10 ** (-step / 30)


def cut_at_100(rank, step, micro_step):
    return 1e-9 if step >= 100 else 1


def large_until_100(rank, step, micro_step):
    return 1e-9 if step >= 100 else 1e5


@pytest.mark.parametrize(
    ("factor_at", "steps", "clips", "found"),
    [(sinking, 290, False, []), (cut_at_100, 140, False, [102]), (large_until_100, 120, True, [102])],
    ids=["converged", "cut", "clipped hard, and then cut"],
)
def test_sentinel_steps_without_local_gradients_tell_convergence_from_vanishing(two, factor_at, steps, clips, found):
    config = {**SPARSE, "alert": {"rules": [{"rule_name": "vanishing", "args": {"steps": 5}}]}}
    two(train_with_scaled_losses, partial(engines.ddp, has_hook=True), steps, factor_at, config, clips)
    assert [one.step for one in analyse(OUTPUT).incidents] == found


def spike_in_the_second_micro_step(rank, step, micro_step):
    return 1e4 if (rank, step, micro_step) == (1, 30, 1) else 1


def test_a_spike_in_a_later_micro_step_comes_before_the_outlier_that_it_makes(two):
    two(train_with_scaled_losses, engines.ddp, 32, spike_in_the_second_micro_step, DEFAULT)
    incident = only_incident()
    assert (incident.rule, incident.step, incident.rank) == ("spike", 30, 1)


def come_late(rank, step, job):
    time.sleep(0.3 * rank)


@pytest.mark.parametrize("build", [engines.ddp, engines.fsdp2])
def test_waiting_for_a_straggler_counts_as_communication(two, build):
    two(jobs.run_job, build, {"collect": ["timing"]}, come_late, 8)
    # A busy machine only adds to a phase. Booked elsewhere, the wait would be in that phase's least time.
    phases = trainmon.load(OUTPUT, kinds="timing", ranks=0).groupby("name").value
    assert phases.max()["communication"] > phases.min().drop("communication").sum()


def alone(rank, steps, config=None, dies=False, gate=None):
    """A rank with no process group, so that it can end without the others."""
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    trainmon.runtime.launch.agree = lambda proposal: "0123abcd 2026-01-02T03:04:05+00:00"
    torch.manual_seed(0)
    model, optimizer = mlp_and_adamw()
    with trainmon.TrainerMon(config).set_monitor(model, optimizer) as monitor:
        for step in range(steps):
            model.fc2.bias.data[0] += (rank, step) == (1, 3) and gate is not None
            train_step(model, optimizer)
        monitor.flush()
        while gate is not None and not gate.exists():
            time.sleep(0.05)
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("ends", "found"),
    [
        ([(6,), (5,)], "end at step 4; others go on to step 5. Its monitor was closed."),
        ([(6,), (6, {"collect_times": 2})], None),
    ],
)
def test_a_rank_whose_records_stop(ends, found):
    for process in [fresh_process(alone, rank, *end) for rank, end in enumerate(ends)]:
        process.join()
    incidents = [(incident.rule, incident.rank, incident.message) for incident in analyse(OUTPUT).incidents]
    assert incidents == ([("rank_stopped", 1, f"the records of rank 1 {found}")] if found else [])


def test_a_rank_that_is_killed_has_not_merely_stopped():
    for process in [fresh_process(alone, 0, 6), fresh_process(alone, 1, 4, None, True)]:
        process.join()
    assert [(one.rule, one.rank, one.step) for one in analyse(OUTPUT).incidents] == [("killed", 1, 4)]
    for path in OUTPUT.glob("*/status.json"):
        path.unlink()
    (incident,) = analyse(OUTPUT).incidents
    assert incident.message.endswith("rank 1 end at step 3; others go on to step 5. Its monitor was not closed.")


@pytest.mark.parametrize("fails", [False, True])
def test_follow_prints_an_incident_while_the_run_goes_on(fails):
    gate = Path("go on")
    command = [
        sys.executable,
        "-m",
        "trainmon",
        "anomaly-analyse",
        OUTPUT,
        "--follow",
        "--json",
        *["--fail-on", "critical"] * fails,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as follower:
        assert follower.stderr.readline().startswith("waiting: ")
        ranks = [fresh_process(alone, rank, 6, None, False, gate) for rank in (0, 1)]
        try:
            incident = json.loads(follower.stdout.readline())
            assert (incident["rule"], incident["step"], incident["rank"]) == ("replica_mismatch", 3, 1)
            assert follower.wait(60) == 1 if fails else follower.poll() is None
            gate.touch()
            assert (follower.wait(60), follower.stdout.read()) == (int(fails), "")
        finally:
            gate.touch()
            follower.kill()
            for process in ranks:
                process.join()
    assert incident["id"] == only_incident().id


@pytest.fixture
def live_ranks(monkeypatch):
    monkeypatch.setattr(runs, "QUIET_SECONDS", float("inf"))
    (gate := Path("go on")).touch()
    for process in [fresh_process(alone, rank, 6, None, True, gate) for rank in (0, 1)]:
        process.join()
    for path in OUTPUT.glob("*/status.json"):  # The ranks then seem to be running still.
        path.unlink()


def test_a_live_look_leaves_steps_whose_files_may_be_under_way(live_ranks):
    late, runners = {path: path.read_bytes() for path in OUTPUT.glob("*rank1*/param_*.csv")}, {}
    for path in late:
        path.unlink()
    assert analyse(OUTPUT, runners=runners).incidents == []
    for path, content in late.items():
        path.write_bytes(content)
    assert [(found.rule, found.step) for found in analyse(OUTPUT, runners=runners).incidents] == [
        ("replica_mismatch", 3)
    ]


def test_a_live_look_parses_only_the_rows_of_new_steps(live_ranks, monkeypatch):
    whole, runners = {path: path.read_text() for path in OUTPUT.glob("*/*.csv")}, {}
    for path, text in whole.items():
        path.write_text("".join(line for line in text.splitlines(True) if line.split(",")[2] not in tuple("345")))
    for _ in range(2):
        assert analyse(OUTPUT, runners=runners).incidents == []
    for path, text in whole.items():
        path.write_text(text)
    steps, parse = set(), csv_reader.parse_rows

    def parse_and_note(*arguments):
        rows = parse(*arguments)
        if "compare" in [frame.name for frame in traceback.extract_stack()] and rows.kind != "scalars":
            steps.update(rows.keys["step"].tolist())
        return rows

    monkeypatch.setattr(csv_reader, "parse_rows", parse_and_note)
    found = [analyse(OUTPUT, runners=runners).incidents for _ in range(2)][-1]
    assert ([(one.rule, one.step) for one in found], steps) == ([("replica_mismatch", 3)], {2, 3, 4, 5})


def spoil_a_partial_sum(rank, step, job):
    if (rank, step) == (1, 2):

        def spoil(module, args, output):
            output._local_tensor.data.fill_(float("nan"))

        job.model.blocks["1"].down.register_forward_hook(spoil, prepend=True)


def test_a_nan_made_just_before_an_all_reduce_within_a_module(two):
    two(jobs.run_job, engines.tensor_parallel, DEFAULT, spoil_a_partial_sum, 3)
    assert only_incident().candidates == [f"blocks.1.down.output on rank {rank}" for rank in (0, 1)]
    two(jobs.run_job, engines.tensor_parallel, jobs.EVERYTHING, spoil_a_partial_sum, 3)
    incident = only_incident()
    assert (incident.rank, incident.module, incident.candidates) == (1, "blocks.1.down", [])


def spoil_the_first_micro_step(rank, step, job):
    if (rank, step) == (1, 2):
        spoilt = iter([True, False])

        def hook_the_unsharded_weight(module, args):
            if not hasattr(module, "is_hooked"):
                module.is_hooked = module.weight.register_hook(lambda g: with_nan(g) if next(spoilt) else g)

        job.model.blocks["2"].up.register_forward_pre_hook(hook_the_unsharded_weight)


def test_a_nan_in_a_gradient_that_an_earlier_micro_step_reduced(two):
    two(jobs.run_job, engines.fsdp2, DEFAULT, spoil_the_first_micro_step, 3)
    incident = only_incident()
    assert (incident.rank, incident.micro_step, incident.name) == (1, 0, "blocks.2.up.weight")


def train_with_ddp(rank, mistake):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(mlp())

    def reduce(_, bucket):
        dist.all_reduce(mean := bucket.buffer().div_(2))
        (result := torch.futures.Future()).set_result(mean.neg_() if (mistake, rank, step) == ("link", 0, 3) else mean)
        return result

    model.register_comm_hook(None, reduce)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(0 if mistake == "seed" else rank)
    with trainmon.TrainerMon().set_monitor(model, optimizer):
        for step in range(8):  # noqa: B007
            optimizer.zero_grad()
            (model.module if mistake == "bypass" else model)(torch.randn(5, 4)).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()


@pytest.mark.parametrize(
    ("mistake", "expected", "advice"),
    [
        (None, [], ""),
        ("seed", [("repeated_batch", 0, 0, 0)], "DistributedSampler"),
        ("bypass", [("replica_mismatch", 0, 1, 2)], "Call the DistributedDataParallel wrapper"),
        ("link", [("replica_mismatch", 3, 0, 0)], "on that rank only"),
    ],
)
def test_mistakes_under_ddp(two, mistake, expected, advice):
    two(train_with_ddp, mistake)
    incidents = analyse(OUTPUT).incidents
    assert [(one.rule, one.step, one.rank, len(one.candidates)) for one in incidents] == expected
    assert all(advice in one.advice for one in incidents)
