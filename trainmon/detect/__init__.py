"""Rules over arrays of series, and the folding and ranking of what they find. Nothing here imports torch."""
