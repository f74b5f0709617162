"""VIDIT, the data of AIM 2020 and NTIRE 2021. Methods may import its lights and tone curve."""

from relightbench.benchmarks.vidit.lights import (
    DIRECTIONS,
    KELVINS,
    LIGHTS,
    TRACK1_SOURCE,
    TRACK1_TARGET,
    Light,
    convert_class_to_kelvin,
    convert_temperature_to_kelvin,
)
from relightbench.benchmarks.vidit.tone_curve import (
    apply_tone_curve,
    compute_light_color,
    invert_tone_curve,
)

__all__ = [
    "DIRECTIONS",
    "KELVINS",
    "LIGHTS",
    "TRACK1_SOURCE",
    "TRACK1_TARGET",
    "Light",
    "apply_tone_curve",
    "compute_light_color",
    "convert_class_to_kelvin",
    "convert_temperature_to_kelvin",
    "invert_tone_curve",
]
