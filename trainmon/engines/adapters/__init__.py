"""One adapter per engine. Its `find(modules, optimizers)` gives an `Engine` if those objects show it to be in use."""
