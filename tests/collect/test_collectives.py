"""The `collectives` and `timing` sources, on real gloo ranks."""

import csv
import json
import logging
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed import all_reduce as imported_early

import trainmon
from tests.support import ALL_OPS, OUTPUT, jobs, rank_folders
from tests.support import torch_engines as engines
from tests.support.models import mlp_and_adamw, monitored_run, train_step
from tests.support.reference import assert_statistics, checksum
from trainmon.analysis.report import analyse
from trainmon.collect import collectives, timing
from trainmon.engines import interceptor
from trainmon.engines.interceptor import CollectiveCall

pytestmark = pytest.mark.slow

CONFIG = {"collect": ["collectives"], "ops": ALL_OPS}


def within_a_step(rank, work, config=CONFIG):
    model, optimizer = mlp_and_adamw()
    with trainmon.TrainerMon(config).set_monitor(model, optimizer):
        result = work(rank)
        train_step(model, optimizer)
    return result


def every_op(rank):
    """By (name, call), what the rows should describe."""
    torch.manual_seed(rank)
    seen, calls, other = {}, {}, 1 - rank

    def note(op, given, run, result):
        call = calls[op] = calls.get(op, -1) + 1
        if given is not None:
            seen[f"{op}.input", call] = torch.cat(given)
        run()
        if result is not None:
            seen[f"{op}.output", call] = torch.cat(result)

    def new(size=4):
        return torch.randn(size)

    x, y, pair, wide = new(), new(), [new(), new()], new(8)
    note("all_reduce", [x], lambda: imported_early(x), [x])
    note("all_reduce", [y], lambda: dist.all_reduce(y, dist.ReduceOp.MAX, async_op=True).wait(), [y])
    out = []
    note("all_reduce", [x], lambda: out.append(functional.all_reduce(x, "sum", dist.group.WORLD) + 0), out)
    x, y = new(), new()
    note("all_gather", [x], lambda: dist.all_gather(pair, x), pair)
    note("all_gather", [y], lambda: dist.all_gather_single(wide, y), [wide])
    note("reduce_scatter", [wide], lambda: dist.reduce_scatter_single(x, wide), [x])
    note("all_to_all", [y], lambda: dist.all_to_all_single(x, y), [x])
    note("broadcast", [x] if rank else None, lambda: dist.broadcast(x, 1), [x])
    note("reduce", [y], lambda: dist.reduce(y, 0), None if rank else [y])
    note("gather", [y], lambda: dist.gather(y, None if rank else pair, 0), None if rank else pair)
    note("scatter", None if rank else pair, lambda: dist.scatter(x, None if rank else pair, 0), [x])
    if rank:
        note("recv", None, lambda: dist.recv(x, 0, tag=3), [x])
    else:
        note("send", [x], lambda: dist.send(x, 1, tag=3), None)
    both = [dist.P2POp(dist.isend, y, other), dist.P2POp(dist.irecv, x, other)]
    note("send", [y], lambda: note("recv", None, lambda: [w.wait() for w in dist.batch_isend_irecv(both)], [x]), None)
    note("barrier", None, dist.barrier, [torch.empty(0)])
    return seen


def rows_of(rank):
    frame = trainmon.load(OUTPUT, kinds="collectives", ranks=rank)
    return {(row["name"], row["call"]): row for row in frame.to_dict("records")}


def test_each_op_has_the_statistics_of_what_went_in_and_came_out(two):
    results = two(within_a_step, every_op)
    for rank, (seen, plain) in enumerate(zip(results, two(every_op), strict=True)):
        rows = rows_of(rank)
        assert sorted(rows) == sorted(seen)
        for key, tensor in seen.items():
            assert torch.equal(tensor, plain[key])
            assert_statistics(rows[key], tensor, key)
            assert rows[key]["site"].startswith("collect/test_collectives.py[")
        first = rows["all_reduce.output", 0]
        assert (first["op"], first["group"], first["bytes"]) == ("all_reduce", "0 [0 1]", 16)
        assert first["checksum"] == checksum(seen["all_reduce.output", 0])
        assert [rows[key]["sequence"] for key in [("all_reduce.input", 2), ("barrier.output", 0)]] == [2, 11]
    assert rows["recv.output", 0]["group"] == rows_of(0)["send.input", 0]["group"] == "0 [0 1] 0 to 1 tag 3"
    with next(rank_folders()[0].glob("collectives_*.csv")).open() as file:
        assert len({len(line) for line in csv.reader(file)}) == 1
    report = analyse(OUTPUT)
    assert ("collective_mismatch" in report.rules, report.incidents, report.not_observed) == (True, [], [])


def call_before_the_peer(rank):
    """Rank 1 joins the all-reduce only after rank 0's call has returned, so a wait within it would hang."""
    x, signal = torch.ones(3), torch.zeros(1)
    if rank:
        dist.recv(signal, 0)
    work = dist.all_reduce(x, async_op=True)
    was_done = work.is_completed()
    if not rank:
        dist.send(signal, 1)
    work.wait()
    x.zero_()
    return type(work) is dist.Work, was_done


