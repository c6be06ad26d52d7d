"""CSV files as spreadsheets and crashes leave them."""

import csv
import io
import re

import pandas as pd
import pytest

import trainmon
from tests.support import OUTPUT, rank_folder
from tests.support.models import fault_at, mixer_net, monitored_run
from trainmon.analysis.report import analyse


def resaved(text, delimiter=",", decimal=".", **options):
    rows = [[re.sub(r"^(-?\d+)\.(?=\d+(e-?\d+)?$)", rf"\1{decimal}", cell) for cell in row] for row in rows_of(text)]
    return written(rows, delimiter=delimiter, **options)


def rows_of(text):
    return list(csv.reader(io.StringIO(text)))


def written(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


FORMS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: resaved(text).encode(),
    "CRLF and no last line end": lambda text: resaved(text).rstrip().encode(),
    "UTF-16 with tabs": lambda text: resaved(text, "\t").encode("utf-16"),
    "semicolons": lambda text: resaved(text, ";").encode(),
    "semicolons and decimal commas": lambda text: resaved(text, ";", ",").encode(),
    "quoted decimal commas": lambda text: resaved(text, ",", ",", lineterminator="\n").encode(),
    "all quoted": lambda text: resaved(text, quoting=csv.QUOTE_ALL).encode(),
    "title row": lambda text: ("sep=;\nMy run; März\n\n" + resaved(text, ";", ",")).encode("cp1252"),
    "empty rows": lambda text: text.replace("\n", "\n\n,,,,\n").encode(),
    "capitals": lambda text: text.replace("name,step", "Name, Step", 1).replace("e-", "E-").encode(),
    "columns reversed": lambda text: written(row[::-1] for row in rows_of(text)).encode(),
    "rows sorted": lambda text: written([rows_of(text)[0], *sorted(rows_of(text)[1:])]).encode(),
    "a column of remarks": lambda text: written([*row, "remark"] for row in rows_of(text)).encode(),
}


@pytest.fixture
def run():
    monitored_run(None, 3, fault_at(1, "mixer.k", "backward"), mixer_net)
    return rank_folder()


@pytest.mark.parametrize("form", FORMS)
def test_a_file_saved_again_gives_the_clean_file_s_result(run, form, caplog):
    frame, report = trainmon.load(OUTPUT), analyse(OUTPUT, rescan=True).to_dict()
    caplog.clear()
    for path in run.glob("*.csv"):
        path.write_bytes(FORMS[form](path.read_text()))
    pd.testing.assert_frame_equal(trainmon.load(OUTPUT), frame, check_like=True)
    assert (analyse(OUTPUT, rescan=True).to_dict(), caplog.records) == (report, [])


@pytest.mark.parametrize("cut", [1, 2, 30])
def test_a_torn_last_line_is_skipped_with_a_note(run, cut, caplog):
    rows, path = len(trainmon.load(OUTPUT)), run / "param_updated_0-99.csv"
    path.write_bytes(path.read_bytes()[:-cut])
    assert len(trainmon.load(OUTPUT)) == rows - 1
    assert "param_updated_0-99.csv: skipped its last line" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0", "not a text file"),
        (b"city,people\nOslo,700000\n", "no header with the columns 'name' and 'step'"),
        (b"vpp_stage,name,step,norm\n0,w,1,abc\n", "line 2 has 'abc' for norm"),
        (b"vpp_stage,name,step,norm\n0,w,1.5,1\n", "line 2 has '1.5' for step"),
        (b"vpp_stage,name,step,norm\n0,w,1\n", "line 2 has 3 cells"),
        (b'vpp_stage,name,step,norm\n0,w,1,"1,234"\n', "'1,234' for norm, which is not clearly a number"),
        (b"name,step,norm,norm\nw,1,1,2\n", "'norm' is there twice"),
    ],
)
def test_a_bad_file_is_named_with_its_cause_and_the_rest_is_read(run, content, cause):
    (run / "exp_avg_0-99.csv").write_bytes(content)
    report = analyse(OUTPUT, rescan=True)
    (note,) = report.notes
    assert "exp_avg_0-99.csv" in note and cause in note
    assert report.incidents[0].name == "mixer.k.input"
    assert (run / "exp_avg_0-99.csv").read_bytes() == content


def test_the_rest_of_a_file_says_what_a_mark_between_thousands_is(run):
    (run / "extra_0-9.csv").write_text("name;step;norm;numel\na;1;1.234;1.000\nb;1;0,5;2.500\nc;1;1,234;7\n")
    frame = trainmon.load(OUTPUT, kinds="extra")
    assert (list(frame.norm), list(frame.numel)) == ([1234, 0.5, 1.234], [1000, 2500, 7])


@pytest.mark.parametrize("damage", ["missing", "cut after the first line", "torn", "garbage"])
def test_what_the_journal_has_not_judged_is_judged_from_the_csv_files(run, damage):
    expected, path = analyse(OUTPUT).to_dict()["incidents"], run / "anomalies.jsonl"
    data = path.read_bytes()
    path.unlink()
    if damage != "missing":
        path.write_bytes({"torn": data[:-9], "garbage": b"[1]\n"}.get(damage, data.splitlines(True)[0]))
    assert analyse(OUTPUT).to_dict()["incidents"] == expected


def test_stored_findings_are_used_without_reading_what_they_cover(run):
    for path in run.glob("actv*.csv"):
        path.unlink()
    assert analyse(OUTPUT).incidents[0].name == "mixer.k.input"
    assert analyse(OUTPUT, rescan=True).incidents[0].kind == "grad_unreduced"
