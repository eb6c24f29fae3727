"""A run's folder and its records. It needs no model, so any program can watch a run."""
