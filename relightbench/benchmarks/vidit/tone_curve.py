"""Conversion between linear radiance and the pixel values of VIDIT, for arrays and tensors."""

from typing import Any

import numpy as np

_TOE, _CONTRAST, _SHOULDER, _GAMMA = 0.006, 1.5, 0.35, 2.2
_XYZ_TO_RGB = np.array(
    [[3.2405, -1.5371, -0.4985], [-0.9693, 1.8760, 0.0416], [0.0556, -0.2040, 1.0572]]
)


def apply_tone_curve(radiance: Any) -> Any:
    """Map linear `radiance` to values in [0, 1) by a filmic curve that clips dim values to 0."""
    exposed = (radiance - _TOE).clip(min=0) ** _CONTRAST
    return (exposed / (exposed + _SHOULDER)) ** (1 / _GAMMA)


def invert_tone_curve(values: Any) -> Any:
    """Map `values` in [0, 1] to linear radiance, which is 0 for black and finite for white."""
    linear = values.clip(0, 0.9995) ** _GAMMA
    return (_SHOULDER * linear / (1 - linear)) ** (1 / _CONTRAST) + _TOE * (values > 0)


def compute_light_color(kelvin: Any) -> Any:
    """Compute the color of a black body by the fit of Krystek (1985) to the Planckian locus.

    Args:
        kelvin: A temperature from 1,000 to 15,000, or an array of them.

    Returns:
        Linear float32 sRGB at unit luminance, along a new last axis.
    """
    t = np.asarray(kelvin, float)
    u = (0.860117757 + 1.54118254e-4 * t + 1.28641212e-7 * t**2) / (
        1 + 8.42420235e-4 * t + 7.08145163e-7 * t**2
    )
    v = (0.317398726 + 4.22806245e-5 * t + 4.20481691e-8 * t**2) / (
        1 - 2.89741816e-5 * t + 1.61456053e-7 * t**2
    )
    xyz = np.stack([1.5 * u / v, np.ones_like(u), (4 - u - 10 * v) / (2 * v)], -1)
    return np.maximum(xyz @ _XYZ_TO_RGB.T, 0.01).astype(np.float32)
