"""This package holds helpers for text, name patterns, files and progress bars. It imports no other trainmon package."""
