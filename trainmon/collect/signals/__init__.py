"""This package holds the signals: opt-in measures for large models that need more than one pass over a tensor."""
