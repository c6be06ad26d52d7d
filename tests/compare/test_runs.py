"""`trainmon compare` on real runs, and the set-up that it rests on."""

import json
import os
import shutil
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed import fsdp

from tests.support import DATA, OUTPUT
from tests.support.depths import SPARSE, full_steps_at
from tests.support.models import monitored_run
from trainmon import TrainerMon
from trainmon.analysis.report import analyse

UNSEEN = "the runs may have parted unseen; these were last compared, and alike: "


def train(output, act=nn.GELU, last="last", wrap=lambda model: model, autocast=False, rank=0, ranks=1, rate=1e-2):
    torch.manual_seed(0)
    layers = {"first": nn.Linear(4, 16), "middle": nn.Linear(16, 16), "act": act(), last: nn.Linear(16, 2)}
    model = wrap(nn.Sequential(OrderedDict(layers)))
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    with TrainerMon({"output_dir": output, "step_count_per_record": 4}).set_monitor(model, optimizer) as monitor:
        for _ in range(6):
            x = torch.randn(8, 4).chunk(ranks)[rank]
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, autocast):
                loss = (model(x) - x[:, :2]).square().mean()
            loss.backward()
            optimizer.step()
            monitor.log(loss=loss)


@pytest.fixture
def compare(cli):
    def run(*arguments):
        status, printed, _ = cli("compare", "a", "b", "--json", *arguments)
        result = json.loads(printed)
        table = cli("compare", "a", "b", *arguments)
        assert status == table[0] == result["differ"]
        assert ("First to part" in table[1]) == bool(result["first"])
        return result

    train("a")
    return run


def place(result):
    return result["first"]["step"], result["first"]["kind"], result["first"]["name"]


def test_the_same_seed_twice_does_not_differ(compare):
    train("b")
    result = compare("--rtol", "0")
    assert (result["differ"], result["setup"], result["largest_gap"], result["steps"]["count"]) == (False, [], 0, 6)


def test_a_changed_layer_is_the_first_to_part(compare):
    train("b", act=nn.SiLU)
    result = compare()
    assert place(result) == (0, "actv", "act.output")
    assert result["setup"] == [{"key": "modules.act", "a": "GELU(approximate='none')", "b": "SiLU()"}]
    assert [line["step"] for line in result["growth"]] == list(range(6))
    assert result["growth"][0]["parted"] < result["growth"][-1]["parted"]


def test_another_learning_rate_shows_in_the_set_up_and_first_in_the_update(compare):
    train("b", rate=2e-2)
    result = compare()
    assert (place(result)[:2], result["setup"][0]["key"]) == ((0, "param_updated"), "optimizers.0.group0.lr")


def test_bf16_parts_from_fp32_at_the_first_product(compare):
    train("b", autocast=True)
    assert place(compare()) == (0, "actv", "first.output")
    assert compare("--rtol", "1")["differ"] is False


@pytest.mark.slow
def test_eager_and_compiled_agree(compare):
    torch._dynamo.reset()
    train("b", wrap=lambda model: torch.compile(model, backend="aot_eager"))
    result = compare()
    assert (result["differ"], result["setup"], result["rows"] > 300) == (False, [], True)


def train_sharded(rank, act):
    train("b", act, wrap=fsdp.fully_shard, rank=rank, ranks=2)


@pytest.mark.slow
def test_one_process_agrees_with_fsdp2_through_the_merged_shards(compare, two):
    two(train_sharded, nn.GELU)
    result = compare()
    assert (result["differ"], result["setup"], result["rows"] > 150) == (
        False,
        [{"key": "ranks", "a": 1, "b": 2}],
        True,
    )
    two(train_sharded, nn.SiLU)
    assert place(compare()) == (0, "scalars", "loss")


@pytest.mark.parametrize("rule", ["last=head", r"re:^la(st)\b=head"])
def test_a_renamed_module_is_matched_by_a_mapping(compare, rule):
    train("b", last="head")
    assert compare()["only_in_a"] == ["last.bias", "last.weight"]
    assert (compare("--map", rule)["differ"], compare("--map", rule)["setup"]) == (False, [])


def test_msprobes_runs_compare(cli, msprobe_sample):
    folder = msprobe_sample(min(path.name for path in (DATA / "msprobe").iterdir() if path.is_dir()))
    assert cli("compare", folder, folder, "--rtol", "0")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "absent"], "absent: no such file or folder"),
        (["a", "file"], "one is a file and one a folder"),
        (["a", "a", "--map", "x"], "not of the form OLD=NEW"),
        (["a", "a", "--map", "re:(=x"], "--map: 're:(=x'"),
        (["a", "a", "--map", "re:^=x"], "no statistic of a tensor in common"),
        (["a", "a", "--rtol", "nan"], "not a number from 0"),
        (["a", "a", "--run-b", "x"], "no run 'x'"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, message):
    train("a")
    Path("file").touch()
    status, _, error = cli("compare", *arguments)
    assert (status, error.count("\n"), message in error) == (2, 1, True)


SCRIPT = """
import torch, trainmon
model = torch.nn.Linear(2, 2)
torch.manual_seed(7)
trainmon.TrainerMon().set_monitor(model, torch.optim.SGD([{"params": model.parameters(), "token": "hunter2"}])).close()
"""


