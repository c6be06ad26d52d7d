"""Training under CUDA graphs. With `--cuda` the graphs are real, and otherwise a stand-in replays their ops."""

import sys
import types

import pytest
import torch
import torch._inductor.compile_fx
from torch import nn

import trainmon
from tests.support import OUTPUT, graphs
from tests.support.harness import assert_harmless, rows_by_key, scalar, simple_loop, with_adamw
from tests.support.models import mlp
from tests.support.reference import assert_statistics
from trainmon import TrainerMon
from trainmon.analysis.report import analyse
from trainmon.collect.graph_replays import MAX_UNKNOWN_REPLAYS
from trainmon.engines import cuda_graphs

WARM_UP = 2


@pytest.fixture
def device(kernel, monkeypatch):
    if torch.empty(0).device.type == "cpu":
        graphs.stand_in(monkeypatch.setattr)
    return torch.empty(0).device.type


def build():
    model = mlp()
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True, capturable=model[0].weight.is_cuda)


def notes():
    return {note["name"]: note["reason"] for note in analyse(OUTPUT).not_observed}


class Graphed:
    """A loop in the form of torch's manual. `seen` maps (kind, name, step) to what each replay has left."""

    def __init__(self, holds_update=True, scales=False, clears=False, replays=4, spoil_at=None):
        self.holds_update, self.scales, self.clears = holds_update, scales, clears
        self.replays, self.spoil_at, self.seen = replays, spoil_at, {}

    def capture(self, model, optimizer):
        self.batch = torch.randn(5, 4)
        scaler = torch.amp.GradScaler(self.batch.device.type, 8.0, growth_interval=2, enabled=self.scales)

        def passes():
            self.loss = (model(self.batch) - self.batch.sum(1, keepdim=True)).square().mean()
            scaler.scale(self.loss).backward()
            self.loss = self.loss.detach()

        def update():
            scaler.step(optimizer)
            scaler.update()
            if self.clears:
                optimizer.zero_grad(set_to_none=False)

        with graphs.warming_up():
            for _ in range(WARM_UP):
                passes()
                update()
                optimizer.zero_grad()
        self.graph, self.update = torch.cuda.CUDAGraph(), update
        with torch.cuda.graph(self.graph):
            passes()
            if self.holds_update:
                update()

    def __call__(self, model, optimizer, run):
        self.capture(model, optimizer)
        for step in range(WARM_UP, WARM_UP + self.replays):
            self.batch.copy_(torch.randn(5, 4) * (float("nan") if step == self.spoil_at else 1))
            before = {name: one.detach().clone() for name, one in model.named_parameters()}
            self.graph.replay()
            if not self.holds_update:
                self.update()
            self.seen["scalars", "loss", step] = self.loss.clone()
            for name, one in model.named_parameters():
                found = {"param_origin": before[name], "param_updated": one, "grad_reduced": one.grad}
                for kind, tensor in {**found, "exp_avg": optimizer.state[one]["exp_avg"]}.items():
                    self.seen[kind, name, step] = tensor.detach().clone()

    def assert_recorded(self, frame, but=()):
        rows, losses = rows_by_key(frame), scalar(frame, "loss")
        assert sorted(losses) == list(range(WARM_UP + self.replays))
        for (kind, name, step), tensor in self.seen.items():
            if kind == "scalars":
                assert losses[step] == pytest.approx(tensor.item(), rel=1e-5)
            elif kind in but:
                assert (kind, name, step, None, None) not in rows
            else:
                assert_statistics(rows[kind, name, step, None, None], tensor, (kind, name, step))


@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.parametrize("holds_update", [True, False])
def test_each_replay_is_a_step_with_what_it_leaves_behind(device, holds_update, scales):
    loop = Graphed(holds_update, scales)
    frame = assert_harmless(build, loop)
    hidden = ["grad_reduced"] if holds_update and scales else []
    loop.assert_recorded(frame, but=hidden)
    assert set(notes()) == {"actv", "actv_grad", "grad_unreduced", "grad_norm", *hidden}
    assert all("CUDA graph" in reason for reason in notes().values())
    if scales:
        first = scalar(frame, "loss_scale")
        assert set(first.values()) <= {8.0, 16.0, 32.0, 64.0} and len(first) == WARM_UP + loop.replays


def test_gradients_that_the_graph_clears_are_named_and_not_recorded_as_zeros(device):
    loop = Graphed(clears=True)
    loop.assert_recorded(assert_harmless(build, loop), but=["grad_reduced"])
    assert "clears" in notes()["grad_reduced"]


