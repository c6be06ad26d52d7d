"""Training under torch.compile."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import trainmon
from tests.support import OUTPUT
from tests.support.depths import SPARSE, full_steps_at
from tests.support.harness import (
    Keeper,
    assert_harmless,
    assert_true,
    keep,
    rows_by_key,
    run_plain_and_monitored,
    scalar,
    simple_loop,
    with_adamw,
)
from tests.support.models import fault_at, mixer_net, mlp_and_adamw, train_step
from trainmon import TrainerMon

pytestmark = pytest.mark.slow
# A compiler orders sums in its own way, so its tensors differ a little from the eager reference's.
RTOL = 2e-3


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    counters.clear()


class Block(nn.Module):
    def __init__(self, in_place=False):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(4), nn.Linear(4, 8), nn.ReLU(in_place), nn.Linear(8, 4)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


def build(blocks=1, in_place=False, make_block=Block):
    model = nn.Sequential(nn.Linear(4, 4), *(make_block(in_place) for _ in range(blocks)))
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def compiled_loop(prepare, graphs, steps=4):
    """`graphs` gets the number of graphs after each step of the latest compiled run."""

    def loop(model, optimizer, run):
        if not isinstance(run, Keeper):
            torch._dynamo.reset()
            counters.clear()
            graphs.clear()
            model = prepare(model)
        for _ in range(steps):
            simple_loop(1, micro_steps=2, shape=(2, 3, 4))(model, optimizer, run)
            if not isinstance(run, Keeper):
                graphs.append(counters["stats"]["unique_graphs"])

    return loop


def whole(backend, model):
    return torch.compile(model, backend=backend, fullgraph=True)


def blocks_in_place(backend, model):
    for block in model[1:]:
        block.compile(backend=backend, fullgraph=True)
    return model


def blocks_wrapped(backend, model):
    return nn.Sequential(model[0], *(whole(backend, block) for block in model[1:]))


@pytest.mark.parametrize(
    ("backend", "prepare", "blocks"),
    [
        ("eager", whole, 1),
        ("aot_eager", whole, 2),
        ("aot_eager", blocks_in_place, 10),
        ("inductor", whole, 1),
        ("inductor", blocks_in_place, 10),
    ],
)
def test_activations_and_gradients_are_recorded_in_one_graph(backend, prepare, blocks):
    graphs = []
    loop = compiled_loop(partial(prepare, backend), graphs)
    frame = assert_harmless(partial(build, blocks, True), loop)
    assert (graphs, dict(counters["graph_break"])) == ([1] * 4, {})
    assert_true(frame, keep(partial(build, blocks), loop), rtol=RTOL)


def test_blocks_wrapped_one_by_one_keep_their_names():
    def build_wrapped():
        model, optimizer = build(10)
        return blocks_wrapped("aot_eager", model), optimizer

    graphs = []
    loop = compiled_loop(lambda model: model, graphs, 2)
    frame = assert_harmless(build_wrapped, loop)
    assert graphs == [1, 1]
    assert_true(frame, keep(partial(build, 10), loop), rtol=RTOL)


def test_observed_and_unobserved_steps_have_a_graph_each():
    graphs = []
    loop = compiled_loop(partial(whole, "aot_eager"), graphs, 6)
    frame = assert_harmless(build, loop, {"step_interval": 2})
    assert graphs == [1, 2, 2, 2, 2, 2]
    assert_true(frame, {key: tensor for key, tensor in keep(build, loop).items() if key[2] % 2 == 0}, rtol=RTOL)


def test_graph_breaks_of_the_model_s_own():
    class Breaking(Block):
        def forward(self, x):
            hidden = self.up(self.norm(x))
            torch._dynamo.graph_break()
            return x + self.down(self.act(hidden))

    graphs, make = [], partial(build, 2, make_block=Breaking)
    loop = compiled_loop(partial(torch.compile, backend="aot_eager"), graphs)
    assert_true(assert_harmless(make, loop), keep(make, loop), rtol=RTOL)
    assert graphs[0] == graphs[-1]


@pytest.mark.parametrize(
    ("where", "backend"),
    [
        *[(where, "aot_eager") for where in ("inside", "reentrant inside", "selective inside")],
        *[(where, "aot_eager") for where in ("around", "reentrant around")],
        ("inside", "inductor"),
    ],
)
def test_checkpoints_and_compiled_blocks(where, backend):
    options = {"use_reentrant": "reentrant" in where}
    if "selective" in where:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

    class Outer(nn.Module):
        def __init__(self, is_plain, _):
            super().__init__()
            self.block, self.is_plain = Block(), is_plain

        def forward(self, x):
            return self.block(x) if self.is_plain else checkpoint(self.block, x, **options)

    def prepare(model):
        (model[1] if "inside" in where else model[1].block).compile(backend=backend, fullgraph=True)
        return model

    loop = compiled_loop(prepare, [], 2)
    frame = assert_harmless(partial(build, make_block=partial(Outer, False)), loop)
    assert_true(frame, keep(partial(build, make_block=partial(Outer, True)), loop), rtol=RTOL)


def test_attached_after_the_first_compiled_call_and_beside_a_compiled_copy():
    model, optimizer = mlp_and_adamw()
    compiled = whole("aot_eager", model)
    train_step(compiled, optimizer)
    with TrainerMon().set_monitor(compiled, optimizer):
        for _ in range(2):
            whole("aot_eager", copy.deepcopy(model))(torch.randn(16, 4))
            train_step(compiled, optimizer)
    assert list(trainmon.load(OUTPUT, names="act.output").kind) == ["actv", "actv_grad"] * 2
    train_step(compiled, optimizer)


def test_a_compiled_training_step_with_a_scaler_a_loss_field_and_logging():
    class Net(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return {"logits": y, "loss": y.sum()}

    model, losses = Net(4, 2), {}
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
    with TrainerMon().set_monitor(model, optimizer) as monitor:

        @torch.compile(backend="aot_eager")
        def train(x):
            optimizer.zero_grad()
            loss = model(x)["loss"]
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            monitor.log(doubled=2 * loss)
            return loss

        for step in range(3):
            losses[step] = train(torch.ones(3, 4)).item()
    frame = trainmon.load(OUTPUT)
    assert scalar(frame, "loss") == pytest.approx(losses)
    assert scalar(frame, "doubled") == pytest.approx({step: 2 * loss for step, loss in losses.items()})
    assert list(frame.query("kind == 'grad_unreduced' and name == 'bias'")["mean"]) == [3] * 3
    assert list(frame.query("kind == 'actv_grad' and name == '.output_logits'")["mean"]) == [1] * 3


@pytest.mark.parametrize(
    ("module", "fault", "candidates"),
    [("mixer.k", "forward", ["mixer.k.output"]), ("last", "backward", ["last.input"]), ("mixer.k", "backward", None)],
)
def test_a_fault_within_a_graph_is_traced(module, fault, candidates):
    model = mixer_net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    fault_at(0, module, fault)(0, model)
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        train_step(whole("aot_eager", model), optimizer)
    (incident,) = monitor.incidents
    assert sorted(incident.candidates or [incident.name]) == (candidates or [f"mixer.{name}.input" for name in "kqv"])


@pytest.mark.parametrize("preset", ["light", "default"])
def test_inductor_in_bf16_is_exact_with_gradients_only_and_close_with_activations(preset):
    class Gated(Block):
        def forward(self, x):
            hidden = self.up(self.norm(x))
            return x + self.down(self.act(nn.functional.gelu(hidden) * hidden) * 1.1)

    def loop(model, optimizer, run):
        torch._dynamo.reset()
        run.backward(whole("inductor", model.bfloat16())(torch.randn(8, 4).bfloat16()).float().square().mean())
        run.update(optimizer)

    config = {"collect": ["gradients"]} if preset == "light" else None
    pairs = zip(*run_plain_and_monitored(partial(build, make_block=Gated), loop, config), strict=True)
    worst = max(((plain.double() - other).norm() / plain.double().norm()).nan_to_num().item() for plain, other in pairs)
    print(f"largest relative difference: {worst:.2g}")
    assert worst <= (0 if preset == "light" else 2e-2)


def test_a_hugging_face_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    tokens = torch.arange(16).view(2, 8)
    config = GPT2Config(
        vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2, use_cache=False, bos_token_id=0, eos_token_id=0
    )

    def loop(model, optimizer, run):
        torch._dynamo.reset()
        model.loss_type = "ForCausalLM"  # else transformers logs a warning, which breaks the graph
        model = model if isinstance(run, Keeper) else whole("aot_eager", model)
        run.backward(model(input_ids=tokens, labels=tokens).loss)
        run.update(optimizer)

    make = with_adamw(lambda: GPT2LMHeadModel(config).eval())
    frame, kept = assert_harmless(make, loop), keep(make, loop)
    assert_true(frame, {key: kept[key] for key in kept if key[0].startswith("actv")}, is_complete=False, rtol=RTOL)
    assert scalar(frame, "loss")[0] == pytest.approx(3.47, abs=0.1)


def test_modules_within_torch_cond_are_named_as_not_observed(caplog):
    class Choosing(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.left, self.right = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            x = self.first(x)
            return torch.cond(x.sum() > 0, lambda x: self.left(x), lambda x: self.right(x), (x,))

    frame = assert_harmless(with_adamw(Choosing), compiled_loop(partial(whole, "aot_eager"), [], 2))
    assert set(frame.query("kind == 'actv'").name) == {".input", "first.input", "first.output", ".output"}
    assert caplog.text.count("torch.cond") == 1


def test_our_graphs_do_not_use_up_the_recompile_limit():
    def loop(model, optimizer, run):
        torch._dynamo.reset()
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=False)
        for size in [*range(2, 7)] * 2:
            simple_loop(1, shape=(size, 4))(compiled, optimizer, run)

    assert_harmless(with_adamw(partial(nn.Linear, 4, 2)), loop, {"step_interval": 2})
    assert counters["stats"]["unique_graphs"] == 5 + 10


def test_a_checkpointed_compiled_forward_that_spans_another_optimizer_s_attempt():
    def make():
        models = {"D": nn.Linear(4, 1), "G": Block()}
        models["G"].compile(backend="aot_eager")
        return models, [torch.optim.SGD(model.parameters(), 0.1) for model in models.values()]

    def loop(models, optimizers, run):
        for _ in range(3):
            fake = checkpoint(models["G"], torch.randn(3, 4), use_reentrant=False)
            for optimizer, batch in zip(optimizers, (fake.detach(), fake), strict=True):
                run.backward(models["D"](batch).sum())
                run.update(optimizer)

    frame = assert_harmless(make, loop, {"step_interval": 2})
    assert list(frame.query("kind == 'actv_grad' and name == 'G.up.output'").step) == [0, 2]


@pytest.mark.parametrize("prepare", [whole, blocks_in_place])
def test_a_change_of_depth_compiles_nothing_after_the_first_of_each(prepare):
    graphs, make = [], partial(build, 2)
    loop = compiled_loop(partial(prepare, "aot_eager"), graphs, steps=7)
    with full_steps_at({0, 1, 4, 6}):
        frame = assert_harmless(make, loop, SPARSE)
    assert graphs[2:] == graphs[2:3] * 5
    kept, rows = keep(make, loop), rows_by_key(frame)
    for step in range(7):
        stacked = torch.stack([kept["actv", "2.output", step, micro_step, 0] for micro_step in (0, 1)])
        assert rows["actv", "2.output", step, 0, 0]["norm"] == pytest.approx(float(stacked.norm()), rel=RTOL)
        assert (("actv", "2.up.output", step, 0, 0) in rows) == (step in (0, 1, 4, 6))
        assert {("actv", name, step, 0, 0) for name in (".input", ".output")} <= rows.keys()
