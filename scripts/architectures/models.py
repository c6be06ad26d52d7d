"""This module builds tiny models of the architectures in transformers, and batches that they can learn in part."""

from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

TASKS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (transformers.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": (transformers.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "image": (
        transformers.AutoModelForImageClassification,
        modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    ),
}
NAMES = [f"{task}:{kind}" for task, (_, kinds) in TASKS.items() for kind in kinds]
# More weights, or more tensors and elements saved for the backward, would make the scoring take hours.
MAX_WEIGHTS, MAX_SAVED, MAX_ELEMENTS = 500_000, 600, 2_000_000
# Each architecture has its own names for the same sizes.
_SIZES = {
    0: "pad_token_id decoder_start_token_id",
    1: "bos_token_id n_group topk_group",
    2: "eos_token_id num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_experts_per_tok",
    3: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers",
    4: "num_local_experts num_experts n_routed_experts",
    8: "rotary_dim patch_size",
    16: "head_dim d_kv moe_intermediate_size shared_expert_intermediate_size",
    32: "hidden_size d_model n_embd dim embed_dim embedding_size image_size",
    48: "intermediate_size d_ff ffn_dim n_inner encoder_ffn_dim decoder_ffn_dim hidden_dim",
    64: "vocab_size max_position_embeddings",
}


def make_batch(name: str) -> dict[str, torch.Tensor]:
    if name.startswith("image:"):
        labels = torch.randint(4, (4,))
        return {"pixel_values": torch.randn(4, 3, 32, 32) + (labels[:, None, None, None] - 1.5) / 2, "labels": labels}
    tokens = (torch.randint(1, 4, (4, 12)).cumsum(1) + torch.randint(60, (4, 1))) % 60 + 4
    return {"input_ids": tokens, "labels": tokens}


def make_model(name: str) -> Any:
    """Return a model with the gradients of one batch. Raise an error if it cannot be made tiny and trained."""
    task, kind = name.split(":")
    usual = transformers.CONFIG_MAPPING[kind]()
    sizes = {key: size for size, keys in _SIZES.items() for key in keys.split() if _can_set(usual, key)}
    config = type(usual)(**sizes, **({"num_labels": 4} if task == "image" else {}))
    with torch.device("meta"):
        if config.sub_configs or TASKS[task][0].from_config(config).num_parameters() > MAX_WEIGHTS:
            raise ValueError("too large")
    model, saved = TASKS[task][0].from_config(config).float().train(), []

    def count(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor.numel())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        loss = model(**make_batch(name)).loss
    if len(saved) > MAX_SAVED or sum(saved) > MAX_ELEMENTS:
        raise ValueError("too slow")
    loss.backward()
    return model


def _can_set(config: Any, key: str) -> bool:
    is_derived = isinstance(getattr(type(config), key, None), property)
    return not is_derived and isinstance(getattr(config, key, ""), int | None)
