"""Turns what a user names as the model of `run` or `predict` into a `Baseline`."""
