"""The `precision` source, against real casts."""

import pytest
import torch
from torch import nn

from tests.support.harness import assert_harmless, keep, rows_by_key, with_adamw
from trainmon.stats import torch_kernel

FORMATS = {"fp16": torch.float16, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
KINDS = {"actv": "actv", "actv_grad": "actv_grad", "param_origin": "param", "grad_reduced": "grad"}


def by_casting(tensor):
    tensor, shares = tensor.float().cpu(), {}
    for name, dtype in FORMATS.items():
        largest = torch.finfo(dtype).max
        shares[f"{name}_overflow"] = tensor.abs() > largest
        shares[f"{name}_underflow"] = (tensor != 0) & (tensor.to(dtype).float() == 0)
        if name != "fp16":
            scaled = tensor * (largest / tensor.abs().max())
            shares[f"{name}_scaled_underflow"] = (tensor != 0) & (scaled.to(dtype).float() == 0)
    return {column: flags.double().mean().item() for column, flags in shares.items()}


def wide_ranging():
    model = nn.Sequential(nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 3))
    model[0].weight.data *= torch.logspace(-9, 0, 24)[:, None]
    return model


@pytest.mark.parametrize("scales", [False, True])
def test_the_shares_are_those_that_a_cast_loses(kernel, scales, monkeypatch):
    monkeypatch.setattr(torch_kernel, "chunk_size", lambda device: 100)

    def loop(model, optimizer, run):
        scaler = torch.amp.GradScaler(torch.empty(0).device.type, 256.0, enabled=scales)
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(2):
                run.backward(model(torch.randn(9, 24) * torch.logspace(-9, 6, 24)).mean() * 1e-3, scaler)
            run.update(optimizer, lambda: scaler.step(optimizer))
            scaler.update()

    rows = rows_by_key(assert_harmless(with_adamw(wide_ranging), loop, {"collect": ["precision"]}))
    expected = {
        (f"precision_{KINDS[kind]}", name, *place): by_casting(tensor)
        for (kind, name, *place), tensor in keep(with_adamw(wide_ranging), loop).items()
        if kind in KINDS and not name.startswith(".") and not (kind == "actv_grad" and name.endswith("input"))
    }
    assert rows.keys() == expected.keys()
    for key, shares in expected.items():
        assert {column: rows[key][column] for column in shares} == pytest.approx(shares, abs=1e-6), key
    for column in by_casting(torch.ones(1)):
        assert any(0 < shares[column] < 1 for shares in expected.values()), column
