"""Writers and readers of a run's files. Nothing here imports torch."""