@pytest.mark.slow
def test_the_set_up_has_the_scripts_commit_and_no_secret():
    Path("project").mkdir()
    Path("project/train.py").write_text("")
    git = ["git", "-C", "project", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test", "--no-gpg-sign"]):
        subprocess.run([*git, *arguments], check=True)
    Path("project/train.py").write_text(SCRIPT)
    environment = {**os.environ, "HF_TOKEN": "hunter2", "NCCL_ALGO": "Ring"}
    subprocess.run([sys.executable, "project/train.py"], check=True, env=environment)
    text = next(OUTPUT.glob("*/run.json")).read_text()
    setup, commit = json.loads(text)["setup"], subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert (setup["git"], setup["seed"]) == ({"commit": commit, "is_dirty": True}, 7)
    assert (setup["environment"]["NCCL_ALGO"], "hunter2" in text) == ("Ring", False)


def train_with_a_flag_on_one_rank(rank):
    torch.backends.cudnn.benchmark = rank == 1
    train(OUTPUT, wrap=lambda model: nn.parallel.DistributedDataParallel(model.to(torch.manual_seed(rank).device)))
    torch.backends.cudnn.benchmark = False


@pytest.mark.slow
def test_ranks_that_differ_in_set_up_give_an_incident_but_not_for_their_seeds(two):
    two(train_with_a_flag_on_one_rank)
    (incident,) = analyse(OUTPUT).incidents
    assert (incident.rule, incident.rank) == ("setup_mismatch", 1)
    assert incident.message == "flags.cudnn_benchmark is True on rank 1, and False on rank 0."


def test_what_cannot_be_compared_is_named_and_never_passes(cli):
    monitored_run({"output_dir": "a", "ops": "norm"}, 5)
    monitored_run({"output_dir": "b", "ops": "max"}, 5)
    monitored_run({"output_dir": "c", "collect": "gradients"}, 3)
    assert cli("compare", "a", "b")[0] == 2
    status, _, notes = cli("compare", "a", "c")
    assert (status, "A has steps 0 to 4, and B 0 to 2" in notes, "alike: actv, actv_grad" in notes) == (0, True, True)


def test_a_run_whose_first_rank_has_no_csv_file_is_refused(cli):
    for name in "ab":
        shutil.copytree(DATA / "format_1_sharded", name)
    for path in Path("b").glob("*-rank0-*/*.csv"):
        path.unlink()
    status, _, said = cli("compare", "a", "b")
    assert (status, "first rank has no CSV files" in said) == (2, True)


@pytest.mark.parametrize("scale", [1, 2])
def test_runs_with_other_full_steps_are_compared_on_what_both_have(scale, cli):
    for output, full in (("a", {0, 2}), ("b", {0, 3})):
        with full_steps_at(full):
            factor = scale if output == "b" else 1
            monitored_run(
                {**SPARSE, "output_dir": output}, 6, lambda step, _, factor=factor: factor if step == 4 else 1
            )
    result = json.loads(cli("compare", "a", "b", "--json")[1])
    assert (result["differ"], result["steps"]["count"]) == (scale == 2, 6)
    assert scale == 1 or (result["first"]["step"], result["first"]["name"]) == (4, "loss")


def test_runs_that_part_in_a_step_without_tensors_say_so(cli):
    for output, interval in (("a", 4), ("b", 2)):
        config = {"output_dir": output, "record_interval": interval}
        monitored_run(config, 8, lambda step, _, output=output: 2 if (output, step) == ("b", 5) else 1)
    result = json.loads(cli("compare", "a", "b", "--json")[1])
    assert result["notes"] == [
        "the runs wrote the tensors of different steps; only the steps that both recorded are compared",
        f"{UNSEEN}actv, actv_grad, exp_avg, exp_avg_sq, grad_reduced, grad_unreduced, param_origin, param_updated "
        "at step 4",
    ]


@pytest.mark.parametrize(
    ("full", "lapses"),
    [
        (range(9), "actv, param_origin, param_updated at step 4"),
        ({0}, "actv at step 4; param_origin, param_updated at step 0"),
    ],
    ids=["thinned", "sentinel"],
)
def test_runs_that_part_after_a_gap_say_when_each_kind_was_last_alike(full, lapses, cli):
    def nudge(step, model):
        if step == 5:
            model.fc1.bias.data.add_(1e-3)

    for output, before_step in (("a", None), ("b", nudge)):
        config = {**SPARSE, "output_dir": output, "record_interval": 4, "collect": ["activations", "parameters"]}
        with full_steps_at(full):
            monitored_run(config, 9, before_step)
    result = json.loads(cli("compare", "a", "b", "--json", "--rtol", "1e-3")[1])
    assert (result["first"]["step"], result["notes"]) == (8, [UNSEEN + lapses])


def test_the_gap_is_followed_over_the_steps_that_have_tensors(cli):
    for output in "ab":
        config = {"output_dir": output, "record_interval": 7}
        monitored_run(config, 30, lambda step, _, output=output: 2 if (output, step) == ("b", 5) else 1)
    result = json.loads(cli("compare", "a", "b", "--json")[1])
    assert [line["step"] for line in result["growth"]] == [5, 7, 14, 21, 28]
