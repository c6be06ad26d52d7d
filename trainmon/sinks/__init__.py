"""This package holds the sinks, which take each judged step out of the process."""
