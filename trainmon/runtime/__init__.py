"""This package runs one monitor on one rank: it connects the collectors, the rules and the sinks."""
