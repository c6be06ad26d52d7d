"""Faults in tiny models of transformers' architectures are placed at their layer, or under a budget at its block."""

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("causal:llama", "model.layers.1.mlp.gate_proj"),
        ("seq2seq:bart", "model.decoder.layers.0.encoder_attn.v_proj"),
        ("masked:albert", "albert.encoder.albert_layer_groups.0.albert_layers.0.ffn"),
    ],
)
def test_each_fault_is_placed_and_the_steps_before_are_quiet(name, layer):
    from architectures.trials import run_trial

    grades = run_trial(name, 0, layer)
    assert [grade for grade in grades if grade.outcome not in ("right", "quiet")] == []
    assert len(grades) == 8
