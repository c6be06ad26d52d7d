"""The tab in a browser, on runs that are live, long, resumed or of many ranks."""

import copy
import math
import re
import time

import pytest
import torch
from playwright.sync_api import expect
from torch import nn
from torch.nn import functional

from tests.support import OUTPUT
from tests.support.browser import go_to, in_url, open_tab
from tests.support.depths import SPARSE, full_steps_at
from tests.support.events import tensorboard
from tests.support.models import mixer_net, mlp_and_adamw, monitored_run, train_step
from tests.support.tab import many_ranks, write_rows
from trainmon import TrainerMon
from trainmon.store.runs import QUIET_SECONDS

pytestmark = pytest.mark.slow

# The page's canvases hold no text that a test can find, so each text that is drawn is noted with its font.
NOTE_DRAWN_TEXT = """
const fillText = CanvasRenderingContext2D.prototype.fillText;
CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) {
  (this.canvas.drawn ??= []).push([String(text), this.font]);
  return fillText.call(this, text, ...rest);
};"""


def test_a_live_run_is_followed_through_a_pause_and_a_network_cut(page):
    model, optimizer = mlp_and_adamw()
    with tensorboard(["--logdir", "."]) as server, TrainerMon().set_monitor(model, optimizer) as monitor:

        def train(steps, scale=1.0):
            for _ in range(steps):
                train_step(model, optimizer, scale)
            monitor.flush()

        train(5)
        paused, tab = time.monotonic(), open_tab(page, server)
        expect(tab.locator("h1")).to_have_text("No incidents so far")
        expect(tab.locator(".verdict")).to_contain_text(re.compile(r"Running.*last heard from \d+ s ago"))
        in_url(page, "p.trainmon.run=")
        monitored_run({"output_dir": "newer"})
        tab.get_by_role("button", name="Refresh").click()
        expect(tab.get_by_label("Overlay")).to_contain_text("newer")

        page.route("**/plugin/trainmon/*", lambda route: route.abort("connectionreset"))
        expect(tab.get_by_role("status")).to_contain_text("TensorBoard does not answer")
        expect(tab.locator(".verdict")).to_contain_text("Steps 0 to 4")
        expect(tab.locator(".chart canvas")).to_have_count(2)
        page.unroute("**/plugin/trainmon/*")
        expect(tab.get_by_role("status")).to_have_count(0)

        page.wait_for_timeout(1000 * max(0, paused + QUIET_SECONDS + 3 - time.monotonic()))
        train(1, math.nan)
        expect(tab.locator("h1")).to_contain_text("at step 5")
        tab.get_by_role("button", name="Show among all layers").click()
        train(60)
        for _ in range(300):
            tab.get_by_role("application").press("Shift+ArrowRight")
            if "step 65" in tab.locator("output").inner_text():
                break
            page.wait_for_timeout(100)
        expect(tab.locator("output")).to_contain_text("step 65")
        go_to(tab, "Incidents")
        monitor.close()
        expect(tab.locator(".standing")).to_have_text("Finished after step 65")


def test_the_view_is_kept_in_the_url_and_back_undoes_a_change(page):
    def spoil(step, model):
        return {200: 1e4, 204: math.nan}.get(step, 1)

    model, optimizer = mlp_and_adamw()
    with TrainerMon({"collect": ["gradients"], "alert": {"rules": ["spike", "non_finite"]}}).set_monitor(
        model, optimizer
    ) as monitor:
        for step in range(400):
            train_step(model, optimizer, spoil(step, model))
            monitor.log(nearly_constant=1 + step / 1e7)
    page.add_init_script(NOTE_DRAWN_TEXT)
    with tensorboard(["--logdir", OUTPUT]) as server:
        tab = open_tab(page, server, incident="gone", other="lost")
        expect(tab.get_by_role("status")).to_have_text(
            ["There is no run lost here to overlay.", "This run has no incident gone."]
        )
        incidents = server.get("data/plugin/trainmon/incidents")["incidents"]
        assert [one["step"] for one in incidents] == [200, 204]
        expect(tab.locator(".chart canvas")).to_have_count(3)
        for one in reversed(incidents):  # The marks are 5 pixels apart, and their heads lie above the plot.
            box = tab.locator(".u-over").first.bounding_box()
            page.mouse.click(box["x"] + box["width"] * one["step"] / 399, box["y"] - 6)
            in_url(page, f"incident={one['id']}")
            expect(tab.locator(".incident h2")).to_contain_text(f"step {one['step']}")

        box = tab.locator(".u-over").first.bounding_box()
        page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 20)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] * 3 / 4, box["y"] + 20, steps=3)
        page.mouse.up()
        in_url(page, "from=")
        log = tab.get_by_role("button", name="Log").first
        was_pressed = log.get_attribute("aria-pressed")
        log.dblclick()
        expect(log).not_to_have_attribute("aria-pressed", was_pressed)
        tab.get_by_label("Add a scalar").select_option("nearly_constant")
        tab.get_by_role("button", name=re.compile("critical non_finite")).click()
        in_url(page, f"incident={incidents[1]['id']}")
        assert "from=" in page.url
        page.reload()
        expect(log).not_to_have_attribute("aria-pressed", was_pressed)
        canvas = tab.get_by_label("nearly_constant by step").locator("canvas")
        expect(canvas).to_have_count(1)
        page.wait_for_timeout(200)
        assert len({text for text, _ in canvas.evaluate("one => one.drawn") if text.startswith("1.0000")}) > 1

        tab.get_by_label("From step").fill("-3.7")
        tab.get_by_label("From step").press("Enter")
        expect(tab.get_by_label("From step")).to_have_value("0")
        go_to(tab, "Heat map")
        tab.get_by_role("application").click(button="right")
        tab.get_by_role("application").hover()
        expect(tab.locator("output")).to_contain_text("step")
        assert "lines=" not in page.url
        page.go_back()
        expect(tab.locator(".incident h2")).to_contain_text("non_finite")
        page.go_forward()
        expect(tab.get_by_label("Heat map", exact=True)).to_be_visible()


