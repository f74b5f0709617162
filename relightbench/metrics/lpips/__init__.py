"""LPIPS 0.1 (Zhang et al., 2018): its networks, weights, and NumPy and torch backends."""
