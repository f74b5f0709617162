"""Image and illumination metrics. `functional` holds the public forms."""
