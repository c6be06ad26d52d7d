"""Output that msProbe wrote (tests/data/msprobe), read by trainmon."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import trainmon
from tests.support import DATA, rank_folders
from tests.support.events import points_in
from trainmon.analysis.report import analyse


def drop_columns(output, names):
    for path in output.glob("*/*.csv"):
        rows = list(csv.DictReader(path.read_text().splitlines()))
        with path.open("w") as file:
            writer = csv.DictWriter(file, [key for key in rows[0] if key not in names], extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)


@pytest.mark.parametrize("form", ["whole", "rescan", "CSV alone", "findings alone", "-d", "rank folder"])
def test_the_nan_of_the_ddp_sample_begins_in_act_on_rank_1(form, msprobe_sample, cli):
    output = msprobe_sample("26.2.0-ddp-nan")
    arguments = {
        "rescan": [output, "--rescan"],
        "-d": ["-d", output / "anomaly_detected"],
        "rank folder": list(output.glob("*-rank1-*")),
    }.get(form, [output])
    for folder in {"CSV alone": [output / "anomaly_detected"], "findings alone": rank_folders(output)}.get(form, ()):
        shutil.rmtree(folder)
    status, printed, _ = cli("anomaly-analyse", *arguments, "--json", "-o", "result")
    (incident,) = json.loads(printed)["incidents"]
    assert (status, incident["kind"], incident["name"], incident["rank"], incident["step"]) == (
        0,
        "actv",
        "act.output",
        1,
        2,
    )
    assert incident["ranks"] == ([1] if form == "rank folder" else [0, 1])

    theirs = json.loads(next(DATA.glob("msprobe/26.2.0-ddp-nan/*/*/rank1/anomaly.json")).read_text())
    (ours,) = json.loads(Path("result/anomaly_analyse.json").read_text()).values()
    assert list(ours) == list(next(iter(theirs.values())))
    assert ours["tag_name"] == "0:act.output:0/rank1/actv"


@pytest.mark.parametrize("sample", ["26.2.0-placeholders", "26.2.0-full", "1.2.2-full"])
@pytest.mark.parametrize("dropped", [(), ("shape", "dtype"), ("shape", "dtype", "nans", "zeros")], ids=len)
def test_placeholder_rows_raise_no_alarm(sample, dropped, msprobe_sample):
    output = msprobe_sample(sample)
    assert "nan,nan" in next(output.glob("*/actv_grad_1-1.csv")).read_text()
    drop_columns(output, dropped)
    assert analyse(output, rescan=True).incidents == []
    assert not trainmon.load(output, kinds=["actv", "actv_grad"]).norm.isna().any()


def test_stored_alarms_on_placeholders_are_no_incident(msprobe_sample):
    output = msprobe_sample("26.2.0-placeholders")
    stored = output / "anomaly_detected" / "rank0" / "anomaly.json"
    assert "AnomalyNan" in stored.read_text()
    assert analyse(output).incidents == analyse(stored.parent).incidents == []
    stored.write_text(stored.read_text().replace("'nans'", "'norm'"))
    assert analyse(stored.parent).incidents == []


def test_malformed_collective_rows_are_skipped_with_a_note(msprobe_sample, cli):
    output = msprobe_sample("26.2.0-ddp-cc-csv")
    for command in ("anomaly-analyse", "csv2tb"):
        status, _, notes = cli(command, output)
        assert (status, notes.count("skipped 3 malformed rows; line 2 has 'all_reduce'")) == (0, 2)
    assert analyse(output).incidents == []


def test_wrapper_rows_are_dropped_and_moments_shifted(msprobe_sample):
    frame = trainmon.load(msprobe_sample("26.2.0-ddp-nan"), ranks=1)
    assert sorted(frame.query("kind == 'actv' and step == 2").name) == [
        f"{module}.{side}" for module in ("", "act", "fc1", "fc2") for side in ("input", "output")
    ]
    moments = frame.query("kind == 'exp_avg' and name == 'fc1.weight'")
    assert (list(moments.step), moments.norm.iloc[1]) == ([0, 1], 0.30894)


def test_stored_turbulence_findings_are_ranked(msprobe_sample):
    (incident,) = analyse(msprobe_sample("26.2.0-full")).incidents
    assert (incident.rule, incident.name, incident.count) == ("AnomalyTurbulence", "dec.layers.0.qkv.output", 5)
    assert (incident.value, incident.expected) == pytest.approx((-0.0236779, 0.0078147), rel=1e-4)


def test_csv2tb_takes_every_kind(msprobe_sample, cli):
    for sample in ("26.2.0-full", "1.2.2-full", "26.2.0-mbs-merged"):
        assert cli("csv2tb", msprobe_sample(sample), "-o", "converted")[::2] == (0, "")
    full, accumulated, old = (points_in(folder) for folder in sorted(Path("converted").glob("*/rank0")))
    assert full["attention_hook/dec.layers.0.core.attention/entropy"] == [(1, pytest.approx((0.955624 + 0.942426) / 2))]
    assert full["linear_hook/head.linear/sr"] == [(1, pytest.approx(2.002058))]
    assert full["other/head.bias/mean"] == [(1, pytest.approx(0.727273))]
    assert full["actv/emb.input/max"] == [(1, 10)]
    assert old["param_origin/emb.weight/norm"] == [(1, pytest.approx(3.43149))]
    assert accumulated["grad_unreduced/fc2.bias/norm"][0] == (0, pytest.approx(3.20554238))
    assert [step for step, _ in accumulated["exp_avg/fc2.bias/norm"]] == [0, 1, 2]


def test_two_launches_in_one_folder_are_two_runs(msprobe_sample):
    output = msprobe_sample("26.2.0-ddp-nan")
    for rank, folder in enumerate(sorted(output.glob("Dec*"))):
        shutil.copytree(folder, output / f"Dec25_13-20-0{rank}-rank{rank}-0000000{rank}")
    report = analyse(output)
    assert (report.run, report.ranks, report.other_runs) == ("00000000", {0, 1}, ["Dec25_13-19-08-e86b2eff"])
