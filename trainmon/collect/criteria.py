"""This module samples a criterion's predictions and targets, to show whether the former say anything of the latter."""

import math
from functools import partial

import numpy as np
import torch

from trainmon.collect.buffers import RowBuffer
from trainmon.engines.loss_graph import Term
from trainmon.schema.evidence import BINARY_WITH_LOGITS, CROSS_ENTROPY, REGRESSION, SAMPLED_ROWS, Criterion, Evidence

COLUMNS = 32
# The rows with a label are sought among this many, since most positions of a prompt or a masked text have none.
CANDIDATES = 512
# A bounded output is a mistake if over this share of the targets lie well outside its bounds.
OUT_OF_REACH = 0.1
# Multiples of a large prime spread over a batch without falling in step with the length of its sequences.
_HOP = 2654435761


def sample_term(rows: RowBuffer, term: Term) -> None:
    """Add a note to `rows` that makes a `Criterion` of `term`. Nothing here waits for the device."""
    prediction, target = term.prediction, term.target
    if prediction is None or target is None or not (prediction.numel() and target.ndim):
        return
    described = Criterion(term.name, rows=target.numel(), is_weighted=term.is_weighted)
    if term.name == CROSS_ENTROPY and prediction.ndim > 1:
        described = described._replace(chance=math.log(prediction.shape[1]))
        rows.add_note(_sample_classes(prediction, target, term.ignore_index), partial(_note_classes, described))
    elif prediction.shape == target.shape:
        count, width = len(target), target[0].numel()
        chosen = _spread(count, SAMPLED_ROWS, target.device)[:, None] * width + _spread(width, COLUMNS, target.device)
        both = torch.stack([prediction.take(chosen).float(), target.take(chosen).float()])
        rows.add_note(both.flatten(), partial(_note_values, described, len(chosen), term.bounds))


def _spread(count: int, limit: int, device: torch.device) -> torch.Tensor:
    """Return up to `limit` different indices under `count`."""
    return torch.arange(0, min(count, limit) * _HOP, _HOP, device=device) % count


def _sample_classes(log_probabilities: torch.Tensor, target: torch.Tensor, ignore_index: int) -> torch.Tensor:
    """Return the count of labels, the labels of some rows, and each such row's log-probability of each such label."""
    target, table = target.flatten(), log_probabilities.reshape(*log_probabilities.shape[:2], -1)
    labels = target.long().masked_fill(target == ignore_index, -1)
    positions = _spread(len(target), CANDIDATES, target.device)
    positions = positions[(labels[positions] < 0).byte().argsort(stable=True)[:SAMPLED_ROWS], None]
    chosen = labels[positions[:, 0]]
    picked = table[positions // table.shape[2], chosen.clamp(0, table.shape[1] - 1), positions % table.shape[2]]
    return torch.cat([(labels >= 0).sum()[None].float(), chosen.float(), picked.flatten().float()])


def _note_classes(described: Criterion, evidence: Evidence, numbers: np.ndarray) -> None:
    size = min(described.rows, SAMPLED_ROWS)
    labels, losses = numbers[1 : 1 + size], -numbers[1 + size :].reshape(size, size)
    counts = labels >= 0
    described = described._replace(labels=int(numbers[0]))
    evidence.criteria.append(_compared(described, losses[counts][:, counts], labels[counts, None]))


def _note_values(
    described: Criterion, size: int, bounds: tuple[float, float], evidence: Evidence, numbers: np.ndarray
) -> None:
    predictions, targets = numbers.reshape(2, size, -1)
    given, wanted = predictions[:, None], targets[None]
    if described.name == REGRESSION:
        losses, chance = (given - wanted) ** 2, float(targets.var(ddof=int(targets.size > 1)))
    elif described.name == BINARY_WITH_LOGITS:
        losses, chance = np.logaddexp(0, given) - given * wanted, math.log(2)
    else:
        given = given.clip(1e-12, 1 - 1e-12)
        losses, chance = -wanted * np.log(given) - (1 - wanted) * np.log1p(-given), math.log(2)
    if described.name != REGRESSION and (targets.min() < -0.01 or targets.max() > 1.01):
        evidence.misuses["targets"] = f"{targets.min():.3g} to {targets.max():.3g}"
    if np.mean(np.abs(targets - targets.clip(*bounds)) > targets.std() / 4) > OUT_OF_REACH:
        evidence.misuses["out of reach"] = (
            f"{bounds[0]:g} to {bounds[1]:g}, but the targets from {targets.min():.3g} to {targets.max():.3g}"
        )
    evidence.criteria.append(_compared(described._replace(chance=chance), losses.mean(axis=2), targets))


def _compared(described: Criterion, losses: np.ndarray, targets: np.ndarray) -> Criterion:
    """Complete a criterion. `losses[i, j]` is the loss of row i's prediction against row j's target."""
    size = len(losses)
    if size < 2 or not np.isfinite(losses).all():
        return described
    if (targets == targets[0]).all():
        return described._replace(only_label=float(targets[0, 0]) if size >= SAMPLED_ROWS // 2 else None)
    matched = float(losses.trace())
    return described._replace(matched=matched / size, mismatched=float(losses.sum() - matched) / (size * (size - 1)))
