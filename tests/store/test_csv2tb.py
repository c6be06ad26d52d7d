import json
import math
from pathlib import Path

import pytest
import torch
from torch import nn

import trainmon
from tests.support import OUTPUT, rank_folder, rank_folders
from tests.support.events import points_in, tensorboard
from tests.support.models import mlp_and_adamw, monitored_run, train_step
from trainmon import TrainerMon

CONVERTED = OUTPUT / "csv2tb"


def converted_folder():
    (folder,) = CONVERTED.glob("*/rank0")
    return folder


def test_tags_and_values_are_those_of_a_live_run(cli):
    stages = [nn.Linear(4, 4), nn.Linear(4, 2)]
    optimizer = torch.optim.AdamW(nn.Sequential(*stages).parameters())
    config = {"tensorboard_tags": "*", "step_count_per_record": 2, "ops": ["mean", "norm", "std", "nans"]}
    with TrainerMon(config).set_monitor(stages, optimizer):
        for _ in range(12):
            for size in (3, 5):
                nn.Sequential(*stages)(torch.randn(size, 4)).square().mean().backward()
            optimizer.step()
    assert cli("csv2tb", OUTPUT)[0] == 0
    live, converted = points_in(rank_folder()), points_in(converted_folder())
    assert live.keys() == converted.keys() >= {"actv/1:.output/std", "exp_avg/0:weight/norm", "scalars/lr_0/value"}
    for tag, points in live.items():
        assert [step for step, _ in converted[tag]] == list(range(12))
        assert dict(converted[tag]) == pytest.approx(dict(points), rel=1e-6, abs=1e-8)


def test_every_run_is_converted_and_a_repeat_changes_nothing(cli):
    monitored_run()
    monitored_run()
    assert "Converted 2 ranks." in cli("csv2tb", OUTPUT, "-j", 2)[1]
    before = {path: path.read_bytes() for path in OUTPUT.rglob("*") if path.is_file()}
    assert "Converted 0 ranks; 2 already up to date." in cli("csv2tb", OUTPUT)[1]
    assert {path: path.read_bytes() for path in OUTPUT.rglob("*") if path.is_file()} == before


def test_kinds_add_up_over_conversions(cli):
    monitored_run()
    for kinds, expected in (("actv", {"actv"}), ("update,scalars", {"actv", "update", "scalars"})):
        cli("csv2tb", OUTPUT, "--kinds", kinds)
        assert {tag.partition("/")[0] for tag in points_in(converted_folder())} == expected
    assert json.loads((converted_folder() / "converted.json").read_text())["kinds"] == sorted(expected)


def test_time_range_rank_folder_and_msprobe_s_function(cli, msprobe_sample):
    output = msprobe_sample("26.2.0-ddp-nan")
    status, _, error = cli("csv2tb", output, "--time-start", "Dec25_13-19-09")
    assert (status, "no run began in that time range" in error) == (2, True)
    trainmon.csv2tensorboard_by_step(output, "Dec25_13-19-08", "Jan02_00-00-00", 2, ["exp_avg"], "by function")
    assert sorted(path.name for path in Path("by function").glob("*/*")) == ["rank0", "rank1"]
    assert cli("csv2tb", rank_folders(output)[0], "-o", "one")[0] == 0
    assert len(list(Path("one").glob("*/*"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("load_fast", ["true", "false"])
def test_both_of_tensorboard_s_loaders_read_live_and_converted_events(load_fast, cli):
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        for _ in range(3):
            train_step(model, optimizer)
        monitor.flush()
        cli("csv2tb", OUTPUT)
        runs = rank_folder().name, converted_folder().relative_to(OUTPUT).as_posix()
        with tensorboard(["--logdir", OUTPUT, "--load_fast", load_fast]) as server:
            for run in runs:
                assert len(server.points(run, "grad_reduced/fc1.weight/norm", lambda points: len(points) == 3)) == 3
            train_step(model, optimizer, math.nan)
            monitor.flush()
            cli("csv2tb", OUTPUT)
            expected = list(trainmon.load(OUTPUT, kinds="grad_reduced", names="fc1.weight").norm)
            for run in runs:
                points = server.points(run, "grad_reduced/fc1.weight/norm", lambda points: points[-1][0] == 3)
                assert [step for step, _ in points] == [0, 1, 2, 3]
                assert [value for _, value in points] == pytest.approx(expected, nan_ok=True)
            assert server.get("data/plugins_listing")["trainmon"]["enabled"]
            assert server.get("data/plugin/trainmon/incidents") == json.loads(
                cli("anomaly-analyse", OUTPUT, "--json")[1]
            )
