"""Tests of the built-in benchmarks."""
