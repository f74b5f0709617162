"""Trains any method: `train` is the entry point, and `trainer` the loop."""
