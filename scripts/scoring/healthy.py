"""These trainings have nothing wrong, but each has a trait that a rule could mistake for a fault.

The docstring of each class in `HEALTHY` is printed as its label in the table of scores.
"""

import random
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainmon.demo import data, models
from trainmon.demo.trainings import Convolutions, Experts, HalfPrecision, Language, Shapes, Training

STEPS = 500
PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"


class LanguageLstm(nn.Module):
    """A two-layer LSTM predicts the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(models.VOCABULARY, 32)
        self.lstm = nn.LSTM(32, models.WIDTH, 2, batch_first=True, dropout=0.1)
        self.head = nn.Linear(models.WIDTH, models.VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.tokens(tokens))[0])


class NoisyPerceptron(Shapes):
    """MLP, batches of 4"""

    def batch(self) -> Any:
        return data.drawings(4)


class Memorising(Shapes):
    """MLP that learns 100 pictures by heart, with a short last batch"""

    rate = 3e-3

    def build(self) -> Any:
        self.pictures, self.labels = data.drawings(100)
        return super().build()

    def batch(self) -> Any:
        if self.step % 4 == 0:
            self.order = torch.randperm(100).split(32)
        return self.pictures[self.order[self.step % 4]], self.labels[self.order[self.step % 4]]


class LargeTargets(Shapes):
    """MLP regression to targets of about 1,000"""

    rate = 1e-2

    def build(self) -> Any:
        return models.perceptron(3, outputs=1)

    def loss(self, inputs: Any, targets: Any) -> torch.Tensor:
        return functional.mse_loss(self.model(inputs)[:, 0], 500.0 * (targets + 1))


class ConvNet(Convolutions):
    """Conv net with BatchNorm and ReLU, SGD, cosine decay"""

    has_decay = True


class Lstm(Language):
    """LSTM, varying lengths"""

    def build(self) -> Any:
        return LanguageLstm()

    def batch(self) -> Any:
        return data.windows(8, int(torch.randint(4, 64, ())))


class Gpt(Language):
    """GPT from scratch, warm-up from 0, cosine decay"""

    warm_up, has_decay = 100, True
    signals = ("attention",)

    def build(self) -> Any:
        model = super().build()
        for parameter in (one for one in model.parameters() if one.ndim == 2):
            nn.init.normal_(parameter, std=0.02)
        return model


class NoisyGpt(Language):
    """GPT, one sequence of varying length per micro step, bf16 autocast"""

    def backward(self) -> torch.Tensor:
        losses = []
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                losses.append(self.loss(*data.windows(1, int(torch.randint(8, 64, ())))) / 2)
            losses[-1].backward()
        return losses[0] + losses[1]


class Mixtures(Experts):
    """Mixture of experts, small batches"""

    warm_up = 20

    def batch(self) -> Any:
        return data.windows(2, 32)


class FineTuning(Training):
    """Fine-tuning MiniLM to tell the manual's topics, warm-up, varying lengths"""

    rate, warm_up, has_decay, clip = 5e-5, 50, True, 1.0
    signals = ("attention",)

    def build(self) -> Any:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        self.tokenize = AutoTokenizer.from_pretrained(PRETRAINED)
        self.topics = [text.split() for text in sorted(topics.values(), key=len)[-4:]]
        self.chance = random.Random(torch.initial_seed())
        return AutoModelForSequenceClassification.from_pretrained(PRETRAINED, num_labels=len(self.topics)).train()

    def batch(self) -> Any:
        labels, texts = [self.chance.randrange(len(self.topics)) for _ in range(4)], []
        for words in (self.topics[label] for label in labels):
            first = self.chance.randrange(len(words) - 16)
            texts.append(" ".join(words[first : first + self.chance.randint(3, 16)]))
        return self.tokenize(texts, padding=True, truncation=True, max_length=32, return_tensors="pt"), torch.tensor(
            labels
        )

    def loss(self, inputs: Any, targets: Any) -> torch.Tensor:
        return functional.cross_entropy(self.model(**inputs).logits, targets)


class LowRank(nn.Module):
    """A `LowRank` adds a LoRA adapter of rank 8, whose output starts at zero, to a linear layer."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, 8, bias=False)
        self.up = nn.Linear(8, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + 2 * self.up(self.down(x))


class Lora(FineTuning):
    """LoRA on MiniLM with zero-initialised weights, warm-up from 0"""

    rate = 5e-4

    def build(self) -> Any:
        model = super().build()
        model.bert.requires_grad_(False)
        for attention in (layer.attention.self for layer in model.bert.encoder.layer):
            attention.query, attention.value = LowRank(attention.query), LowRank(attention.value)
        return model


class Gan(Training):
    """GAN with two optimizers"""

    def build(self) -> Any:
        painter = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, data.SIDE**2))
        return {"G": painter, "D": models.perceptron(2, lambda: nn.LeakyReLU(0.2), 1)}

    def make_optimizer(self) -> Any:
        return [torch.optim.Adam(self.model[key].parameters(), 5e-4, (0.5, 0.999)) for key in "DG"]

    def train_step(self) -> torch.Tensor:
        critic, painted = self.model["D"], self.model["G"](torch.randn(32, 16))
        self.optimizer[0].zero_grad()
        functional.softplus(torch.cat([-critic(data.drawings(32)[0]), critic(painted.detach())])).mean().backward()
        self.optimizer[0].step()
        self.optimizer[1].zero_grad()
        (loss := functional.softplus(-critic(painted)).mean()).backward()
        self.optimizer[1].step()
        return loss


class SparseEmbeddings(Training):
    """Sparse embeddings of byte pairs, with SparseAdam"""

    def build(self) -> Any:
        return nn.Sequential(
            nn.EmbeddingBag(1 << 14, 32, sparse=True), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 256)
        )

    def make_optimizer(self) -> Any:
        return [torch.optim.SparseAdam(self.model[0].parameters(), 1e-2), torch.optim.Adam(self.model[1:].parameters())]

    def train_step(self) -> torch.Tensor:
        inputs, targets = data.windows(32, 4)
        self.model.zero_grad()
        (loss := self.loss(inputs[:, :-1] % 128 * 128 + inputs[:, 1:] % 128, targets[:, -1])).backward()
        for optimizer in self.optimizer:
            optimizer.step()
        return loss


class Scaled(HalfPrecision):
    """fp16 with a scaler that skips a step now and then"""


class Restarts(Convolutions):
    """Conv net, batches of 8, warm restarts"""

    def batch(self) -> Any:
        return data.drawings(8)

    def learning_rate(self) -> float:
        return self.rate * (1 - self.step % 125 / 125) ** 2


HEALTHY = {
    "mlp": NoisyPerceptron,
    "memorising": Memorising,
    "regression": LargeTargets,
    "conv": ConvNet,
    "restarts": Restarts,
    "lstm": Lstm,
    "gpt": Gpt,
    "noisy-gpt": NoisyGpt,
    "moe": Mixtures,
    "fine-tuning": FineTuning,
    "lora": Lora,
    "gan": Gan,
    "sparse": SparseEmbeddings,
    "fp16": Scaled,
}
