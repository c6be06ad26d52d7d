"""Loops in which the `loss` field of the model's output is, or is not, the loss of the step."""

import pytest
import torch
import transformers as hf

import trainmon
from tests.support import OUTPUT
from tests.support.harness import scalar
from trainmon import TrainerMon

# Under the budget, the last steps are sentinel steps.
STEPS = 36
pytestmark = pytest.mark.parametrize("config", [None, {"budget": 1e-4}])


def language_model():
    torch.manual_seed(0)
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=16, n_layer=1, n_embd=8, n_head=2, n_positions=8))


def tokens(length=8):
    return dict.fromkeys(("input_ids", "labels"), torch.randint(16, (length,)))


def with_a_penalty(output):
    return output.loss + output.logits.square().mean(), output.loss.item()


def divided_in_place(output):
    loss, whole = output.loss, output.loss.item()
    loss /= 2
    return loss, whole


def passed_by(output):
    loss = output.logits.square().mean() / 2
    return loss, 2 * loss.item()


@pytest.mark.parametrize("objective", [with_a_penalty, divided_in_place, passed_by])
def test_the_field_is_the_loss_only_if_it_gets_a_gradient(objective, config):
    model, expected = language_model(), dict.fromkeys(range(STEPS), 0.0)
    optimizer = torch.optim.AdamW(model.parameters())
    with TrainerMon(config).set_monitor(model, optimizer):
        for step in range(STEPS):
            for _ in range(2):
                root, loss = objective(model(**{name: one[None] for name, one in tokens().items()}))
                root.backward()
                expected[step] += loss / 2
            optimizer.step()
            optimizer.zero_grad()
    assert scalar(trainmon.load(OUTPUT), "loss") == pytest.approx(expected)


@pytest.mark.slow  # The Trainer needs accelerate, which the quick subset does not install.
def test_a_trainer_that_accumulates_gets_its_own_loss_without_the_callback(config):
    model, sizes = language_model(), {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = hf.TrainingArguments(use_cpu=True, max_steps=STEPS, logging_steps=1, **sizes, **quiet)
    optimizer, data = torch.optim.AdamW(model.parameters()), [tokens(3 + index % 5) for index in range(3 * STEPS)]
    trainer = hf.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))
    with TrainerMon(config).set_monitor(model, optimizer):
        trainer.train()
    expected = {entry["step"] - 1: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}
    assert len(expected) == STEPS
    assert scalar(trainmon.load(OUTPUT), "loss") == pytest.approx(expected, rel=1e-4)
