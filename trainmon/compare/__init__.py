"""`trainmon compare`: two runs, or two checkpoints."""
