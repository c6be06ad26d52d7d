"""`memory_growth` and `slowdown`, on made-up curves with their healthy twins, and on the demo's real faults."""

import json
import math
from dataclasses import replace

import numpy as np
import psutil
import pytest

import trainmon
from tests.support import OUTPUT
from tests.support.models import mlp_and_adamw, train_step
from tests.support.ranks import fresh_process
from trainmon import MonitorConfig, TrainerMon
from trainmon.analysis.report import analyse
from trainmon.cli import main
from trainmon.detect.incidents import rank_incidents
from trainmon.detect.runner import RuleRunner
from trainmon.schema import records
from trainmon.schema.records import Resources, Series, StepRecord

MIB = 2**20
USUAL = {"between_steps": 0.02, "forward": 0.1, "backward": 0.2, "optimizer": 0.03}


def record(step, megabytes=1000, host_megabytes=1000, elements=100, **seconds):
    jitter = np.random.default_rng(step).lognormal(0, 0.1, 5)
    used = {"host_memory": host_megabytes, "device_memory": megabytes}
    series = *(Series("scalars", name) for name in used), Series("actv", ".input", 0, 0)
    layout = records.shared_layout(series, ("", "", "f32"))
    values, present = np.zeros((3, len(records.STATS))), np.zeros((3, len(records.STATS)), bool)
    values[:2, records.MEAN], values[2, records.NUMEL] = (jitter[0] + list(used.values())) * MIB, elements
    present[:2, records.MEAN] = present[2, records.NUMEL] = True
    times = {phase: time * factor for (phase, time), factor in zip({**USUAL, **seconds}.items(), jitter, strict=False)}
    made = StepRecord(step, layout, values, present, [(), (), (elements,)], np.arange(3))
    return replace(made, resources=Resources(times, 1, dict.fromkeys(used, 8000 * MIB)))


def episodes(course, steps=300, rank=0, resumes=False):
    def new_runner():
        alert, runner = MonitorConfig(alert={"rules": ["memory_growth", "slowdown"]}).alert, RuleRunner(rank, 0)
        runner.configure(alert.build_rules(), alert.build_mutes())
        return runner

    runners = [new_runner()]
    for step in range(steps):
        if resumes and step:
            runners.append(new_runner())
            assert runners[-1].load_state_dict(json.loads(json.dumps(runners[-2].state_dict()))) == []
        runners[-1].judge(record(step, **course(step)))
    return [episode for runner in runners for episode in runner.episodes]


def leak(step):
    return {"megabytes": 1000 + 5 * max(0, step - 100)}


def slow_data(step):
    return {"between_steps": 1.5} if step >= 100 else {}


def test_a_leak_gives_its_start_its_rate_and_the_steps_left():
    (incident,) = rank_incidents(episodes(leak))
    assert (incident.rule, incident.name, incident.last_step) == ("memory_growth", "device_memory", 299)
    assert 95 <= incident.step <= 105
    rate, left = incident.message.split("by ")[1].split(" MiB")[0], incident.message.split("about ")[1].split()[0]
    assert (float(rate), float(left.replace(",", ""))) == pytest.approx((5, (8000 - 1150) / 5), rel=0.1)


def filling(step):
    return 1000 + 5 * min(step, 80)


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize(
    ("megabytes", "severities"),
    [
        (filling, ["info"]),
        (lambda step: filling(step) + 5 * max(0, step - 240), ["info", "warning"]),
        (lambda step: filling(step) + 6000, ["warning"]),
        (lambda step: filling(step) if step < 80 else 1000, ["warning"]),
        (lambda step: filling(step) + 500 * (step > 120), ["info"]),
        (lambda step: filling(step) + 30 * max(0, step - 130), ["warning", "warning"]),
        (lambda step: filling(step) if step < 80 else 1000 + 5 * max(0, step - 200), ["warning", "warning"]),
    ],
    ids=["a cache", "and then a leak", "at the limit", "a restart", "a jump", "soon a leak", "a restart and a leak"],
)
def test_a_climb_that_levels_off_is_no_warning(megabytes, severities, resumes):
    found = episodes(lambda step: {"megabytes": megabytes(step)}, resumes=resumes)
    latest = {episode.identity: episode for episode in found}.values()
    assert [episode.severity for episode in latest] == severities
    assert ["levelled off" in episode.message for episode in latest] == [one == "info" for one in severities]


