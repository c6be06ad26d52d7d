"""This package turns a stored run into ranked incidents, and runs the rules across ranks."""
