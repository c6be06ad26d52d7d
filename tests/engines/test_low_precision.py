"""Weights and optimizer state in few bits, with the real bitsandbytes and torchao."""

import pytest
import torch
from torch import nn

import trainmon
from tests.support import ALL_OPS, OUTPUT
from tests.support.harness import Plain, assert_harmless, rows_by_key, simple_loop
from tests.support.reference import assert_statistics
from tests.support.torch_engines import mesh_of
from trainmon import TrainerMon
from trainmon.analysis.report import analyse
from trainmon.engines.accessors import SlicedAccessor

pytestmark = pytest.mark.slow

WIDTH = 64
loop = simple_loop(steps=4, shape=(16, WIDTH))


def healthy_notes():
    report = analyse(OUTPUT)
    assert report.incidents == []
    return {note["name"]: note["reason"] for note in report.not_observed}


def around(layer):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), layer, nn.Linear(WIDTH, 16))
    return model, torch.optim.AdamW([one for one in model.parameters() if one.requires_grad])


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.uint8, torch.int8])
def test_quantized_weights_are_named_and_raise_no_alarm(storage):
    import bitsandbytes as bnb

    def build():
        if storage is torch.int8:
            return around(bnb.nn.Linear8bitLt(WIDTH, WIDTH, False, has_fp16_weights=False).to("cpu"))
        return around(bnb.nn.Linear4bit(WIDTH, WIDTH, False, quant_type="nf4", quant_storage=storage).to("cpu"))

    packed = build()[0][1].weight
    assert packed.dtype is storage and (storage is not torch.bfloat16 or packed.isnan().any())
    frame = assert_harmless(build, loop, {"collect": [*trainmon.config.DEFAULT_SOURCES, "spectrum", "precision"]})
    assert "1.weight" not in set(frame.name)
    assert {"0.weight", "1.output", "2.weight"} <= set(frame.name)
    assert set(healthy_notes()) == {"quantized weights"}


@pytest.mark.parametrize("name", ["AdamW8bit", "PagedAdamW32bit"])
def test_coded_and_paged_state_is_named_and_other_state_is_true(name):
    import bitsandbytes as bnb

    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1))
    optimizer = getattr(bnb.optim, name)(model.parameters())
    loop(model, optimizer, plain := Plain())
    if name.startswith("Paged"):  # Only CUDA pages, so the state gets the marks that it would have there.
        optimizer.is_paged, optimizer.prefetch_state = True, lambda _: None
        for key in ("state1", "state2"):
            optimizer.state[model[0].weight][key].is_paged = True
    with TrainerMon({"ops": ALL_OPS}).set_monitor(model, optimizer):
        loop(model, optimizer, plain)
    frame = trainmon.load(OUTPUT)
    assert set(frame[frame.name == "0.weight"].kind).isdisjoint(optimizer.state[model[0].weight])
    last = rows_by_key(frame)["state2", "0.bias", frame.step.max(), None, None]
    assert_statistics(last, optimizer.state[model[0].bias]["state2"])
    assert ("paged" if name.startswith("Paged") else "codes") in healthy_notes()["state1"]


class PrecisionAwareAdam(torch.optim.AdamW):
    """Keeps its state as TransformerEngine's FusedAdam does: scaled fp16 moments, and int16 halves of the masters."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.master_weights, self.true_state = True, self.state

    def get_unscaled_state(self, param, key):
        return self.true_state[param][key]

    def step(self):
        self.state = self.true_state
        super().step()
        self.state = {
            one: {
                "step": state["step"],
                "exp_avg": state["exp_avg"],
                "exp_avg_sq": (state["exp_avg_sq"] * 65504 / state["exp_avg_sq"].max()).half(),
                "master_param": one.detach().view(torch.int32).short(),
            }
            for one, state in self.true_state.items()
        }


def test_scaled_state_and_hidden_masters_are_named():
    def build():
        model = nn.Linear(WIDTH, 1)
        return model, PrecisionAwareAdam(model.parameters())

    frame = assert_harmless(build, loop, {"collect": ["parameters", "optimizer", "adam"]})
    assert set(frame.kind) == {"scalars", "param_origin", "param_updated", "exp_avg"}
    assert set(healthy_notes()) == {"update", "exp_avg_sq", "master_param", "adam"}


def test_a_float8_weight_is_recorded_by_its_values_and_its_scale():
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    model, optimizer = around(nn.Linear(WIDTH, WIDTH, False).requires_grad_(False))
    quantize_(model[1], Float8WeightOnlyConfig())
    with TrainerMon({"ops": ALL_OPS}).set_monitor(model, optimizer):
        loop(model, optimizer, Plain())
    rows, weight = rows_by_key(trainmon.load(OUTPUT)), model[1].weight
    assert weight.qdata.dtype is torch.float8_e4m3fn
    assert_statistics(rows["param_origin", "1.weight", 3, None, None], weight.qdata.float() * weight.scale)
    assert_statistics(rows["param_scale", "1.weight", 3, None, None], weight.scale)
    assert healthy_notes() == {}


def test_a_ranks_slice_of_a_float8_weight_holds_only_its_own_values():
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    layer = nn.Linear(WIDTH, WIDTH, False).requires_grad_(False)
    quantize_(layer, Float8WeightOnlyConfig())
    accessor = SlicedAccessor(layer.weight, None)
    accessor.own(5, 40, (0, 1), layer.weight, 5)
    values, spec = accessor.master_weight()
    assert spec.size == 40 and values.equal((layer.weight.qdata.float() * layer.weight.scale).flatten()[5:45])


def train_in_float8(rank):
    from torch.distributed.fsdp import fully_shard
    from torchao import float8

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH, False), nn.Linear(WIDTH, 16, False))
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    float8.convert_to_float8_training(model, config=config)
    # Gloo has no fp8 types, so the gather moves the same bytes as uint8.
    gather = torch.distributed.all_gather_single
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torch.distributed,
            "all_gather_single",
            lambda output_tensor, input_tensor, **kwargs: gather(
                output_tensor.view(torch.uint8), input_tensor.view(torch.uint8), **kwargs
            ),
        )
        fully_shard(model, mesh=mesh_of(shards=2))
        optimizer = torch.optim.AdamW(model.parameters())
        with TrainerMon({"ops": ALL_OPS}).set_monitor(model, optimizer):
            for _ in range(3):
                float8.precompute_float8_dynamic_scale_for_fsdp(model)
                before = model[0].weight.to_local()._tensor.clone()
                model(torch.randn(16, WIDTH)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    return before


def test_weights_that_fsdp_gathers_in_float8(two):
    whole = torch.cat(two(train_in_float8))
    rows = rows_by_key(trainmon.load(OUTPUT, merge=True))
    assert_statistics(rows["param_origin", "0.weight", 2, None, None], whole)
    assert {("exp_avg", "0.weight", 2, None, None), ("update", "0.weight", 2, None, None)} <= rows.keys()
    scales = trainmon.load(OUTPUT, kinds="param_scale", names="0.weight", steps=2)
    assert list(scales["max"]) == pytest.approx([whole.abs().max().item() / 448] * 2)
    assert healthy_notes() == {}
