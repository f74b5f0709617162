"""Procedural interiors under a bounced flash, windows and a lamp."""
