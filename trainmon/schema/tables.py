"""This module defines stored rows in columns, as readers hand them to the merge and to the rules across ranks."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from trainmon.schema import records

KEY_COLUMNS = ("vpp_stage", "step", "micro_step", "seq", "call", "sequence", "bytes")
TEXT_COLUMNS = ("name", "shape", "dtype", "op", "group", "site")

Key = TypeVar("Key", bound=Hashable)


@dataclass
class Texts:
    """A column of few distinct strings."""

    codes: np.ndarray
    words: list[str]

    def __getitem__(self, rows: np.ndarray) -> "Texts":
        return Texts(self.codes[rows], self.words)

    def spelt(self) -> np.ndarray:
        return np.array(self.words, object)[self.codes]


@dataclass
class RowTable:
    """A file's rows. `keys` and `texts` hold only the columns that it has; `measures` names its other ones."""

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
        """`values` and `present` in the columns of `records.STATS`, followed by the extra ones."""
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
    """Ranks with the same `ShardKey` have replicas. The first three fields name the whole tensor."""

    # The lowest rank of those that hold it.
    home: int
    vpp_stage: int
    name: str
    part: str = ""
    # Of the whole tensor, and the number of elements here; unknown where the part is all of it.
    shape: tuple[int, ...] | None = None
    size: int = 0
    partial: str = ""
    terms: int = 1


class Numbering(Generic[Key]):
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
    """Rows of many ranks. `folder` indexes the launch's folders; `values` has the statistics that were asked for."""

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
    """Which rows differ from the one before in any of the columns."""
    changed = np.zeros(len(columns[0]), bool)
    changed[:1] = True
    for column in columns:
        changed[1:] |= column[1:] != column[:-1]
    return changed
