"""This module adapts a user's function to the interface of a step rule."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from trainmon.detect.rule import NOTHING, Flags, StepRule
from trainmon.schema import records
from trainmon.schema.records import Layout, StepRecord

if TYPE_CHECKING:
    import pandas as pd

Check = Callable[["pd.DataFrame"], Any]


class UserRule(StepRule):
    """A `UserRule` passes each step's rows to the user's `check` as a DataFrame, and flags the rows that it selects."""

    needs_live = "wholly"
    is_lasting = is_mistake = True
    check: ClassVar[Check]

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        import pandas as pd

        values = np.where(record.present, record.values, np.nan)
        is_scalar = record.layout.where(lambda kind: kind.is_value)
        cells = {**record.layout.derive(_keys), "step": record.step, **dict(zip(record.columns, values.T, strict=True))}
        frame = pd.DataFrame({**cells, "value": np.where(is_scalar, values[:, records.MEAN], np.nan)})
        found = type(self).check(frame)
        if found is None:
            return NOTHING
        found = found["norm"] if isinstance(found, pd.DataFrame) and "norm" in found else found
        if not (isinstance(found, pd.Series) and found.index.isin(frame.index).all() and found.index.is_unique):
            raise TypeError(f"it must return a column of the rows that it flags, not {type(found).__name__}")
        if pd.api.types.is_bool_dtype(found):
            found = found[found.fillna(False).astype(bool)]
        rows = np.sort(found.index.to_numpy(int))
        rows = rows[usable[rows]]
        stat = record.columns.index(found.name) if found.name in record.columns else records.NORM
        return Flags(rows, np.where(is_scalar[rows], records.MEAN, stat), np.full(len(rows), np.nan), "")

    @classmethod
    def symptom(cls, op: str, value: float | None, expected: float | None) -> str:
        return "is flagged" if value is None else f"is {value:.4g}" if op == "value" else f"has {op} {value:.4g}"


def _keys(layout: Layout) -> dict[str, Any]:
    import pandas as pd

    frame = pd.DataFrame(layout.series, columns=records.Series._fields).assign(dtype=layout.dtypes)
    return dict(frame.astype({"micro_step": "Int64"}).items())
