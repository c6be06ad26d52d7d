"""Statistics of tensors: the table that holds them, and one kernel per device."""
