"""This package is the TensorBoard plugin that provides trainmon's tab."""
