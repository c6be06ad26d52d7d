"""This package provides functions that exist only for users who come from msProbe's monitor."""
