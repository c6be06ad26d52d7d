"""The step clock, and one collector per source of tensors."""
