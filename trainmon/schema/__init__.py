"""This package defines the data that all layers share: records, kinds, findings, run metadata, names and errors."""
