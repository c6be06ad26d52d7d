"""This module restates two other monitors' rules. Each takes a run's rows and returns the flagged rows in order."""

import pandas as pd

MSPROBES_KINDS = [
    *("actv", "actv_grad", "grad_unreduced", "grad_reduced"),
    *("param_origin", "param_updated", "exp_avg", "exp_avg_sq"),
]
WINDOW = 128


def msprobe(rows: pd.DataFrame) -> pd.DataFrame:
    """Flag the rows with a NaN or an infinity, or whose norm or |mean| exceeds 1.5 x its own moving average."""
    rows = rows[rows.kind.isin(MSPROBES_KINDS)].sort_values(["step", "seq"])
    flagged = (rows.nans > 0) | (rows.infs > 0)
    series = rows.groupby(["kind", "name", "micro_step", "call"], dropna=False).ngroup()
    for size in (rows["norm"], rows["mean"].abs()):
        history = size.groupby(series).transform(lambda one: one.ewm(alpha=0.01, adjust=False).mean().shift())
        flagged |= (history > 0) & (size > 1.5 * history)
    return rows[flagged]


def six_sigma(rows: pd.DataFrame) -> pd.DataFrame:
    """Flag a loss or gradient norm that is non-finite, or above mean + 6 * std of the previous 64 to 128 values."""
    rows = rows[(rows.kind == "scalars") & rows.name.isin(["loss", "grad_norm"])].sort_values(["step", "name"])

    def is_outlier(values: pd.Series) -> pd.Series:
        before = values.shift().rolling(WINDOW, min_periods=WINDOW // 2)
        return ~(values.abs() < float("inf")) | (values > before.mean() + 6 * before.std())

    return rows[rows.groupby("name").value.transform(is_outlier).astype(bool)].sort_values(["step", "seq"])


PEERS = {"msProbe's rule": msprobe, "6 sigma": six_sigma}