def test_an_asynchronous_call_stays_so(two):
    assert two(within_a_step, call_before_the_peer)[0] == (True, False)
    assert rows_of(0)["all_reduce.output", 0]["mean"] == 2


def receive_in_a_batch(rank):
    """gloo has no batches. As in NCCL's, the buffer here gets its values only after the batch has ended."""
    x, group = torch.zeros(3), dist.group.WORLD
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist.ProcessGroup, "_start_coalescing", lambda *_: None)
        patch.setattr(dist.ProcessGroup, "_end_coalescing", lambda *_: dist.barrier(async_op=True))

        def work(rank):
            group._start_coalescing(x.device)
            dist.recv(x, 0) if rank else dist.send(torch.zeros(3), 1)
            batch = group._end_coalescing(x.device)
            x.fill_(7)
            batch.wait()

        within_a_step(rank, work)


def test_a_call_in_a_batch_is_read_when_the_batch_is_waited_for(two):
    two(receive_in_a_batch)
    assert rows_of(1)["recv.output", 0]["mean"] == 7


def wait_through_futures(rank):
    kept, changed = torch.ones(3), torch.ones(3)
    for x in (kept, changed):
        work = dist.all_reduce(x, async_op=True)
        work.get_future().wait()
        while not work.is_completed():
            time.sleep(0.001)
    changed.zero_()
    train_step(*mlp_and_adamw())


def two_steps(rank):
    monitored_run(CONFIG, 2, lambda step, model: None if step else wait_through_futures(rank))


def test_a_result_that_was_changed_before_it_could_be_read_is_absent_and_named(two):
    two(two_steps)
    assert {key: row["mean"] for key, row in rows_of(0).items() if "output" in key[0]} == {("all_reduce.output", 0): 2}
    assert "the result of all_reduce at" in analyse(OUTPUT).not_observed[0]["name"]


@pytest.mark.parametrize(
    ("build", "ops"),
    [
        (engines.ddp, {"all_reduce"}),
        (engines.fsdp2, {"all_gather", "reduce_scatter"}),
        (engines.tensor_parallel, {"all_reduce"}),
        (partial(engines.pipeline, schedule="ScheduleGPipe"), {"send", "recv"}),
    ],
)
def test_it_sees_as_many_calls_as_the_backend_counts(two, build, ops):
    def counted(steps, folder):
        (_, count), _ = two(jobs.run_job, build, {**CONFIG, "output_dir": folder}, None, steps)
        return count

    third_step = counted(3, "three") - counted(2, "two")
    frame = trainmon.load("three", kinds="collectives", ranks=0, steps=2)
    assert len(frame.drop_duplicates(["op", "call"])) == third_step
    assert set(frame.op) >= ops


def test_ddps_bucket_comes_out_as_the_mean_gradient(two):
    two(jobs.run_job, engines.ddp, CONFIG, None, 2)
    frame = trainmon.load(OUTPUT, kinds="collectives", names="all_reduce.output")
    norms = jobs.single_process().norms
    assert list(frame.norm) == pytest.approx([norms[0], norms[1]] * 2, rel=1e-5)
    assert set(frame.site.str.partition("[")[0]) == {"support/torch_engines.py"}


