"""This module defines the step record, which collectors fill, rules judge, sinks store and readers rebuild."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trainmon.schema import kinds
from trainmon.schema.evidence import Evidence
from trainmon.schema.loop import LoopReport

# Kernels fill the first ten statistics, from which `rms` and `absmax` are derived. A scalar's value is its `mean`.
STATS = ("min", "max", "mean", "norm", "std", "zeros", "nans", "infs", "numel", "checksum", "rms", "absmax")
MIN, MAX, MEAN, NORM, STD, ZEROS, NANS, INFS, NUMEL, CHECKSUM, RMS, ABSMAX = range(len(STATS))
MEASURED = CHECKSUM + 1
MAGNITUDES = [NORM, MEAN, MAX, MIN, RMS, ABSMAX]
COUNTS = ("nans", "infs", "numel", "checksum")
# Attention masks fill in -1e4 or less, and this limit leaves room for the score that is added.
MASK_FILL = -5e3

LOSS = "loss"
GRAD_NORM = "grad_norm"
GRAD_NORM_PART = "grad_norm_part"
NORMS = (GRAD_NORM, GRAD_NORM_PART)
LOSS_SCALE = "loss_scale"
SKIPPED = "skipped"
WALL_TIME = "wall_time"
HOST_MEMORY = "host_memory"
DEVICE_MEMORY = "device_memory"
FULL_STEP = "full_step"
MONITOR_COST = "monitor_cost"
# These scalars differ between two runs that compute the same numbers.
OF_THE_MACHINE = (WALL_TIME, HOST_MEMORY, DEVICE_MEMORY, FULL_STEP, MONITOR_COST)

# These phases name the rows of the `timing` kind.
PHASES = ("between_steps", "forward", "backward", "communication", "optimizer", "other")
BETWEEN_STEPS, FORWARD, BACKWARD, COMMUNICATION, OPTIMIZER, OTHER = PHASES

Labels = Mapping[str, Any]
Shape = Sequence[int]
T = TypeVar("T")


class Series(NamedTuple):
    """A `Series` is the key of a row within a step."""

    kind: str
    name: str
    vpp_stage: int = 0
    micro_step: int | None = None
    call: int = 0


class Fields(NamedTuple):
    """`Fields` holds the fields of many series as columns."""

    kinds: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    stages: tuple[int, ...] = ()
    micro_steps: tuple[int | None, ...] = ()
    calls: tuple[int, ...] = ()


def each(describe: Callable[[Any], object], values: Sequence[Hashable], dtype: type = bool) -> np.ndarray:
    """Return `describe(value)` for each of `values`, with one call for each distinct value."""
    distinct = dict.fromkeys(values)
    found = dict(zip(distinct, map(describe, distinct), strict=True))
    return np.fromiter(map(found.__getitem__, values), dtype, len(values))


class Layout:
    """A `Layout` lists the rows of a step. Steps with the same rows share a layout, and so share what it caches.

    A model that routes its input has a new layout at every step, so what is derived avoids running Python for each row.
    """

    def __init__(self, series: tuple[Series, ...], dtypes: tuple[str, ...]) -> None:
        self.series = series
        self.dtypes = dtypes
        self._derived: dict[Any, Any] = {}

    def __len__(self) -> int:
        return len(self.series)

    def derive(self, make: Callable[["Layout"], T]) -> T:
        """Return `make(self)`, computed once per layout."""
        try:
            return self._derived[make]
        except KeyError:
            pass
        return self._derived.setdefault(make, make(self))

    @cached_property
    def fields(self) -> Fields:
        # `zip(*self.series)` would hold an iterator for each row, which brings on the garbage collector.
        return Fields(*(tuple(map(itemgetter(number), self.series)) for number in range(len(Series._fields))))

    @cached_property
    def keys(self) -> list[tuple[str, int]]:
        """Return each row's name and stage, which identify a tensor across kinds."""
        return list(zip(self.fields.names, self.fields.stages, strict=True))

    @cached_property
    def rows_by_kind(self) -> dict[str, np.ndarray]:
        listed = list(dict.fromkeys(self.fields.kinds))
        numbers = each(listed.index, self.fields.kinds, int)
        return {kind: (numbers == number).nonzero()[0] for number, kind in enumerate(listed)}

    def rows_by_key(self, kind: str) -> dict[tuple[str, int], int]:
        """Map the name and stage of each tensor of `kind` to its last row."""
        rows = self.rows_by_kind.get(kind, np.empty(0, int)).tolist()
        return dict(zip(map(self.keys.__getitem__, rows), rows, strict=True))

    @cached_property
    def scalar_rows(self) -> dict[str, int]:
        return {self.series[row].name: int(row) for row in self.rows_by_kind.get(kinds.SCALARS, ())}

    def rows_like(self, rows: np.ndarray, kind: str) -> np.ndarray:
        """Return, for each of `rows`, the last row of `kind` with the same name and stage, or -1 if there is none."""
        wanted = map(self.keys.__getitem__, rows.tolist())
        return np.fromiter(map(self.rows_by_key(kind).get, wanted, repeat(-1)), int, len(rows))

    def mask(self, *wanted: str) -> np.ndarray:
        """Return a mask of the rows whose kind is in `wanted`."""
        chosen = np.zeros(len(self), bool)
        for kind in self.rows_by_kind.keys() & wanted:
            chosen[self.rows_by_kind[kind]] = True
        return chosen

    def where(self, condition: Callable[[kinds.KindSpec], object]) -> np.ndarray:
        """Return a mask of the rows whose kind meets `condition`."""
        return self.mask(*(kind for kind in self.rows_by_kind if condition(kinds.spec(kind))))

    def csv_columns(self, kind: str, ops: Sequence[str]) -> list[str]:
        """List the columns of a kind's CSV file."""
        entry, columns = kinds.spec(kind), ["vpp_stage", "name", "step"]
        if entry.is_value:
            return [*columns, "value", "seq"]
        if entry.is_per_call or self.series[self.rows_by_kind[kind][0]].micro_step is not None:
            columns.append("micro_step")
        columns += [*(entry.measures or (*ops, "shape", "dtype", "infs", "numel")), "seq"]
        if entry.is_per_call or entry.labels:
            columns.append("call")
        return [*columns, *(["checksum"] if entry.has_checksum else []), *entry.labels]


