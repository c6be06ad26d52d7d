"""The signals for large models, against float64 references. Each also leaves training and the RNG as they were."""

import math
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import trainmon
from tests.support import OUTPUT
from tests.support.harness import Plain, assert_harmless, simple_loop, with_adamw
from tests.support.models import mlp, mlp_and_adamw, monitored_run, train_step
from trainmon.analysis.report import analyse
from trainmon.schema import kinds


def rows_of(frame, kind, step=None):
    rows = frame[(frame.kind == kind) & ((frame.step == step) | (step is None))]
    return {row["name"]: row for row in rows.to_dict("records")}


def assert_measures(row, expected, rel=1e-4):
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=rel, abs=1e-6)


def measured(make_model, shape, config):
    """The rows of three steps, and the model as the last left it."""
    models = []
    build = with_adamw(lambda: models.append(make_model()) or models[-1])
    return assert_harmless(build, simple_loop(shape=shape), config), models[-1]


def histogram(values):
    inner = np.histogram(values.clip(-1, 1)[values.abs() <= 1 + 1e-5], 30, (-1, 1))[0]
    return np.array([(values < -1 - 1e-5).sum(), *inner, (values > 1 + 1e-5).sum()])


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"amsgrad": True, "betas": (0.5, 0.9)}])
@pytest.mark.parametrize("has_scaler", [False, True])
def test_adam(options, has_scaler):
    kept = {}

    def build():
        model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
        return model, torch.optim.Adam(model.parameters(), eps=1e-2, **options)

    def loop(model, optimizer, run):
        weight, scaler = model[0].weight, torch.amp.GradScaler("cpu", 256.0, enabled=has_scaler)
        for _ in range(4):
            optimizer.zero_grad()
            run.backward(model(torch.randn(5, 4)).square().mean(), scaler)
            kept["gradient"] = weight.grad.double() / scaler.get_scale()
            kept["before"] = {key: value.double() for key, value in optimizer.state[weight].items()}
            scaler.step(optimizer)
            scaler.update()
        kept["after"] = {key: value.double() for key, value in optimizer.state[weight].items()}

    frame = assert_harmless(build, loop, {"collect": ["adam"]})
    betas, after, gradient = options.get("betas", (0.9, 0.999)), kept["after"], kept["gradient"]
    first, second = after["exp_avg"] / (1 - betas[0] ** 4), after["exp_avg_sq"] / (1 - betas[1] ** 4)
    root = (after.get("max_exp_avg_sq", after["exp_avg_sq"]) / (1 - betas[1] ** 4)).sqrt()
    expected = {
        "mg_direction": (gradient.sign() == kept["before"]["exp_avg"].sign()).double().mean().item(),
        "gradient_to_moment": (gradient.square() / second.clamp(min=1e-4)).mean().sqrt().item(),
        "under_eps": (root < 1e-2).double().mean().item(),
    }
    assert 0 < expected["under_eps"] < 1
    assert_measures(rows_of(frame, "adam", 3)["0.weight"], expected)
    for kind, values in (("adam_update", first / (root + 1e-2)), ("adam_ratio", first / root)):
        row = rows_of(frame, kind, 3)["0.weight"]
        assert [row[name] for name in kinds.BIN_COLUMNS] == histogram(values).tolist()
        assert_measures(row, {"min": values.min().item(), "max": values.max().item()})


def test_histograms_reach_tensorboard_live_and_converted(cli):
    monitor = monitored_run({"ur_distribution": True, "format": ["csv", "tensorboard"]})
    assert cli("csv2tb", OUTPUT, "-o", "converted")[::2] == (0, "")
    name, row = next(iter(rows_of(trainmon.load(OUTPUT), "adam_ratio", 2).items()))
    for folder in (monitor.output_path, *Path().glob("converted/*/rank0")):
        events = EventAccumulator(str(folder), {"histograms": 0}).Reload().Histograms(f"adam_ratio/{name}/histogram")
        assert [event.step for event in events] == [0, 1, 2]
        assert events[2].histogram_value.bucket == [row[column] for column in kinds.BIN_COLUMNS]


