"""This module trains stock models of transformers, with random weights, at sizes that one GPU would be given."""

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

CLASSES = 20
Batch = dict[str, torch.Tensor]


class Stock:
    """A `Stock` is one of the `MODELS` in an ordinary loop, with bf16 autocast, clipping and fused AdamW."""

    def __init__(self, name: str, device: str) -> None:
        torch.manual_seed(0)
        self._device, self._is_rehearsal = device, device == "cpu"
        with torch.device(device):
            self.model, self._batch = MODELS[name](self)
        self._trained = [one for one in self.model.train().parameters() if one.requires_grad]
        self.optimizer = torch.optim.AdamW(self._trained, 2e-5, fused=True)

    def step(self) -> None:
        with torch.autocast(self._device, torch.bfloat16, enabled=not self._is_rehearsal):
            loss = self.model(**self._batch()).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _images(self, count: int) -> Callable[[], Batch]:
        """Return a source of noise whose colour tells its class."""
        colours, (count, side) = torch.randn(CLASSES, 1, 1, 3), (2, 32) if self._is_rehearsal else (count, 224)

        def batch() -> Batch:
            labels = torch.randint(CLASSES, (count,), device=self._device)
            pixels = torch.randn(count, side, side, 3, device=self._device) + colours[labels]
            return {"pixel_values": pixels.permute(0, 3, 1, 2), "labels": labels}

        return batch

    def _tokens(self, *shape: int) -> Callable[[], Batch]:
        def batch() -> Batch:
            rises = torch.randint(1, 9, (2, 16) if self._is_rehearsal else shape, device=self._device)
            return dict.fromkeys(("input_ids", "labels"), rises.cumsum(1) % 256)

        return batch

    def _decoder(self, layers: int, width: int) -> dict[str, Any]:
        layers, width, words = (2, 32, 256) if self._is_rehearsal else (layers, width, 32000)
        sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": max(4, width // 128)}
        return {**sizes, "vocab_size": words, "use_cache": False}

    def resnet(self) -> Any:
        small = {"depths": [1, 2], "hidden_sizes": [16, 32]} if self._is_rehearsal else {}
        model: Any = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=CLASSES, **small))
        return model.to(memory_format=torch.channels_last), self._images(256)

    def vit(self) -> Any:
        small = {"num_hidden_layers": 2, "hidden_size": 24, "image_size": 32} if self._is_rehearsal else {}
        return hf.ViTForImageClassification(hf.ViTConfig(num_labels=CLASSES, **small)), self._images(256)

    def phi(self) -> Any:
        config = hf.Phi3Config(**self._decoder(12, 1024), intermediate_size=4096, pad_token_id=None, eos_token_id=0)
        return hf.Phi3ForCausalLM(config), self._tokens(8, 2048)

    def experts(self) -> Any:
        experts = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
        return hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**self._decoder(8, 1024), **experts)), self._tokens(8, 2048)

    def lora(self) -> Any:
        import peft

        base: Any = hf.LlamaForCausalLM(hf.LlamaConfig(**self._decoder(16, 2048), intermediate_size=6144))
        adapters = peft.LoraConfig(target_modules=["q_proj", "v_proj"])
        return peft.get_peft_model(base if self._is_rehearsal else base.bfloat16(), adapters), self._tokens(4, 1024)


MODELS = {
    "ResNet-50": Stock.resnet,
    "ViT-B": Stock.vit,
    "Phi-3": Stock.phi,
    "Qwen3-MoE": Stock.experts,
    "LoRA": Stock.lora,
}
