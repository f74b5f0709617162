"""Finds the scoring conventions that reproduce published values."""
