"""A sentinel step keeps a forward whose loss does not come from the model's output tensors."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainmon
from tests.support import OUTPUT
from tests.support.depths import SPARSE, full_steps_at
from trainmon import TrainerMon


def tower():
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))


class Prediction:
    """A `Prediction` hides its logits within an object, as a distribution does."""

    def __init__(self, logits):
        self.logits = logits


class Policy(nn.Module):
    def __init__(self, make_blocks=tower, call=lambda blocks, x: blocks(x)):
        super().__init__()
        self.call, self.blocks, self.head = call, make_blocks(), nn.Linear(4, 3)

    def forward(self, x):
        return Prediction(self.head(self.call(self.blocks, x)))


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic, self.blocks = tower(), tower()

    def forward(self, x):
        self.value = self.critic(x)
        return Prediction(self.blocks(x))


def frozen():
    return Policy(lambda: tower().requires_grad_(False))


def reentrant(blocks, x):
    return checkpoint(blocks, x.clone().requires_grad_(), use_reentrant=True)


POLICIES = {
    "trained blocks": Policy,
    "frozen blocks": frozen,
    "frozen blocks, within another module": lambda: nn.Sequential(frozen()),
    "blocks under no_grad": lambda: Policy(call=torch.no_grad()(lambda blocks, x: blocks(x))),
    "a view that is changed in place": lambda: Policy(
        lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(True), nn.Linear(4, 4))
    ),
    "a reentrant checkpoint": lambda: Policy(call=reentrant),
    "a first tower that the loss leaves out": ActorCritic,
}


def train(model, batches, loss_of=lambda step, output: output.logits.mean()):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with full_steps_at({0}), TrainerMon(SPARSE).set_monitor(model, optimizer) as monitor:
        for step, batch in enumerate(batches):
            optimizer.zero_grad()
            model(torch.randn_like(batch))  # No backward follows this one.
            loss_of(step, model(batch)).backward()
            optimizer.step()
    return trainmon.load(OUTPUT), monitor.incidents


def assert_kept(frame, model, batches):
    name, blocks = next((name, module) for name, module in model.named_modules() if name.endswith("blocks"))
    for step, batch in enumerate(batches):
        rows = frame[frame.step == step]
        (recorded,) = rows[(rows.kind == "batch") & (rows.name == ".input")].norm
        assert recorded == pytest.approx(batch.norm().item(), rel=1e-5)
        (recorded,) = rows[(rows.kind == "actv") & (rows.name == f"{name}.{len(blocks) - 1}.output")].norm
        assert recorded == pytest.approx(blocks(batch).norm().item(), rel=1e-5)


@pytest.mark.parametrize("form", POLICIES)
def test_a_forward_is_kept_if_the_model_returns_no_tensor(form):
    model, batches = POLICIES[form](), torch.randn(3, 5, 2, 4)
    assert_kept(train(model, batches)[0], model, batches)


@pytest.mark.slow
def test_a_compiled_forward_is_kept_if_the_model_returns_no_tensor():
    torch._dynamo.reset()
    model, batches = frozen(), torch.randn(3, 5, 2, 4)
    frame, _ = train(torch.compile(model, backend="aot_eager", fullgraph=True), batches)
    assert_kept(frame, model, batches)


@pytest.mark.parametrize("form", ["trained blocks", "a view that is changed in place"])
def test_a_forward_is_kept_if_the_loss_moves_to_an_inner_feature_after_the_last_full_step(form):
    model, batches, features = POLICIES[form](), torch.randn(3, 5, 2, 4), []
    model.blocks[1].register_forward_hook(lambda _, __, output: features.append(output))
    frame, _ = train(model, batches, lambda step, output: (features[-1] if step else output.logits).mean())
    assert_kept(frame, model, batches)


def test_a_nan_in_a_frozen_block_is_named_to_that_block():
    model, batches = frozen(), torch.randn(4, 5, 2, 4)
    factors = iter([1] * 5 + [math.nan, 1, 1])
    model.blocks[1][0].register_forward_hook(lambda _, __, output: output * next(factors))
    _, (first, *_) = train(model, batches)
    assert (first.rule, first.step, first.name) == ("non_finite", 2, "blocks.1.output")
