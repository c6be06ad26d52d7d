"""Statistics in NumPy's float64, written with no look at the kernels."""

import math

import numpy as np
import torch


def statistics(tensor, eps=1e-8):
    dense = tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()
    values = dense.resolve_neg().double().flatten().cpu().numpy()
    counts = {"nans": np.isnan(values).sum(), "infs": np.isinf(values).sum(), "numel": values.size}
    if not values.size:
        return {**counts, "norm": 0.0}
    with np.errstate(all="ignore"):
        peak = np.abs(values).max()
        unit = 2.0 ** (math.frexp(peak)[1] - 1) if 0 < peak < np.inf else 1.0
        scaled = values / unit
        return {
            **counts,
            "min": values.min(),
            "max": values.max(),
            "absmax": peak,
            "mean": scaled.mean() * unit,
            "norm": np.sqrt(np.square(scaled).sum()) * unit,
            "rms": np.sqrt(np.square(scaled).mean()) * unit,
            "std": (scaled - scaled[0]).std() * unit,
            "zeros": (np.abs(values) < eps).mean(),
        }


def assert_statistics(found, tensor, label="", eps=1e-8, rtol=1e-5):
    """Each statistic in `found` is the tensor's: within `rtol`, which for the mean is a share of the RMS."""
    expected = statistics(tensor, eps)
    compared = expected.keys() & found.keys()
    assert compared, label
    for op in compared:
        tolerance = rtol * expected["rms"] if op == "mean" and np.isfinite(expected["rms"]) else 0
        one, right = float(found[op]), float(expected[op])
        is_close = math.isfinite(right) and abs(one - right) <= tolerance + rtol * abs(right)
        if not is_close:  # NumPy's check takes long, but knows NaN and Inf, and words the failure
            np.testing.assert_allclose(one, right, rtol=rtol, atol=tolerance, err_msg=f"{op} of {label}")


def checksum(tensor):
    """As docs/output.md defines it, in Python's integers."""
    width = min(4, tensor.element_size())
    data = bytes(tensor.detach().contiguous().flatten().view(torch.uint8).tolist())
    words = [int.from_bytes(data[at : at + width], "little") for at in range(0, len(data), width)]
    return sum((word ^ (word >> 16)) * (2 * index + 1) for index, word in enumerate(words)) % 2**32
