"""This package compares two runs or two checkpoints, for `trainmon compare`."""
