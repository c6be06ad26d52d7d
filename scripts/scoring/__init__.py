"""Scores the default rules, and two others, on real small trainings: `scripts/score.sh`."""
