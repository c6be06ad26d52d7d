"""This package holds the rules about a run's processes: whether they crashed, were killed or stalled."""
