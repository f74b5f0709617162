"""Prediction with a trained model: the `run` and `predict` commands."""