@lru_cache(maxsize=16)
def shared_layout(series: tuple[Series, ...], dtypes: tuple[str, ...]) -> Layout:
    return Layout(series, dtypes)


@dataclass(frozen=True)
class Resources:
    """`Resources` holds what the rules need to know of a step's time and memory, beyond the rows that are stored."""

    # The host's clock gives these seconds for each of `PHASES`.
    seconds: Mapping[str, float]
    micro_steps: int
    # Each memory scalar's name maps to the bytes that the process could use at most.
    memory_limits: Mapping[str, float]


@dataclass
class StepRecord:
    """A `StepRecord` holds the statistics of one step on one rank.

    `values[row, stat]` counts only where `present[row, stat]`: NaN is a value, not a gap.
    """

    step: int
    layout: Layout
    values: np.ndarray
    present: np.ndarray
    shapes: Sequence[Shape | None]
    seq: np.ndarray
    # The columns begin with STATS. Kinds with measures of their own, such as an entropy, add more.
    columns: tuple[str, ...] = STATS
    labels: Mapping[Series, Labels] = field(default_factory=dict)
    # `loop`, `resources` and `evidence` are not stored, so they are None in a record that was read from files.
    loop: LoopReport | None = None
    resources: Resources | None = None
    # A step that `step_interval` leaves out has a record only for its logged values.
    is_observed: bool = True
    evidence: Evidence | None = None
    # The step was observed, but its files hold no more than the scalars and the timing.
    is_thinned: bool = False
    # The observed step before this one lacked rows that this one has: it was a sentinel step, or was thinned out.
    follows_gap: bool = False
    # `RuleRunner` sets this to the rank's pipeline stage.
    pp_stage: int = 0

    def scalar(self, name: str) -> float | None:
        row = self.layout.scalar_rows.get(name)
        return None if row is None or not self.present.item(row, MEAN) else self.values.item(row, MEAN)

    @cached_property
    def is_sentinel(self) -> bool:
        """Return whether the step was observed at sentinel depth only, to keep within a `budget`."""
        return self.scalar(FULL_STEP) == 0

    def non_finite(self) -> np.ndarray:
        """Return a mask of the rows whose tensor has a NaN or an infinity, going by the statistics that are present."""
        values, present = self.values, self.present
        flagged = (present[:, NANS] & (values[:, NANS] > 0)) | (present[:, INFS] & (values[:, INFS] > 0))
        flagged[(present > np.isfinite(values)).ravel().nonzero()[0] // len(self.columns)] = True
        return flagged

    def take(self, rows: np.ndarray) -> "StepRecord":
        chosen = rows.tolist()
        layout = shared_layout(
            *(tuple(map(one.__getitem__, chosen)) for one in (self.layout.series, self.layout.dtypes))
        )
        shapes = list(map(self.shapes.__getitem__, chosen))
        return StepRecord(
            self.step, layout, self.values[rows], self.present[rows], shapes, self.seq[rows], self.columns, self.labels
        )


def derive_stats(values: np.ndarray, present: np.ndarray) -> None:
    """Fill in missing statistics in place, from rms = norm / sqrt(numel) and absmax = max(|min|, |max|)."""
    with np.errstate(all="ignore"):
        sized = present[:, NUMEL] & (values[:, NUMEL] > 0)
        root = np.sqrt(values[:, NUMEL])
        for stat, known, value in (
            (RMS, present[:, NORM] & sized, values[:, NORM] / root),
            (NORM, present[:, RMS] & sized, values[:, RMS] * root),
            (ABSMAX, present[:, MIN] & present[:, MAX], np.abs(np.maximum(-values[:, MIN], values[:, MAX]))),
        ):
            np.copyto(values[:, stat], value, where=known & ~present[:, stat])
            present[:, stat] |= known


def pool_stats(
    values: np.ndarray, present: np.ndarray, starts: np.ndarray, columns: Sequence[str] = STATS
) -> tuple[np.ndarray, np.ndarray]:
    """Merge each group of consecutive rows that begins at one of `starts`, as if its tensors were concatenated."""
    sizes = np.diff(starts, append=len(values))
    if (alone := sizes == 1).all():
        return values[starts].astype(float), present[starts]
    group = np.repeat(np.arange(len(starts)), sizes)
    # Rows from files without a `numel` column all get the same weight.
    weight = np.where(present[:, NUMEL], values[:, NUMEL], 1.0)
    usable = present & (weight > 0)[:, None]
    pooled = np.zeros((len(starts), values.shape[1]))
    peaks = [name for entry in kinds.KINDS.values() for name in entry.peak_measures]

    def column(stat: int, neutral: float = 0.0) -> np.ndarray:
        return np.where(usable[:, stat], values[:, stat], neutral)

    with np.errstate(all="ignore"):
        share = np.nan_to_num(weight / np.add.reduceat(weight, starts)[group])
        pooled[:, MIN] = np.minimum.reduceat(column(MIN, np.inf), starts)
        for stat in (MEAN, ZEROS, *range(len(STATS), values.shape[1])):
            pooled[:, stat] = np.add.reduceat(column(stat) * share, starts)
        for stat in (MAX, ABSMAX, *(columns.index(name) for name in peaks if name in columns)):
            pooled[:, stat] = np.maximum.reduceat(column(stat, -np.inf), starts)
        for stat in (NANS, INFS, NUMEL):
            pooled[:, stat] = np.add.reduceat(column(stat), starts)
        spread = np.hypot(column(STD), column(MEAN) - pooled[group, MEAN])
        root = np.sqrt(share)
        for stat, parts in ((NORM, column(NORM)), (RMS, column(RMS) * root), (STD, spread * root)):
            # hypot(inf, nan) is inf, where torch's norm is NaN.
            poisoned = np.logical_or.reduceat(np.isnan(parts), starts)
            pooled[:, stat] = np.where(poisoned, np.nan, np.hypot.reduceat(parts, starts))

    # This is not the concatenation's checksum, but it is equal wherever the same tensors come in the same order.
    odd = 2 * (np.arange(len(values)) - starts[group]).astype(np.uint64) + 1
    pooled[:, CHECKSUM] = np.add.reduceat(np.nan_to_num(column(CHECKSUM)).astype(np.uint64) * odd, starts) % 2**32

    known = np.logical_or.reduceat(present, starts)
    pooled[alone] = values[starts[alone]]
    known[~alone, STD] &= known[~alone, MEAN]
    known[~alone, CHECKSUM] = False
    return pooled, known


@lru_cache(maxsize=1 << 14)
def split_slot(name: str) -> tuple[str, str]:
    """Split an activation's name into module and side: `blocks.0.input_mask` gives `blocks.0` and `input`."""
    module, _, slot = name.rpartition(".")
    return module, slot.partition("_")[0]


def is_batch(series: Series, pp_stage: int) -> bool:
    """Return whether `series` is the first stage's input. A later stage's is what the stage before has made."""
    return series.kind == kinds.ACTV and series.name.startswith(".input") and not (pp_stage or series.vpp_stage)


def is_inside(module: str, parent: str) -> bool:
    """Return whether `module` is a strict descendant of `parent`. The root module's name is empty."""
    return module.startswith(parent + ".") if parent else bool(module)


def total_norm(norms: Sequence[float]) -> float:
    """Return the global gradient norm, sqrt(sum(norm ** 2)), from the norms of gradients or of the ranks' parts."""
    # hypot(inf, nan) is inf, where torch's norm is NaN.
    return math.nan if math.isnan(sum(norms)) else math.hypot(*norms)