def attention_reference(logits):
    """`logits` are (heads, queries, keys), with -inf where masked."""
    logits = logits.detach().double()
    shares, keys = logits.softmax(-1), logits.isfinite().sum(-1)
    entropy = -(shares * shares.clamp(min=1e-300).log()).sum(-1)[keys > 0]
    return {
        "max_logit": logits.max().item(),
        "entropy": entropy.mean().item(),
        "relative_entropy": (entropy.sum() / keys[keys > 0].double().log().sum()).item(),
        "softmax_max": shares.amax(-1)[keys > 0].mean().item(),
    }


class Attend(nn.Module):
    def __init__(self, key_heads=4, by_hand=False, **options):
        super().__init__()
        self.q, self.k = nn.Linear(4, 32), nn.Linear(4, 8 * key_heads)
        self.options, self.by_hand = options, by_hand

    def forward(self, x):
        query, key = (layer(x).unflatten(-1, (-1, 8)).transpose(1, 2) for layer in (self.q, self.k))
        logits = query.double() @ key.double().repeat_interleave(4 // key.shape[1], 1).mT
        logits, mask = logits * self.options.get("scale", 8**-0.5), self.options.get("attn_mask")
        if self.options.get("is_causal"):
            mask = torch.ones(logits.shape[2:], dtype=torch.bool).tril()
        if mask is not None:
            logits = logits.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else logits + mask
        self.logits = logits
        if self.by_hand:
            return logits.float().softmax(-1) @ key
        return functional.scaled_dot_product_attention(query, key, key, **self.options)


PADDING = (torch.arange(6) < torch.tensor([[4], [6]]))[:, None, None]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 2.0, "dropout_p": 0.5},
        {"attn_mask": PADDING},
        {"attn_mask": (torch.arange(6) > 0)[:, None].expand(6, 6)},
        {"attn_mask": torch.arange(144.0).view(4, 6, 6).sin().masked_fill(~PADDING[0], -math.inf)},
        {"key_heads": 2, "enable_gqa": True},
        {"by_hand": True, "is_causal": True},
    ],
)
def test_attention_with_its_own_mask_and_scale(options):
    config = {"collect": ["attention"]}
    frame, model = measured(lambda: nn.Sequential(OrderedDict(attn=Attend(**options))), (2, 6, 4), config)
    rows = rows_of(frame, "attention", 2)
    assert list(rows) == ["attn"]
    assert_measures(rows["attn"], attention_reference(model.attn.logits[0]))


def test_long_attention_is_sampled_at_evenly_spaced_queries():
    frame, model = measured(lambda: Attend(is_causal=True), (1, 256, 4), {"collect": ["attention"]})
    assert_measures(rows_of(frame, "attention", 2)[""], attention_reference(model.logits[0, :, 3::4]))


@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_in_torchs_own_module(need_weights):
    torch.manual_seed(0)
    model, x = nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(3, 5, 8)
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    query, key, _ = functional.linear(x[0], model.in_proj_weight).double().view(5, 3, 2, 4).permute(1, 2, 0, 3)
    optimizer = torch.optim.SGD(model.parameters())
    with trainmon.TrainerMon({"collect": ["attention"]}).set_monitor(model, optimizer) as monitor:
        model(x[:1], x[:1], x[:1], attn_mask=mask, need_weights=need_weights)[0].sum().backward()
        optimizer.step()
        assert_measures(rows_of(monitor.latest(), "attention")[""], attention_reference(query @ key.mT / 2 + mask))


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_attention_and_routers_in_a_stock_hugging_face_model(implementation):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens, mask = torch.arange(40).view(2, 20), (torch.arange(20) < torch.tensor([[15], [20]])).long()

    def make(implementation=implementation):
        options = {"initializer_range": 0.3, "attn_implementation": implementation, "num_local_experts": 4}
        return MixtralForCausalLM(MixtralConfig(vocab_size=64, num_hidden_layers=2, **sizes, **options))

    def loop(model, optimizer, run):
        run.backward(model(tokens, attention_mask=mask, labels=tokens).loss)
        run.update(optimizer)

    frame = assert_harmless(with_adamw(make), loop, {"collect": ["attention", "moe"]})
    torch.manual_seed(0)
    output = make("eager")(tokens, attention_mask=mask, output_attentions=True, output_router_logits=True)
    for layer in range(2):
        expected = attention_reference(output.attentions[layer][0].log())
        del expected["max_logit"]
        assert_measures(rows_of(frame, "attention")[f"model.layers.{layer}.self_attn"], expected)
        expected = router_reference(output.router_logits[layer], 2)
        assert_measures(rows_of(frame, "moe")[f"model.layers.{layer}.mlp.gate"], expected)