@pytest.mark.parametrize("config", [{}, {"budget": 0.02}, {"collect": ["adam", "gradients", "timing"]}])
@pytest.mark.parametrize("holds_update", [True, False])
def test_a_long_healthy_run_of_replays_raises_no_alarm(device, holds_update, config):
    frame = assert_harmless(build, Graphed(holds_update, replays=150), config)
    assert frame.step.max() == WARM_UP + 149
    assert analyse(OUTPUT).incidents == []


def test_a_nan_within_a_replay_is_found_at_its_step_and_blamed_on_no_module(device):
    assert_harmless(build, Graphed(spoil_at=4))
    first = analyse(OUTPUT).incidents[0]
    assert (first.rule, first.step, first.module, first.candidates) == ("non_finite", 4, None, ["the model"])
    assert "CUDA graphs" in first.advice


def test_an_action_that_cannot_come_before_a_replayed_update_is_named(device):
    assert_harmless(build, Graphed(), {"alert": {"action": "stop"}})
    assert "CUDA graph" in notes()["alert.action"]


def test_a_graph_from_before_the_monitor_is_named(device):
    loop, (model, optimizer) = Graphed(), build()
    loop.capture(model, optimizer)
    with TrainerMon({}).set_monitor(model, optimizer) as monitor:
        for _ in range(MAX_UNKNOWN_REPLAYS):
            loop.graph.replay()
        (note,) = monitor._session.errors.listing()
    assert "call set_monitor first" in note["reason"]
    assert not hasattr(loop.graph.replay, "__wrapped__")


def blocks():
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 1))


@pytest.mark.parametrize("config", [{}, {"alert": {"action": "capture"}}])
@pytest.mark.parametrize("owner", ["torch", "transformer_engine"])
def test_graphed_callables_run_and_the_modules_around_them_are_recorded(device, owner, config, monkeypatch):
    library = types.ModuleType("transformer_engine.pytorch.graph")
    library._make_graphed_callables = torch.cuda.make_graphed_callables  # Both make the same check for hooks.
    monkeypatch.setitem(sys.modules, library.__name__, library)

    def loop(model, optimizer, run):
        helper = torch.cuda.make_graphed_callables if owner == "torch" else library._make_graphed_callables
        helper(model[1], (torch.randn(5, 4, requires_grad=True),))
        simple_loop()(model, optimizer, run)

    frame = assert_harmless(with_adamw(blocks), loop, config)
    assert sorted(set(frame.step)) == [0, 1, 2]
    assert {name.rpartition(".")[0] for name in frame[frame.kind == "actv"].name} == {"", "0", "1", "2"}
    assert len(frame[frame.kind == "grad_reduced"]) == 3 * 6
    assert notes() == dict.fromkeys(["1.0", "1.1"], "a CUDA graph replays them")


class ManagedLayer(nn.Sequential):
    """As Megatron's layers under `cuda_graph_impl="local"`, this one refuses to run with a pre-hook within it."""

    cudagraph_manager = None

    def __call__(self, x):
        assert not any(module._forward_pre_hooks.items() for module in self.modules())
        return self.forward(x)


def test_a_layer_with_megatrons_graph_manager_gets_no_hook():
    def make():
        layer = ManagedLayer(nn.Linear(4, 4))
        layer.cudagraph_manager = object()
        return nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 1))

    frame = assert_harmless(with_adamw(make), simple_loop())
    assert {name.rpartition(".")[0] for name in frame[frame.kind == "actv"].name} == {"", "0", "2"}
    assert notes() == {"1": "a CUDA graph replays them"}


@pytest.mark.slow
def test_code_compiled_for_cuda_graphs_stays_in_one_piece(kernel, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "is_possible", lambda: True)
    monkeypatch.setattr(trainmon.engines.compiler, "refusals", set())
    compiled, compile_fx = {}, torch._inductor.compile_fx.compile_fx

    def keep_graph(graph, *args, **kwargs):
        compiled[graph] = graph.code  # The real function calls itself with the same graph.
        return compile_fx(graph, *args, **kwargs) if torch.cuda.is_initialized() else graph.forward

    def loop(model, optimizer, run):
        torch.compiler.reset()
        simple_loop(steps=5)(torch.compile(model, mode="reduce-overhead"), optimizer, run)

    monkeypatch.setattr(torch._inductor.compile_fx, "compile_fx", keep_graph)
    frame = assert_harmless(with_adamw(blocks), loop)
    assert len(compiled) == 2 and "trainmon" not in [*compiled.values()][1]
    assert len(frame[frame.kind == "grad_reduced"]) == 5 * 6
    assert sorted(scalar(frame, "loss")) == sorted(scalar(frame, "grad_norm")) == list(range(5))
    assert "CUDA graph" in notes()["some activations"]