@pytest.mark.parametrize(("kept", "severities"), [(400, ["info", "warning", "warning"]), (0, ["info"] * 3)])
def test_a_climb_in_each_epoch_is_a_leak_unless_it_is_freed(kept, severities):
    found = episodes(lambda step: {"megabytes": filling(step % 300) + kept * (step // 300)}, 900)
    assert [incident.severity for incident in rank_incidents(found)] == severities


def test_a_leak_on_the_device_is_not_hidden_by_an_earlier_one_on_the_host():
    found = episodes(lambda step: {"host_megabytes": 1000 + 3 * step, "megabytes": 1000 + 30 * max(0, step - 20)}, 200)
    assert [incident.name for incident in rank_incidents(found)] == ["host_memory", "device_memory"]


@pytest.mark.parametrize(
    ("host", "device", "expected"),
    [
        (filling, filling, {"host_memory": "info"}),
        (filling, lambda step: 1000 + 3 * step, {"host_memory": "info", "device_memory": "warning"}),
        (lambda step: 1000 + 3 * step, filling, {"host_memory": "warning", "device_memory": "info"}),
        (lambda step: 1000 + 20 * step, lambda step: 1000 + 3 * step, {"host_memory": "warning"}),
        (lambda step: 1000 + 3 * step, lambda step: 1000 + 20 * step, {"device_memory": "warning"}),
    ],
    ids=["two caches", "a cache on the host", "a cache on the device", "the host is first", "the device is first"],
)
def test_of_host_and_device_the_memory_that_runs_out_first_is_named(host, device, expected):
    found = episodes(lambda step: {"host_megabytes": host(step), "megabytes": device(step)})
    assert {episode.origin.name: episode.severity for episode in found} == expected


def test_a_rank_that_leaks_leads_one_whose_cache_has_filled():
    (incident,) = rank_incidents(episodes(lambda step: {"megabytes": filling(step)}) + episodes(leak, rank=1))
    assert (incident.rank, incident.severity, "levelled off" in incident.message) == (1, "warning", False)


def test_a_slow_leak_under_noise_is_found_at_a_longer_scale():
    found = episodes(lambda step: {"megabytes": 1000 + 0.1 * step + 200 * (step % 7)}, 1500)
    assert [incident.rule for incident in rank_incidents(found)] == ["memory_growth"]


@pytest.mark.parametrize(
    ("course", "name", "said"),
    [
        (slow_data, "between_steps", "is spent outside the model, as a rule waiting for data"),
        (lambda step: {"backward": 0.6} if step >= 100 else {}, "backward", "The time goes into the backward"),
    ],
)
def test_a_slowdown_names_its_phase(course, name, said):
    (incident,) = rank_incidents(episodes(course))
    assert (incident.rule, incident.step, incident.name, incident.last_step) == ("slowdown", 100, name, 299)
    assert said in incident.message
    assert ("waiting for data" in incident.message) == (name == "between_steps")


def test_the_ranks_share_one_slowdown_whose_origin_is_not_waiting():
    waiting = episodes(lambda step: {"communication": 1.5 * (step >= 100)})
    (incident,) = rank_incidents(waiting + episodes(slow_data, rank=1))
    assert (incident.rank, incident.name, incident.ranks) == (1, "between_steps", [0, 1])


HEALTHY = {
    "a cache of kernels for new shapes": lambda step: {"megabytes": 1100 - 700 * 0.97**step},
    "one jump in memory": lambda step: {"megabytes": 1000 + 900 * (step > 99)},
    "a cache that fills at once": lambda step: {"megabytes": 2000 - 1000 * math.exp(-step / 10)},
    "memory that an epoch's end frees": lambda step: {"megabytes": 1000 + 10 * (step % 25)},
    "an evaluation every 5 steps": lambda step: {"between_steps": 5} if step > 50 and step % 5 == 0 else {},
    "a slow spell": lambda step: {"between_steps": 2} if 100 <= step < 115 else {},
    "a busy machine for a minute": lambda step: {"backward": 0.55} if 100 <= step < 200 else {},
    "a slow start": lambda step: {"forward": 5} if step < 12 else {},
    "longer sequences": lambda step: {"elements": 200, "forward": 0.3, "backward": 0.6} if step > 104 else {},
    "a batch ramp": lambda step: {"elements": 100 + step, "forward": 0.1 + step / 1e3, "backward": 0.2 + step / 500},
}


@pytest.mark.parametrize("course", HEALTHY)
def test_a_look_alike_is_quiet(course):
    assert episodes(HEALTHY[course]) == []


@pytest.mark.parametrize("course", [leak, slow_data])
def test_a_resume_at_every_step_gives_the_incidents_of_the_straight_run(course):
    straight, resumed = (rank_incidents(episodes(course, 160, resumes=resumes)) for resumes in (False, True))
    assert len(straight) == 1
    assert resumed == straight


def keep_an_array():
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer):
        for _ in range(2):
            train_step(model, optimizer)
        kept = np.ones(200 * MIB, np.uint8)
        train_step(model, optimizer)
        info = psutil.Process().memory_info()
    _, before, after = trainmon.load(OUTPUT, names="host_memory").value
    assert after - before == pytest.approx(kept.nbytes, rel=0.1)
    assert after == pytest.approx(info.rss - info.shared, rel=0.05)


def run_alone(function, *arguments):
    """The heap that earlier tests have freed in this process would take up a leak, and the system would see none."""
    process = fresh_process(function, *arguments)
    process.join()
    assert process.exitcode == 0


def test_host_memory_is_what_the_system_says():
    run_alone(keep_an_array)


def run_demo(fault):
    assert main(["demo", "--fault", fault, "-o", str(OUTPUT)]) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "status", "rule", "said"),
    [
        ("out-of-memory", "crashed", "crashed", "times as large"),
        ("killed", "killed", "killed", "at step 80, in the backward"),
        ("stall", "finished", "stalled", "which has passed"),
        ("memory-leak", "finished", "memory_growth", "a step. At that rate"),
        ("slowdown", "finished", "slowdown", "waiting for data"),
    ],
)
def test_the_demo_shows_each_fault_of_a_process(fault, status, rule, said):
    run_alone(run_demo, fault)
    report = analyse(OUTPUT)
    assert report.standing.status == status
    assert said in next(incident.message for incident in report.incidents if incident.rule == rule)
