"""Small real trainings, healthy and with faults: for `trainmon demo`, and for scoring the rules."""
