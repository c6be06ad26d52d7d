"""This package tests whether the links between devices or ranks move data intact, for `trainmon probe`."""