def router_reference(logits, top_k):
    shares = logits.detach().double().softmax(-1)
    load = shares.topk(top_k).indices.flatten().bincount(minlength=shares.shape[1]).double()
    used = torch.special.entr(load / load.sum()).sum().exp()
    return {
        "router_entropy": -(shares * shares.log()).sum(-1).mean().item(),
        "load_imbalance": (load.max() / load.mean()).item(),
        "load_spread": ((used - top_k) / (len(load) - top_k)).item(),
    }


class Routed(nn.Module):
    top_k = 2

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(4, 6), nn.ModuleList(nn.Linear(4, 1) for _ in range(6))

    def forward(self, x):
        self.logits, self.rows = self.gate(x), self.gate.weight.detach().double()
        return self.logits.softmax(-1) * torch.cat([expert(x) for expert in self.experts], -1)


def test_routers():
    frame, model = measured(Routed, (50, 4), {"collect": ["moe"]})
    cosines = functional.cosine_similarity(model.rows[:, None], model.rows, dim=-1)
    expected = {**router_reference(model.logits, 2), "router_weight_similarity": (cosines.sum().item() - 6) / 30}
    assert_measures(rows_of(frame, "moe", 2)["gate"], expected)


MATRICES = {
    "random": lambda: torch.randn(300, 500),
    "orthogonal": lambda: nn.init.orthogonal_(torch.empty(64, 64)),
    "rank one": lambda: torch.randn(40, 1) * torch.randn(30),
    "one row": lambda: torch.randn(1, 9),
    "close values": lambda: torch.diag(torch.linspace(0.9, 1, 400)),
    "tiny": lambda: 1e-30 * torch.randn(20, 20),
    "huge": lambda: 1e30 * torch.randn(20, 20),
    "bf16 kernel": lambda: torch.randn(16, 8, 3, 3).bfloat16(),
    "constant": lambda: torch.ones(3, 3),
}


@pytest.mark.parametrize("case", MATRICES)
def test_spectral_norm_and_stable_rank_within_a_percent(case):
    def build():
        model = nn.ParameterDict({"w": MATRICES[case](), "bias": torch.ones(3)})
        return model, torch.optim.SGD(model.parameters(), 0.0)

    def loop(model, optimizer, run):
        run.backward(model["w"].sum())
        run.update(optimizer)

    rows = rows_of(assert_harmless(build, loop, {"collect": ["spectrum"]}), "spectrum")
    torch.manual_seed(0)
    values = torch.linalg.svdvals(MATRICES[case]().flatten(1).double())
    assert list(rows) == ["w"]
    found = rows["w"]["spectral_norm"] / values[0].item(), rows["w"]["stable_rank"]
    assert found == pytest.approx((1, (values / values[0]).square().sum().item()), rel=0.01)


def test_of_stacked_experts_the_largest_matrix_stands():
    model = nn.ParameterDict({"experts": torch.randn(3, 20, 10) * torch.tensor([1.0, 3, 2])[:, None, None]})
    optimizer, values = torch.optim.SGD(model.parameters()), torch.linalg.svdvals(model["experts"][1].detach().double())
    with trainmon.TrainerMon({"collect": ["spectrum"]}).set_monitor(model, optimizer) as monitor:
        optimizer.step()
        expected = {"spectral_norm": values[0].item(), "stable_rank": (values / values[0]).square().sum().item()}
        assert_measures(rows_of(monitor.latest(), "spectrum")["experts"], expected, 0.01)