def test_layers_of_two_runs_and_the_label_of_a_row_among_many(page):
    def make(factor):
        blocks = [nn.ModuleDict({"q_proj": nn.Linear(4, 4), "v_proj": nn.Linear(4, 4)}) for _ in range(40)]
        blocks[25].v_proj.weight.data *= factor

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks, self.tail = nn.ModuleList(blocks), mixer_net()

            def forward(self, x):
                for block in self.blocks:
                    x = x + 0.05 * block.q_proj(x).tanh() * block.v_proj(x).tanh()
                return self.tail(x)

        return Net()

    def spoil(step, model):
        model.blocks[31].q_proj.bias.data[0] = math.nan if step == 11 else 0

    monitored_run({"output_dir": "all/exp_lr1e-3/monitor_output"}, 12, spoil, lambda: make(1))
    with full_steps_at({*range(4), 16}):
        monitored_run({"output_dir": "all/exp_lr1e-2/monitor_output", **SPARSE}, 20, None, lambda: make(100))
    page.add_init_script(NOTE_DRAWN_TEXT)
    with tensorboard(["--logdir", "all"]) as server:
        tab = open_tab(page, server)
        expect(tab.get_by_label("Timeline").locator(".legend").first).to_contain_text(
            re.compile("exp_lr1e-2.*full step", re.S)
        )
        go_to(tab, "Layers")
        panel = tab.get_by_label("Activation size", exact=True)
        expect(panel).to_contain_text("Furthest from their role: blocks.25.v_proj.output")
        tab.get_by_label("Overlay").select_option(index=1)
        tab.get_by_role("slider").fill("9")  # The last full step before it is shown, and the overlay follows.
        expect(panel).to_contain_text(re.compile("rms at step 3.*Dashed: exp_lr1e-3, at step 3", re.S))
        panel.get_by_role("button", name="q_proj.output").click()
        expect(panel.locator(".legend li")).to_have_count(1)
        expect(panel).not_to_contain_text("Furthest")

        go_to(tab, "Heat map")
        tab.get_by_label("Kind").select_option("param_origin")
        for label, step in (("From step", "6"), ("To step", "9")):
            tab.get_by_label(label).fill(step)
            tab.get_by_label(label).press("Enter")
        expect(tab.get_by_label("Heat map", exact=True)).to_contain_text("These steps have no rows of this kind")
        tab.get_by_role("button", name="Zoom out").click()

        tab.locator("header").get_by_label("Run", exact=True).select_option(index=1)
        go_to(tab, "Heat map")
        tab.get_by_label("Kind").select_option("param_origin")
        expect(tab.locator(".spot")).to_be_visible()
        tab.get_by_role("application").press("Enter")
        page.wait_for_timeout(200)
        drawn = tab.get_by_role("application").evaluate("one => one.drawn")
        assert {text.partition(" +")[0] for text, font in drawn if "bold" in font} == {"blocks.31.q_proj.bias"}


def test_a_long_overlay_has_a_value_under_each_point_of_the_pointer(page):
    for seed, run in enumerate(("0000aaaa", "0000bbbb")):
        norms = torch.rand(5000, generator=torch.Generator().manual_seed(seed)).add(1).tolist()
        write_rows(0, [("w", step, norm) for step, norm in enumerate(norms)], run=run)
    with tensorboard(["--logdir", OUTPUT]) as server:
        tab = open_tab(page, server, run="0000aaaa", other="0000bbbb")
        chart = tab.locator(".chart").nth(1)
        expect(chart.locator(".legend li")).to_have_count(2)
        for x in range(100, 110):
            chart.locator(".u-over").hover(position={"x": x, "y": 20})
            expect(chart.locator(".legend b")).to_have_text([re.compile(r"^[12]")] * 2)


