"""What the optimizer's parameter groups say of some rows."""

from functools import lru_cache

import numpy as np

from trainmon.schema.loop import Groups
from trainmon.schema.records import Layout, StepRecord


def groups_in(record: StepRecord) -> Groups:
    return record.layout.derive(_evident_groups) if record.loop is None else record.loop.groups


def _evident_groups(layout: Layout) -> Groups:
    """Files do not say which parameter is in which group, but there may be only one."""
    is_alone = "lr_1" not in layout.scalar_rows
    return Groups({series[1:3]: 0 for series in layout.series if is_alone}, [0.0])


@lru_cache(maxsize=16)
def group_numbers(layout: Layout, groups: Groups) -> np.ndarray:
    """For each row, the number of its parameter's group, or -1."""
    return np.array([groups.numbers.get(series[1:3], -1) for series in layout.series], int)


@lru_cache(maxsize=16)
def eps_of(layout: Layout, groups: Groups) -> np.ndarray:
    return np.array([*groups.eps, 0.0])[group_numbers(layout, groups)]
