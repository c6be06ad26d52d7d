"""Configs and calls written for msProbe."""

import csv
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import trainmon
from tests.support import DATA, OUTPUT, rank_folder
from tests.support.models import fault_at, mixer_net, mlp_and_adamw, monitored_run, train_step
from trainmon import MonitorConfig, TrainerMon
from trainmon.analysis.report import analyse


@pytest.mark.parametrize("path", sorted(DATA.glob("msprobe/*/config.json")), ids=lambda path: path.parent.name)
def test_the_samples_configs_work_unchanged(path):
    switches = json.loads(path.read_text())
    monitored_run(path)
    kinds = set(trainmon.load(OUTPUT).kind)
    is_dialect = "xy_distribution" in switches
    assert ("grad_reduced" in kinds) == switches.get("wg_distribution", not is_dialect)
    assert bool(list(rank_folder().glob("events*"))) != is_dialect


@pytest.mark.parametrize(
    ("switches", "collect"),
    [
        ({"xy_distribution": True, "forward_only": True}, ["activations"]),
        ({"xy_distribution": True, "backward_only": True, "all_xy": True}, ["activation_gradients"]),
        ({"mv_distribution": True, "param_distribution": True, "wg_distribution": False}, ["parameters", "optimizer"]),
        ({"wg_distribution": True, "monitor_mbs_grad": True}, ["gradients", "micro_gradients"]),
        ({"ur_distribution": True, "cc_distribution": {"enable": True, "cc_codeline": []}}, ["adam", "collectives"]),
        ({"recording_l2_features": True, "l2_targets": {"linear_hook": []}}, ["spectrum"]),
        ({"xy_distribution": False}, []),
    ],
)
def test_switches_translate_into_collect(switches, collect):
    config = MonitorConfig(**switches, module_ranks="0", ops=["shape", "id"], squash_name=True, dynamic_on=False)
    assert (list(config.collect), config.format, config.record_interval) == (collect, ("csv",), 1)
    assert (config.module_ranks, config.ops) == ((0,), ("norm",))


def test_a_target_s_value_selects_slots_and_all_xy_overrides_targets():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.pair = nn.Linear(4, 4), nn.Bilinear(4, 4, 2)

        def forward(self, x):
            return self.pair(x, self.first(x))

    config = {"xy_distribution": True, "targets": {"0:pair": {"input": "tuple[2]:1", "output_grad": "tuple[1]:0"}}}
    frame = monitored_run(config, make_model=Net).latest().query("kind != 'scalars'")
    assert list(zip(frame.kind, frame.name, strict=True)) == [("actv", "pair.input_1"), ("actv_grad", "pair.output")]
    assert "first.output" in set(monitored_run({**config, "all_xy": True}, make_model=Net).latest().name)


def test_print_struct_and_stack_info_write_their_files_and_training_goes_on():
    def net():
        return nn.ModuleDict({"emb": nn.Embedding(11, 8), "head": nn.Linear(8, 11)})

    for model in (mlp_and_adamw()[0], net()):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with TrainerMon({"print_struct": True, "stack_info": True}).set_monitor(model, optimizer) as monitor:
            for _ in range(3):
                is_net = isinstance(model, nn.ModuleDict)
                (model.head(model.emb(torch.ones(2, 5).long())) if is_net else model(torch.ones(4))).sum().backward()
                optimizer.step()
    theirs = json.loads(next(DATA.glob("msprobe/26.2.0-struct/**/module_struct.json")).read_text())
    ours = json.loads((OUTPUT / "module_struct/rank0/module_struct.json").read_text())
    assert ours == {name: theirs[name] for name in ("0:emb", "0:head")}
    assert list(json.loads((OUTPUT / "module_struct/rank0/module_struct.1.json").read_text()))[-2:] == ["0:fc2", "0:"]
    with (monitor.output_path / "stack_info.csv").open() as file:
        stacks = {row["module_name"]: row["stack_info"] for row in csv.DictReader(file)}
    assert list(stacks) == ["0:emb", "0:head"]
    assert __file__ in stacks["0:emb"].splitlines()[-1]
    assert set(trainmon.load(monitor.output_path).step) == {0, 1, 2}


def test_dump_keeps_anomaly_json_and_a_later_run_empties_nothing():
    config, path = {"alert": {"dump": True}}, OUTPUT / "anomaly_detected" / "rank0" / "anomaly.json"
    monitored_run(config)
    assert json.loads(path.read_text()) == {}
    monitored_run(config, 2, fault_at(1, "mixer.k", "forward"), mixer_net)
    first = json.loads(path.read_text())
    assert next(iter(first.values()))["tag_name"] == "0:mixer.k.output:0/rank0/actv"
    monitored_run(config)
    monitored_run(config, 2, fault_at(1, "last", "forward"), mixer_net)
    assert first.items() < json.loads(path.read_text()).items()
    assert [incident.name for incident in analyse(path.parents[1]).incidents] == ["last.output"]


def test_generate_metrics_within_and_after_a_step():
    model, optimizer = mlp_and_adamw()
    with TrainerMon({"format": "api"}).monitor_gnorm_with_ad(model, 1, optimizer) as monitor:
        output = model(torch.randn(3, 4))
        output.sum().backward()
        activations, gradients = monitor.generate_xy_metrics()
        row = activations["0:fc2.output:0/rank0/actv"]
        assert (row["max"].item(), row["shape"], row["dtype"]) == (output.max().item(), (3, 2), torch.float32)
        assert gradients["0:fc2.output:0/rank0/actv_grad"]["mean"] == 1
        reduced, unreduced = monitor.generate_wgrad_metrics()
        assert (reduced, unreduced["0:fc2.bias/rank0/acc_grad"]["mean"]) == ({}, 3)
        optimizer.step()
        assert monitor.generate_wgrad_metrics({})[0]["0:fc2.bias/rank0/post_grad"]["mean"] == 3
    assert not list(Path().iterdir())


def test_the_optimizer_is_found_when_none_is_given_and_reload_xy_switches_activations():
    model, optimizer = mlp_and_adamw()
    with TrainerMon({"wg_distribution": True}).monitor_gnorm_with_ad(model) as monitor:
        for step in range(4):
            train_step(*mlp_and_adamw())
            train_step(model, optimizer)
            monitor.reload_xy(step == 1)
    frame = trainmon.load(OUTPUT)
    assert set(frame.query("kind == 'grad_reduced'").step) == {0, 1, 2, 3}
    assert set(frame.query("kind == 'actv'").step) == {2}
