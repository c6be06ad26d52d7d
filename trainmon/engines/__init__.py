"""This package adapts torch and its training engines, and is the only home of private APIs and patches."""
