"""`trainmon probe`: whether links between devices and ranks move data intact."""
