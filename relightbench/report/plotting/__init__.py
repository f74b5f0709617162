"""Figures that Matplotlib draws."""