def with_the_host_ahead(rank):
    """NCCL's work has seldom finished by the time that the host ends the backward."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CollectiveCall, "has_finished", lambda self: False)
        jobs.run_job(rank, partial(engines.ddp, has_hook=True), CONFIG, None, 2)


def test_the_result_of_a_communication_hook_belongs_to_its_own_step(two):
    two(with_the_host_ahead)
    frame = trainmon.load(OUTPUT, kinds="collectives", names="all_reduce.output", ranks=0)
    assert dict(zip(frame.step, frame.norm, strict=True)) == pytest.approx(
        {step: jobs.single_process().norms[step] for step in (0, 1)}, rel=1e-5
    )


def without_the_private_api(rank):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interceptor, "_keys_after", None)
        return within_a_step(rank, every_op)


def test_without_the_dispatcher_it_sees_calls_from_python_and_says_so(two):
    for rank, seen in enumerate(two(without_the_private_api)):
        del seen["all_reduce.input", 2], seen["all_reduce.output", 2]  # the functional one
        rows = rows_of(rank)
        assert sorted(rows) == sorted(seen)
        for key, tensor in seen.items():
            assert_statistics(rows[key], tensor, key)
    assert [entry["name"] for entry in analyse(OUTPUT).not_observed] == [
        "the collectives of DDP, DTensor and compiled code"
    ]


def with_a_long_evaluation(rank):
    job = engines.ddp(rank)
    with pytest.MonkeyPatch.context() as patch, trainmon.TrainerMon(CONFIG).set_monitor(job.model, job.optimizer):
        patch.setattr(collectives, "MAX_IN_A_ROW", 20)
        for step in range(5):
            for _ in range(50 if step == 3 else 0):
                with torch.no_grad():
                    job.model(jobs.batches(step)[0][0])
                dist.broadcast(torch.ones(2), 0)
            job.train(step)


def test_a_long_evaluation_is_cut_short_and_the_step_after_it_is_whole(two):
    two(with_a_long_evaluation)
    frame = trainmon.load(OUTPUT, kinds="collectives", ranks=0)
    before, after, later = (frame[frame.step == step] for step in (2, 3, 4))
    assert list(after.name).count("broadcast.output") == 20
    assert list(after.name[after.op != "broadcast"]) == list(before.name) == list(later.name) != []
    assert later.sequence.min() - before.sequence.max() == 1 + 50 + list(before.name).count("all_reduce.output")
    found = analyse(OUTPUT)
    assert ([entry["name"] for entry in found.not_observed], found.incidents) == (["some collectives"], [])


def patched_things(rank):
    def state():
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")
        return has_kernel, vars(dist.Work)["wait"]

    before = state()
    return before == state(), within_a_step(rank, lambda _: state()) == before, state() == before


def test_close_takes_the_tap_out(two):
    assert two(patched_things)[0] == (True, False, True)


def reduce_twice(rank):
    dist.all_reduce(torch.ones(1))
    from_a_helper()


def from_a_helper():
    dist.broadcast(torch.ones(2), 0)


def with_msprobe_keys(rank, settings):
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("trainmon").addHandler(handler)
    within_a_step(rank, reduce_twice, {"cc_distribution": {"enable": True, **settings}})
    logging.getLogger("trainmon").removeHandler(handler)
    return messages


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({}, ["all_reduce.output", "broadcast.output"]),
        ({"cc_pre_hook": True}, ["all_reduce.input", "all_reduce.output", "broadcast.input", "broadcast.output"]),
        (
            {"cc_codeline": [rf"test_collectives.py\[{from_a_helper.__code__.co_firstlineno + 1}\]"]},
            ["broadcast.output"],
        ),
        ({"cc_log_only": True}, []),
    ],
)
def test_msprobes_keys(two, settings, names):
    messages, _ = two(with_msprobe_keys, settings)
    frame = trainmon.load(OUTPUT, ranks=0)
    assert list(frame[frame.kind == "collectives"].name) == names
    assert ["from_a_helper" in message for message in messages] == ([] if names else [False, True])


def test_a_code_line_must_be_a_regular_expression():
    with pytest.raises(trainmon.ConfigError, match=r"cc_codeline.*not a valid regular expression"):
        trainmon.TrainerMon({"cc_distribution": {"enable": True, "cc_codeline": ["train.py["]}})


def on_a_fake_clock(rank, kept_stamps):
    """Only the test moves the clock: by 1 s before each step, 2 in a forward, 4 in a backward, and so on."""
    now = [0.0]

    def pass_time(seconds, *_):
        now[0] += seconds

    job = engines.ddp(rank)
    job.model.module.embed.register_forward_hook(partial(pass_time, 2))
    job.model.module.head[0].weight.register_hook(partial(pass_time, 4))
    job.optimizer.register_step_post_hook(partial(pass_time, 8))
    wait = dist.Work.wait
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: now[0])
        patch.setattr(timing, "KEPT_STAMPS", kept_stamps)
        patch.setattr(dist.Work, "wait", lambda work: (pass_time(16), wait(work))[1])
        job.model.module.head.register_forward_hook(lambda *_: dist.barrier())
        with trainmon.TrainerMon({"collect": ["timing"], "step_interval": 2}).set_monitor(job.model, job.optimizer):
            for step in range(3):
                pass_time(1)
                job.train(step)


@pytest.mark.parametrize("kept_stamps", [2, timing.KEPT_STAMPS])
def test_each_moment_counts_for_the_innermost_phase(two, kept_stamps):
    two(on_a_fake_clock, kept_stamps)
    frame = trainmon.load(OUTPUT, kinds="timing", ranks=0)
    expected = {"forward": 4, "backward": 8, "communication": 32, "optimizer": 8, "other": 0}
    by_step = {step: dict(zip(rows.name, rows.value, strict=True)) for step, rows in frame.groupby("step")}
    assert by_step == {0: expected, 2: {"between_steps": 1, **expected}}
    assert json.loads((rank_folders()[0] / "run.json").read_text())["not_observed"] == []


def test_time_is_taken_on_the_device_that_fsdp_computes_on(monkeypatch):
    """Under CPU offload the parameters rest on the host, where time passes otherwise than on the device."""
    devices, stopwatch = [], timing.Stopwatch
    monkeypatch.setattr(timing, "Stopwatch", lambda device: devices.append(device) or stopwatch(torch.device("cpu")))
    model, optimizer = mlp_and_adamw()
    model.compute_device = torch.device("cuda", 3)
    trainmon.TrainerMon({"collect": ["timing"]}).set_monitor(model, optimizer).close()
    assert model.compute_device in devices
