"""Layers, losses and recipes that several methods share."""
