"""This module defines the columnar tables in which readers pass stored rows to the merge and to cross-rank rules."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from trainmon.schema import records

FLOAT32_MAX = float(np.finfo(np.float32).max)
KEY_COLUMNS = ("vpp_stage", "step", "micro_step", "seq", "call", "sequence", "bytes")
TEXT_COLUMNS = ("name", "shape", "dtype", "op", "group", "site")

Key = TypeVar("Key", bound=Hashable)


@dataclass
class Texts:
    """`Texts` is a dictionary-encoded column of strings: row i holds `words[codes[i]]`."""

    codes: np.ndarray
    words: list[str]

    def __getitem__(self, rows: np.ndarray) -> "Texts":
        return Texts(self.codes[rows], self.words)

    def decoded(self) -> np.ndarray:
        """Return the column as an array of strings."""
        return np.array(self.words, object)[self.codes]


@dataclass
class RowTable:
    """A `RowTable` holds rows of one kind, such as those of a CSV file, in columns.

    `keys` and `texts` hold only the columns that the source has. `measures` names the columns of `values`.
    """

    kind: str
    keys: dict[str, np.ndarray]
    texts: dict[str, Texts]
    measures: list[str]
    values: np.ndarray
    present: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    @property
    def extra_columns(self) -> tuple[str, ...]:
        return tuple(name for name in self.measures if name not in (*records.STATS, "value"))

    def statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `values` and `present` with the columns of `records.STATS`, followed by `extra_columns`."""
        columns = (*records.STATS, *self.extra_columns)
        places = [columns.index("mean" if name == "value" else name) for name in self.measures]
        values = np.zeros((len(self), len(columns)))
        present = np.zeros(values.shape, bool)
        values[:, places], present[:, places] = self.values, self.present
        return values, present

    def take(self, rows: np.ndarray) -> "RowTable":
        keys = {name: column[rows] for name, column in self.keys.items()}
        texts = {name: column[rows] for name, column in self.texts.items()}
        return replace(self, keys=keys, texts=texts, values=self.values[rows], present=self.present[rows])


class ShardKey(NamedTuple):
    """A `ShardKey` identifies a rank's part of a tensor. Ranks with the same key hold replicas.

    The first three fields identify the whole tensor. If the part is one of `terms` terms of a pending reduction,
    `partial` names that reduction.
    """

    # `home` is the lowest of the ranks that hold the tensor.
    home: int
    vpp_stage: int
    name: str
    part: str = ""
    # `shape` is the whole tensor's and `size` counts this part's elements. Both may be unset for an unsharded tensor.
    shape: tuple[int, ...] | None = None
    size: int = 0
    partial: str = ""
    terms: int = 1


class Numbering(Generic[Key]):
    """A `Numbering` assigns consecutive integers to keys, in the order in which it first sees them."""

    def __init__(self) -> None:
        self.keys: list[Key] = []
        self._numbers: dict[Key, int] = {}

    def __call__(self, key: Key) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.keys)
            self.keys.append(key)
        return self._numbers[key]


@dataclass
class Gathered:
    """`Gathered` holds rows of one kind from many ranks, with the requested statistics in `values`.

    `folder` indexes the attempt's folders. `shard`, `dtype` and `shape` hold numbers that a `Gatherer` assigned.
    """

    folder: np.ndarray
    step: np.ndarray
    shard: np.ndarray
    seq: np.ndarray
    dtype: np.ndarray
    shape: np.ndarray
    values: np.ndarray
    present: np.ndarray

    def __len__(self) -> int:
        return len(self.step)

    def take(self, rows: np.ndarray) -> "Gathered":
        return Gathered(*(column[rows] for column in vars(self).values()))


def changes(*columns: np.ndarray) -> np.ndarray:
    """Return a mask of the first row and of each row that differs from the previous row in any of `columns`."""
    changed = np.zeros(len(columns[0]), bool)
    changed[:1] = True
    for column in columns:
        changed[1:] |= column[1:] != column[:-1]
    return changed


def as_float32(values: np.ndarray) -> np.ndarray:
    """Narrow `values` to float32. A finite value stays finite, so that it is not mistaken for an overflow."""
    return np.where(np.isinf(values), values, values.clip(-FLOAT32_MAX, FLOAT32_MAX)).astype(np.float32)
