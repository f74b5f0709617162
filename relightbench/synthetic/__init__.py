"""Procedural scenes, rendered into a data directory."""
