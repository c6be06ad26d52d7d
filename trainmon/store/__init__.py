"""This package reads, encodes, indexes and merges a run's files. It imports no torch."""
