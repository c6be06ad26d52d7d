"""This package computes statistics of tensors into a table, with one kernel per kind of device."""
