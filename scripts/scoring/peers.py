"""Two other monitors' rules, restated on the rows of a run. Each gives the rows that it flags, the first first."""

import pandas as pd

MSPROBES_KINDS = [
    *("actv", "actv_grad", "grad_unreduced", "grad_reduced"),
    *("param_origin", "param_updated", "exp_avg", "exp_avg_sq"),
]
WINDOW = 128


def msprobe(rows: pd.DataFrame) -> pd.DataFrame:
    """Not finite, or a norm or mean over 1.5 times the moving average of its magnitude."""
    rows = rows[rows.kind.isin(MSPROBES_KINDS)].sort_values(["step", "seq"])
    flagged = (rows.nans > 0) | (rows.infs > 0)
    series = rows.groupby(["kind", "name", "micro_step", "call"], dropna=False).ngroup()
    for size in (rows["norm"], rows["mean"].abs()):
        history = size.groupby(series).transform(lambda one: one.ewm(alpha=0.01, adjust=False).mean().shift())
        flagged |= (history > 0) & (size > 1.5 * history)
    return rows[flagged]


def six_sigma(rows: pd.DataFrame) -> pd.DataFrame:
    """A loss or gradient norm that is not within 6 deviations above the mean of the last 128, once there are 64."""
    rows = rows[(rows.kind == "scalars") & rows.name.isin(["loss", "grad_norm"])].sort_values(["step", "name"])

    def is_outlier(values: pd.Series) -> pd.Series:
        before = values.shift().rolling(WINDOW, min_periods=WINDOW // 2)
        return ~(values.abs() < float("inf")) | (values > before.mean() + 6 * before.std())

    return rows[rows.groupby("name").value.transform(is_outlier).astype(bool)].sort_values(["step", "seq"])


PEERS = {"msProbe's rule": msprobe, "6 sigma": six_sigma}
