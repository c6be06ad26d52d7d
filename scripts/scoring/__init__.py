"""This package scores the default rules, and two other monitors', on small trainings. `scripts/score.sh` runs it."""
