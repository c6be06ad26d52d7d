"""This package holds small trainings, healthy and faulty, for `trainmon demo` and for scoring the rules."""
