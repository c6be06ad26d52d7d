"""trainmon's tab in TensorBoard."""
