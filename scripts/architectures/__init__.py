"""This package scores where trainmon places faults in models that others wrote."""
