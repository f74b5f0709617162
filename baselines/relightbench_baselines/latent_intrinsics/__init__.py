"""Latent Intrinsics (Zhang et al., 2024), written from a description of its code."""
