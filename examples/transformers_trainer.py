"""Monitors a Hugging Face Trainer. Run with python, or with torchrun on several ranks."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from trainmon.integrations.transformers import TrainmonCallback

model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0))
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (256, 16))]
arguments = TrainingArguments("checkpoints", max_steps=10, report_to="none", use_cpu=not torch.cuda.is_available())

Trainer(model, arguments, train_dataset=data, callbacks=[TrainmonCallback()]).train()
