"""Validates submissions against a split, and scores them."""
