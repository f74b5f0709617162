"""Discovers and scores entries, and computes ranks and their uncertainty. It renders nothing."""
