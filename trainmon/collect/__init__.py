"""This package tracks where steps begin and end, and holds one collector for each source of tensors."""
