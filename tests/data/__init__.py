"""Tests of cases, splits and the rules that all benchmarks share."""
