"""This package carries out `alert.action` on a non-finite step, and replays a captured step."""
