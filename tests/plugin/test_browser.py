"""The installed wheel, under a real TensorBoard, in headless Chromium, on a real run of two ranks."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect

from tests.support import OUTPUT, ROOT, with_path
from tests.support.browser import download, tab_of
from tests.support.events import tensorboard
from tests.support.models import mixer_net, monitored_run, train_step
from trainmon import TrainerMon

pytestmark = pytest.mark.slow

MARKUP = "=<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An environment in which trainmon is the wheel's."""
    folder = tmp_path_factory.mktemp("wheel")
    left_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "tests")
    shutil.copytree(ROOT, folder / "project", ignore=left_out)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder / "site"]
    subprocess.run([*install, folder / "project"], check=True)
    environment = with_path(folder / "site")
    script = "import trainmon_tb; print(trainmon_tb.__file__)"
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=folder).startswith(
        bytes(folder)
    )
    return environment


_training = {}


def train_on(rank, steps):
    """Goes on from where the last call stopped. At step 30 one module of rank 1 makes a NaN."""
    if not _training:
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(mixer_net())
        optimizer = torch.optim.AdamW(model.parameters())
        _training.update(model=model, optimizer=optimizer, monitor=TrainerMon().set_monitor(model, optimizer))
        torch.manual_seed(rank + 1)
    for step in steps:
        _training["model"].module.last.fault = "forward" if (step, rank) == (30, 1) else None
        _training["monitor"].log(loss=train_step(_training["model"], _training["optimizer"]))
    _training["monitor"].flush()


def stop_training(rank):
    _training["monitor"].close()
    _training.clear()


@pytest.mark.parametrize("options", [["--load_fast", "true"], ["--load_fast", "false", "--path_prefix", "/a/b"]])
def test_from_the_verdict_to_the_layer_and_into_the_stock_dashboards(options, two, installed, page):
    two(train_on, range(25))
    with tensorboard(["--logdir", OUTPUT, *options], installed) as server:
        page.goto(f"{server.url}#trainmon")
        tab = tab_of(page)
        expect(tab.get_by_role("heading", level=1)).to_have_text("No incidents so far")
        expect(tab.locator(".verdict")).to_contain_text("Running")

        two(train_on, range(25, 35))
        two(stop_training)
        expect(tab.get_by_role("heading", level=1)).to_have_text(re.compile("last.output, at step 30 on rank 1"))
        expect(tab.locator(".verdict")).to_contain_text("Steps 0 to 34 on 2 ranks")
        tab.get_by_role("button", name=re.compile("critical non_finite")).click()
        expect(tab.locator(".chain .good").last).to_contain_text("last.input")
        expect(tab.locator(".incident .legend")).to_contain_text("rank 0")

        tab.get_by_role("button", name="Show among all layers").click()
        tab.get_by_role("application").press("ArrowRight")
        tab.get_by_role("application").press("ArrowLeft")
        expect(tab.locator("output")).to_contain_text("last.output, step 30, rank 1: rms NaN")
        tab.get_by_role("application").press("ArrowUp")
        tab.get_by_role("application").press("Enter")
        expect(tab.get_by_label("Lines").locator(".legend")).to_contain_text("last.input")
        assert download(page, tab.get_by_label("Save the heat map as PNG")).startswith(b"\x89PNG")

        page.reload()
        expect(tab.get_by_label("Lines").locator(".legend")).to_contain_text("last.input")
        tab.get_by_role("button", name="Convert", exact=True).click()
        tab.get_by_role("button", name=re.compile(r"Convert \d+ kinds")).click()
        run = tab.get_by_role("status").locator("li", has_text="rank1").inner_text()
        assert len(server.points(run, "actv/first.output/max", lambda points: len(points) == 35)) == 35


def test_two_runs_by_logdir_spec_with_names_that_look_like_markup(installed, page):
    def make_named():
        model = torch.nn.Sequential()
        model.add_module(MARKUP, mixer_net())
        return model

    def spoil(step, model):
        model[0].first.fault = "forward" if step == 3 else None

    monitored_run({"output_dir": "good", "run_name": "good"}, 6, None, make_named)
    monitored_run({"output_dir": "bad"}, 6, spoil, make_named)
    with tensorboard(["--logdir_spec", "a:good,b:bad"], installed) as server:
        page.emulate_media(color_scheme="dark")
        page.goto(f"{server.url}#trainmon")
        tab = tab_of(page)
        expect(tab.get_by_role("heading", level=1)).to_contain_text(f"{MARKUP}.first.output")
        expect(tab.locator("html")).to_have_class("dark")
        tab.get_by_label("Overlay").select_option(index=1)
        expect(tab.locator(".incident .legend")).to_contain_text("good")
        expect(tab.get_by_label("Timeline").locator(".legend").first).to_contain_text("good")

        exported = json.loads(download(page, tab.get_by_role("button", name="JSON")))
        assert exported["incidents"] == server.get("data/plugin/trainmon/incidents")["incidents"]
        (row,) = csv.DictReader(download(page, tab.get_by_role("button", name="CSV")).decode().splitlines())
        assert (row["name"], row["step"], row["micro_step"]) == (f"'{MARKUP}.first.output", "3", "0")
        expect(tab.locator(".incident h2")).to_contain_text("micro step 0")
        expect(tab.get_by_label("Timeline").locator(".legend").first).to_contain_text("NaN in b")
        assert download(page, tab.get_by_label("Save Loss as PNG")).startswith(b"\x89PNG")

        tab.get_by_label("To step").fill("2")
        tab.get_by_label("To step").press("Enter")
        expect(tab.get_by_label("Ranked incidents")).to_contain_text("No incident passes")
        expect(tab.get_by_label("The chosen incident")).to_have_count(0)
        tab.get_by_role("button", name="Run facts").click()
        expect(tab.locator("main")).to_contain_text(torch.__version__)
        expect(tab.locator("main")).to_contain_text("flags.deterministic")

        for folder in ("good", "bad"):
            shutil.move(folder, f"moved {folder}")
        tab.get_by_role("button", name="Refresh").click()
        expect(tab.get_by_role("heading", level=1)).to_have_text("No monitor output here yet")


