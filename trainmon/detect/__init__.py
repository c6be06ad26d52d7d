"""This package holds the rules, and folds their findings into ranked incidents. It does not import torch."""
