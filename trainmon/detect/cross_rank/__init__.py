"""This package holds the rules that compare ranks. No rank sees another's records, so they run on stored files."""