def test_a_crashed_run_is_not_called_healthy_and_its_resume_keeps_the_crash(installed, page):
    model = mixer_net()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(KeyError), TrainerMon().set_monitor(model, optimizer) as monitor:
        train_step(model, optimizer)
        state = monitor.state_dict()
        train_step(model, optimizer)
        raise KeyError(MARKUP)
    with tensorboard(["--logdir", OUTPUT], installed) as server:
        page.goto(f"{server.url}#trainmon")
        tab = tab_of(page)
        expect(tab.get_by_role("heading", level=1)).to_contain_text("the process, at step 2 on rank 0 (crashed)")
        expect(tab.locator(".verdict.critical")).to_contain_text("Crashed at step 2 (KeyError)")
        expect(tab.locator(".split")).to_contain_text(MARKUP)

        with TrainerMon().set_monitor(model, optimizer) as monitor:
            monitor.load_state_dict(state)
            train_step(model, optimizer)
        page.locator("button.reload-button").click()
        expect(tab.get_by_role("heading", level=1)).to_have_text(
            "Launch 1 crashed at step 2; no warning since the resume"
        )
        expect(tab.locator("ol.incidents")).to_contain_text("launch 1, abandoned")
        expect(tab.get_by_label("Stack")).to_contain_text("test_browser.py")
        expect(tab.get_by_label("Timeline").locator(".legend").first).to_contain_text("resume")
        plot = tab.locator(".u-over").first
        plot.hover(position={"x": plot.bounding_box()["width"] - 2, "y": 20})
        expect(tab.locator("figcaption").first).to_contain_text("crashed at step 2 in launch 1")

        # A killed launch leaves its monitor open, and a process that is gone.
        file = next(one for one in OUTPUT.glob("*/status.json") if "KeyError" in one.read_text())
        status, run = json.loads(file.read_text()), json.loads(file.with_name("run.json").read_text())
        gone = {**status["process"], "seconds_after_boot": 0}
        file.write_text(json.dumps({**status, "ending": None, "is_closed": False, "process": gone}))
        file.with_name("run.json").write_text(json.dumps({**run, "closed": None}))
        tab.get_by_role("button", name="Refresh").click()
        expect(tab.get_by_role("heading", level=1)).to_contain_text("Launch 1 was killed at step 2")
        expect(tab.locator(".incident h2")).to_contain_text("killed at step 2, rank 0, launch 1")


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_a_report_opens_with_no_server_and_no_network(theme, two, page, cli):
    two(train_on, range(40))
    two(stop_training)
    for file in OUTPUT.glob("*/run.json"):
        stored = json.loads(file.read_text())
        stored["config"]["run_name"] = f"</script></title><!--{MARKUP}"
        file.write_text(json.dumps(stored))
    assert cli("report", OUTPUT)[0] == 0
    incident = json.loads(cli("anomaly-analyse", OUTPUT, "--json")[1])["lead"]
    shutil.rmtree(OUTPUT)
    requests = []
    page.on("request", lambda request: requests.append(request.url.partition(":")[0]))
    page.emulate_media(color_scheme=theme)
    page.goto(Path("report.html").absolute().as_uri())

    expect(page.locator("h1")).to_have_text("First to break: last.output, at step 30 on rank 1 (non_finite)")
    expect(page.locator(".message")).to_have_text(incident["message"])
    expect(page.locator("header")).to_contain_text(MARKUP)
    expect(page.locator(".chart canvas")).to_have_count(3)
    expect(page.locator("html.dark")).to_have_count(int(theme == "dark"))
    page.locator(".chain button").first.click()
    expect(page.locator(".incident figcaption")).not_to_contain_text("last.output")
    expect(page.locator(".incident canvas")).to_have_count(1)
    page.get_by_role("button", name="Ranks", exact=True).click()
    expect(page.locator("tbody tr").first).to_contain_text("origin of non_finite")
    page.get_by_role("button", name="Checks").click()
    expect(page.locator("tbody tr").first).to_contain_text("non_finite")
    page.get_by_role("button", name="Run facts").click()
    expect(page.locator("main")).to_contain_text(torch.__version__)
    assert set(requests) <= {"file", "data"}


def test_a_report_that_would_be_too_large_keeps_the_verdict_and_says_what_it_lacks(page, cli, monkeypatch):
    monkeypatch.setattr("trainmon_tb.report.MOST_BYTES", 1)
    monitored_run(steps=3, before_step=lambda step, model: float("nan") if step == 2 else 1)
    assert cli("report", OUTPUT, "-o", "no/such/folder.html")[0] == 2
    assert cli("report", OUTPUT, "-o", ".")[0] == 0
    page.goto(Path("report.html").absolute().as_uri())
    expect(page.locator("h1")).to_contain_text("at step 2")
    expect(page.locator(".incident")).to_contain_text("This was left out to keep the report small.")
