"""Measures each weight matrix's spectral norm and stable rank, by Lanczos steps that the host finishes."""

from functools import partial

import numpy as np
import torch

from trainmon import records
from trainmon.collect.clock import Clock, Collector
from trainmon.collect.probes.common import named_by, plain, widened
from trainmon.collect.roster import Roster, Weight
from trainmon.engines.autograd import unintercepted
from trainmon.engines.engine import Stepper

# By Kuczynski and Wozniakowski's bound for a random start, these miss 1% in under 1 of 4,000 matrices of side 10,000.
LANCZOS_STEPS = 48
# Matrices of one shape are stacked up to this many elements, which saves launches.
STACK_SIZE = 1 << 24


class SpectrumProbe(Collector):
    part = records.SPECTRUM

    def __init__(self, clock: Clock, roster: Roster) -> None:
        self._clock = clock
        self._roster = roster
        self._named = named_by(clock.config, "linear_hook")

    def before_update(self, optimizer: Stepper) -> None:
        alike: dict[object, list[tuple[Weight, torch.Tensor]]] = {}
        sheet = self._clock.draft.new_sheet()
        with unintercepted():
            for weight in self._roster.weights_of(optimizer):
                if (matrix := self._matrix_of(weight)) is not None:
                    alike.setdefault((matrix.shape, matrix.dtype, matrix.device), []).append((weight, matrix))
            for found in alike.values():
                count = max(1, STACK_SIZE // found[0][1].numel())
                for first in range(0, len(found), count):
                    weights, matrices = zip(*found[first : first + count], strict=True)
                    results = _tridiagonalise(torch.cat(matrices)).unflatten(0, (len(weights), -1))
                    finish = partial(_finish, results.shape[1])
                    for weight, numbers in zip(weights, results.flatten(1), strict=True):
                        sheet.add_measures(weight.series[records.SPECTRUM], numbers, finish)

    def _matrix_of(self, weight: Weight) -> torch.Tensor | None:
        """As a stack: of one, or of a matrix for each expert."""
        is_wanted = self._named.matches(weight.name, weight.stage) if self._named else weight.is_target
        piece = weight.holding.weight() if is_wanted and not torch.nn.parameter.is_lazy(weight.parameter) else None
        if piece is None or len(piece[0].shape if piece[1] is None else piece[1].shape) < 2:
            return None
        try:
            if piece[1] is not None and piece[1].part:
                raise RuntimeError("this rank has only a shard of the matrix")
            if not (piece[0].numel() and piece[0].ndim > 1):
                return None
            is_stack = piece[0].ndim == 3 and "expert" in weight.name.lower()
            return plain(piece[0]) if is_stack else plain(piece[0]).flatten(1)[None]
        except RuntimeError as reason:
            self._clock.faults.not_observed(str(reason), f"{records.SPECTRUM}/{weight.name}")
            return None


def _tridiagonalise(matrices: torch.Tensor) -> torch.Tensor:
    """Per matrix: a unit, the squared Frobenius norm in it, and the two diagonals that stand for its Gram matrix."""
    matrices = widened(matrices if matrices.shape[1] >= matrices.shape[2] else matrices.mT)
    tiny, side = torch.finfo(matrices.dtype).tiny, matrices.shape[2]
    unit = torch.maximum(matrices.amax((1, 2), True), -matrices.amin((1, 2), True)).clamp(min=tiny)
    matrices /= unit
    # A fixed start that looks random, so that no generator is drawn from.
    start = (torch.arange(1, side + 1, device=matrices.device, dtype=matrices.dtype).sin() * 43758.5453).frac()
    vector = (start / start.norm()).expand(len(matrices), 1, side)
    earlier, beta, numbers = vector, torch.zeros_like(unit), [unit, matrices.norm(dim=(1, 2), keepdim=True).square()]
    for _ in range(min(LANCZOS_STEPS, side + 2)):
        rest = vector @ matrices.mT @ matrices - beta * earlier
        alpha = rest @ vector.mT
        rest = rest - alpha * vector
        beta = rest.norm(dim=2, keepdim=True)
        earlier, vector = vector, rest / beta.clamp(min=1e-18)
        numbers += [alpha, beta]
    return torch.cat(numbers, dim=2)[:, 0]


def _finish(count: int, numbers: np.ndarray) -> dict[str, float]:
    if not np.isfinite(numbers).all():
        return {"spectral_norm": np.nan, "stable_rank": np.nan}
    return max(map(_measures, numbers.reshape(count, -1)), key=lambda found: found["spectral_norm"])


def _measures(numbers: np.ndarray) -> dict[str, float]:
    unit, squares, alpha, beta = numbers[0], numbers[1], numbers[2::2], numbers[3:-1:2]
    largest = max(0.0, np.linalg.eigvalsh(np.diag(alpha) + np.diag(beta, -1))[-1])
    return {"spectral_norm": unit * largest**0.5, **({"stable_rank": squares / largest} if largest else {})}