@pytest.mark.parametrize(
    "config", [{"collect": "micro_gradients"}, {"wg_distribution": True, "monitor_mbs_grad": True}]
)
def test_micro_gradients_are_the_sums_so_far(config):
    norms = []

    def loop(model, optimizer, run):
        norms.clear()
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(3):
                run.backward(model(torch.randn(5, 4)).square().mean())
                norms.append(model.weight.grad.double().norm().item())
            run.update(optimizer)

    frame = assert_harmless(with_adamw(lambda: nn.Linear(4, 3)), loop, config)
    rows = frame[(frame.kind == "grad_unreduced") & (frame.name == "weight")]
    assert list(zip(rows.step, rows.micro_step, strict=True)) == [
        (step, micro) for step in (0, 1) for micro in range(3)
    ]
    assert rows["norm"].tolist() == pytest.approx(norms, rel=1e-5)


class Hidden(nn.Module):
    """Stands for a kernel from elsewhere, which takes (sequence, batch, heads, size)."""

    def forward(self, query, key):
        return query * key


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.core, self.chooser = nn.Linear(4, 8), Hidden(), nn.Linear(4, 3)

    def forward(self, x):
        self.query, self.key = self.proj(x).chunk(2, -1)
        return self.chooser(self.core(self.query, self.key))


def test_msprobes_keys_choose_the_modules():
    targets = {"attention_hook": ["0:core"], "linear_hook": ["0:proj"], "moe_router_logit_hook": ["0:chooser"]}
    frame, model = measured(Outer, (7, 2, 3, 4), {"recording_l2_features": True, "l2_targets": targets})
    names = {kind: list(rows_of(frame, kind)) for kind in ("attention", "spectrum", "moe")}
    assert names == {"attention": ["core"], "spectrum": ["proj.weight"], "moe": ["chooser"]}
    logits = torch.einsum("qhd,khd->hqk", model.query[:, 0], model.key[:, 0]) / 2
    expected = attention_reference(logits + nn.Transformer.generate_square_subsequent_mask(7))
    assert_measures(rows_of(frame, "attention", 2)["core"], expected)


def test_a_signal_with_nothing_to_measure_is_named_once(caplog):
    def build():
        model = mlp()
        return model, torch.optim.SGD(model.parameters())

    assert_harmless(build, simple_loop(), {"collect": ["adam", "attention", "moe"]})
    assert [caplog.text.count(f"not observed: {kind}") for kind in ("adam", "attention", "moe")] == [1, 1, 1]
    assert analyse(OUTPUT, rescan=True).notes == []


def test_evaluation_and_a_forward_that_raises_leave_nothing_behind():
    model = Attend()
    optimizer = torch.optim.SGD(model.parameters())
    with trainmon.TrainerMon({"collect": ["attention"]}).set_monitor(model, optimizer):
        with pytest.raises(RuntimeError):
            model(torch.randn(2, 6, 5))
        assert not torch.overrides._get_current_function_mode_stack()
        with torch.no_grad():
            model(torch.randn(2, 6, 4))
        simple_loop(1, shape=(2, 6, 4))(model, optimizer, Plain())
    assert len(trainmon.load(OUTPUT, kinds=["attention"])) == 1


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_attention_under_checkpointing_is_measured_once(use_reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.attn = nn.Linear(4, 4), Attend(is_causal=True, dropout_p=0.2)

        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self.attn, self.first(x), use_reentrant=use_reentrant)

    frame = assert_harmless(with_adamw(Model), simple_loop(shape=(2, 6, 4)), {"collect": ["attention"]})
    assert frame[frame.kind == "attention"].step.tolist() == [0, 1, 2]


def test_a_dispatch_mode_sees_no_op_of_a_signal():
    class Listen(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen[-1].append(op)
            return op(*args, **(kwargs or {}))

    seen, plain, watched = [], mlp_and_adamw(), mlp_and_adamw()
    config = {"collect": ["precision", "adam", "spectrum"], "format": "api"}
    with trainmon.TrainerMon(config).set_monitor(*watched) as monitor:
        for training in (plain, watched):
            seen.append([])
            with Listen():
                train_step(*training)
        assert {kinds.PRECISION_ACTV, kinds.PRECISION_GRAD, kinds.ADAM, kinds.SPECTRUM} <= set(monitor.latest().kind)
    assert seen[1] == seen[0]
