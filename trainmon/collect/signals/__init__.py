"""The signals for large models: measures that need more than one pass over a tensor."""
