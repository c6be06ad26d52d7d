"""This module measures the spectral norm and stable rank of weight matrices, by Lanczos iteration."""

from functools import partial

import numpy as np
import torch

from trainmon.collect.collector import Collector, CollectorContext
from trainmon.collect.model_index import ParamInfo
from trainmon.collect.signals.common import named_by, plain
from trainmon.engines.autograd import unintercepted
from trainmon.engines.engine import AnyOptimizer
from trainmon.schema import kinds
from trainmon.stats.torch_kernel import widened
from trainmon.utils.signal_handlers import raise_if_from_handler

# By Kuczynski and Wozniakowski's bound for a random start, under 1 in 4,000 matrices of side 10,000 is off by 1%.
LANCZOS_STEPS = 48
# Matrices of one shape are stacked up to this many elements, which saves launches.
STACK_SIZE = 1 << 24


class SpectrumSignal(Collector):
    """The `SpectrumSignal` runs the Lanczos steps on the device before each update, and the eigensolver on the host."""

    component = kinds.SPECTRUM
    needs_full_steps = True

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        self._named = named_by(self._config, "linear_hook")

    def before_update(self, optimizer: AnyOptimizer) -> None:
        alike: dict[object, list[tuple[ParamInfo, torch.Tensor]]] = {}
        rows = self._steps.buffer.new_rows()
        with unintercepted():
            for param in self._index.params_of(optimizer):
                if (matrix := self._matrix_of(param)) is not None:
                    alike.setdefault((matrix.shape, matrix.dtype, matrix.device), []).append((param, matrix))
            for found in alike.values():
                count = max(1, STACK_SIZE // found[0][1].numel())
                for first in range(0, len(found), count):
                    params, matrices = zip(*found[first : first + count], strict=True)
                    results = _tridiagonalise(torch.cat(matrices)).unflatten(0, (len(params), -1))
                    finish = partial(_finish, results.shape[1])
                    for param, numbers in zip(params, results.flatten(1), strict=True):
                        rows.add_measures(param.series[kinds.SPECTRUM], numbers, finish)

    def _matrix_of(self, param: ParamInfo) -> torch.Tensor | None:
        """Return the weight as a batch of one matrix, or of one for each expert. Return None if it is not measured."""
        is_wanted = self._named.matches(param.name, param.stage) if self._named else param.is_target
        is_wanted = is_wanted and param not in self._index.coded
        shard = param.accessor.weight() if is_wanted and not torch.nn.parameter.is_lazy(param.parameter) else None
        if shard is None or len(shard[0].shape if shard[1] is None else shard[1].shape) < 2:
            return None
        try:
            if shard[1] is not None and shard[1].part:
                raise RuntimeError("this rank has only a shard of the matrix")
            if not (shard[0].numel() and shard[0].ndim > 1):
                return None
            is_stack = shard[0].ndim == 3 and "expert" in param.name.lower()
            return plain(shard[0]) if is_stack else plain(shard[0]).flatten(1)[None]
        except RuntimeError as reason:
            raise_if_from_handler(reason)
            self._errors.not_observed(str(reason), f"{kinds.SPECTRUM}/{param.name}")
            return None


def _tridiagonalise(matrices: torch.Tensor) -> torch.Tensor:
    """Return `[unit, norm(A)**2, alpha_1, beta_1, alpha_2, ...]` for each matrix W.

    `unit = max(abs(W))`, `A = W / unit`, and the norm is Frobenius'. The alphas and betas are the diagonal and the
    off-diagonal of the Lanczos matrix that approximates A's Gram matrix.
    """
    matrices = widened(matrices if matrices.shape[1] >= matrices.shape[2] else matrices.mT)
    tiny, side = torch.finfo(matrices.dtype).tiny, matrices.shape[2]
    unit = torch.maximum(matrices.amax((1, 2), True), -matrices.amin((1, 2), True)).clamp(min=tiny)
    matrices /= unit
    # The start vector is fixed and only looks random, so that no generator's state changes.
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


COLLECTOR = SpectrumSignal