def test_the_evidence_of_a_plateau_and_of_a_resume_and_the_facts_of_each_launch(page):
    def start(**config):
        model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        return model, optimizer, TrainerMon({"output_dir": config.pop("name"), **config}).set_monitor(model, optimizer)

    def train(model, optimizer, steps, labels_of):
        for x in torch.randn(steps, 32, 8):
            functional.cross_entropy(model(x), labels_of(x)).backward()
            optimizer.step()
            optimizer.zero_grad()

    torch.manual_seed(0)
    *parts, monitor = start(name="chance")
    with monitor:
        train(*parts, 300, lambda x: torch.randint(4, (32,)))
    monitored_run(
        {"output_dir": "remark"}, make_model=lambda: nn.Sequential(nn.BatchNorm1d(4, momentum=0.99), nn.Linear(4, 2))
    )
    start(name="idle")[2].close()
    *parts, monitor = start(name="resumed")
    with monitor:
        train(*parts, 10, lambda x: x[:, :4].argmax(1))
        monitor.reconfigure({"output_dir": "resumed", "ndigits": 5})
        train(*parts, 20, lambda x: x[:, :4].argmax(1))
        state = copy.deepcopy(monitor.state_dict())
    *parts, monitor = start(name="resumed", ndigits=4)
    with monitor:
        monitor.load_state_dict(state)
        train(*parts, 5, lambda x: x[:, :4].argmax(1))

    with tensorboard(["--logdir", "."]) as server:
        runs = {run["place"]: run["id"] for run in server.get("data/plugin/trainmon/runs")["runs"]}
        tab = open_tab(page, server, run=runs["resumed"])
        expect(tab.get_by_label("The two sides of the resume")).to_contain_text(
            re.compile("at step 30.*0.weight.*loss", re.S)
        )
        go_to(tab, "Run facts")
        changes = [re.compile("ndigits: .* → 5"), re.compile("ndigits: 5 → 4")]
        expect(tab.get_by_label("Changes of the config").locator("dd")).to_have_text(changes)
        expect(tab.get_by_label("Changes of the config").locator("dt")).to_have_text(
            ["Launch 1, step 10", "Launch 2, step 30"]
        )
        tab.get_by_label("Launch", exact=True).select_option("1")
        expect(tab.get_by_label("Config of launch 1, from step 10 on")).to_contain_text("ndigits5")
        page.set_viewport_size({"width": 390, "height": 800})
        page.wait_for_timeout(200)
        assert tab.locator("html").evaluate("root => root.scrollWidth <= root.clientWidth")
        page.set_viewport_size({"width": 1280, "height": 900})

        tab.locator("header").get_by_label("Run", exact=True).select_option(runs["idle"])
        expect(tab.get_by_label("Not observed")).to_contain_text("no step was observed")
        go_to(tab, "Incidents")
        expect(tab.locator("h1")).to_have_text("No step has been observed")

        tab.locator("header").get_by_label("Run", exact=True).select_option(runs["remark"])
        expect(tab.locator("h1")).to_have_text("No warnings: this run looks healthy")
        expect(tab.locator("ol.incidents li")).to_have_count(0)
        tab.get_by_role("button", name=re.compile(r"Show \d remark")).click()
        expect(tab.locator(".incident h2")).to_contain_text("info")

        tab.locator("header").get_by_label("Run", exact=True).select_option(runs["chance"])
        go_to(tab, "Checks")
        expect(tab.get_by_label("Cost")).to_contain_text("Monitoring added")
        tab.locator("tr", has_text="not_learning").get_by_role("button").first.click()
        expect(tab.locator(".incident .legend")).to_contain_text(f"chance {math.log(4):.4g}")


def test_the_odd_ones_of_1024_ranks_are_on_the_first_page(page):
    many_ranks(1024, slow=700, large=901)
    with tensorboard(["--logdir", OUTPUT]) as server:
        tab = open_tab(page, server, tab="ranks")
        expect(tab.locator("h2")).to_have_text("1,024 ranks: 1,024 finished; 2 odd")
        expect(tab.locator("tr.odd td:first-child")).to_have_text(["700", "901"])
        expect(tab.locator("tbody tr")).to_have_count(64)
        tab.get_by_label("Find").fill("1000")
        expect(tab.locator("tbody td:first-child")).to_have_text(["1000"])
