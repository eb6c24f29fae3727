"""Stops a long command cleanly, on all ranks at once, when a signal comes or its time is up."""
