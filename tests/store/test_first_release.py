"""A two-rank run with `setup` and every signal, as the first release stored it, with that release's report on it."""

import json
import shutil

import pytest

import trainmon
from tests.support import DATA
from tests.support.tab import Tab
from trainmon.analysis.report import analyse

STORED = DATA / "format_1_signals"


@pytest.fixture
def stored():
    return shutil.copytree(STORED, "stored")


def test_every_row_loads(stored, caplog):
    frame, files = trainmon.load(stored), list(STORED.glob("*/*.csv"))
    assert len(frame) == sum(len(path.read_text().splitlines()) - 1 for path in files)
    assert set(frame.kind) == {path.name.rpartition("_")[0] for path in files} > {"adam", "attention", "moe"}
    assert (set(trainmon.load(stored, merge=True).kind), caplog.records) == (set(frame.kind), [])


@pytest.mark.parametrize("rescan", [False, True])
def test_the_incidents_are_those_that_the_first_release_found(stored, rescan):
    then, now = json.loads((STORED / "analysis.json").read_text()), analyse(stored, rescan=rescan).to_dict()
    assert set(now["checked"]["rules"]) >= set(then["checked"]["rules"])
    # A rescan reads the values from the CSV files, which round them.
    keys = [key for key in then["incidents"][0] if not (rescan and key in ("value", "expected", "chain"))]
    assert [[one[key] for key in keys] for one in now["incidents"]] == [
        [one[key] for key in keys] for one in then["incidents"]
    ]
    assert (now["notes"], now["not_observed"]) == ([], [])


def test_the_tab_and_csv2tb_open_it(stored, cli):
    tab = Tab(stored)
    assert {"adam", "attention", "moe", "spectrum"} <= tab.settled()["ops"].keys()
    (attempt,) = tab.get("facts")["attempts"]
    assert (attempt["ranks"], attempt["setup"]["dtype"]) == ([0, 1], "torch.float32")
    status, output, errors = cli("csv2tb", stored)
    assert (status, errors) == (0, "")
    assert "Converted 2 ranks" in output
