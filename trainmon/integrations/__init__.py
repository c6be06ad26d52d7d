"""Callbacks for trainers. Each imports its own trainer, so nothing here is imported with `trainmon`."""
