"""CIEDE2000 (Sharma, Wu and Dalal, 2005) between two sRGB images, under D65."""

import math
from typing import Any

import numpy as np

from relightbench.io.images import IntensityArray
from relightbench.metrics.jit import compile_inline, compile_kernel
from relightbench.metrics.pixelwise import Mask

RGB_TO_XYZ = np.array([
    [0.412453, 0.357580, 0.180423],
    [0.212671, 0.715160, 0.072169],
    [0.019334, 0.119193, 0.950227],
]) / np.array([[0.95047], [1.0], [1.08883]])  # fmt: skip
LAB_THRESHOLD = 0.008856  # Below it, CIELAB's cube root is replaced by a line.
_DEGREE = math.pi / 180


def decode_srgb(values: Any, library: Any) -> Any:
    """Convert sRGB `values` from 0 to 255 to linear light. `library` is `numpy` or `torch`."""
    scaled = values / 255
    curve = ((scaled.clip(min=0) + 0.055) / 1.055) ** 2.4
    return library.where(scaled > 0.04045, curve, scaled / 12.92)


_LINEAR_VALUES = decode_srgb(np.arange(256), np)


@compile_inline
def _weight_chroma(chroma: Any) -> Any:
    """Return C^7 / (C^7 + 25^7), the term under the roots of equations 4 and 17."""
    power = chroma**7
    return power / (power + 25.0**7)


@compile_inline
def compute_ciede2000(first: Any, second: Any, library: Any) -> Any:
    """Evaluate equations 2 to 22, with hues in radians.

    Args:
        first: One colour's f(X/Xn), f(Y/Yn) and f(Z/Zn), as numbers or tensors.
        second: The same for the other colour.
        library: `math` for numbers, or `torch` for tensors.
    """
    l1 = 116 * first[1] - 16
    a1 = 500 * (first[0] - first[1])
    b1 = 200 * (first[1] - first[2])
    l2 = 116 * second[1] - 16
    a2 = 500 * (second[0] - second[1])
    b2 = 200 * (second[1] - second[2])
    lab_chroma = (library.sqrt(a1**2 + b1**2) + library.sqrt(a2**2 + b2**2)) / 2
    a_scale = 1.5 - library.sqrt(_weight_chroma(lab_chroma)) / 2
    a1 = a1 * a_scale
    a2 = a2 * a_scale
    c1 = library.sqrt(a1**2 + b1**2)
    c2 = library.sqrt(a2**2 + b2**2)
    h1 = library.atan2(b1, a1) % math.tau
    h2 = library.atan2(b2, a2) % math.tau
    hue_change = (h2 - h1 + math.pi) % math.tau - math.pi
    hue = (h1 + hue_change / 2) % math.tau
    chroma = (c1 + c2) / 2
    squared_offset = ((l1 + l2) / 2 - 50) ** 2
    hue_weight = (
        1
        - 0.17 * library.cos(hue - 30 * _DEGREE)
        + 0.24 * library.cos(2 * hue)
        + 0.32 * library.cos(3 * hue + 6 * _DEGREE)
        - 0.20 * library.cos(4 * hue - 63 * _DEGREE)
    )
    lightness_term = (l2 - l1) / (1 + 0.015 * squared_offset / library.sqrt(20 + squared_offset))
    chroma_term = (c2 - c1) / (1 + 0.045 * chroma)
    hue_distance = 2 * library.sqrt(c1 * c2) * library.sin(hue_change / 2)
    hue_term = hue_distance / (1 + 0.015 * chroma * hue_weight)
    rotation_angle = 60 * _DEGREE * library.exp(-(((hue / _DEGREE - 275) / 25) ** 2))
    rotation = -2 * library.sqrt(_weight_chroma(chroma)) * library.sin(rotation_angle)
    # The rotation is at most 2 sin(60 degrees) in magnitude, so the sum is never negative.
    return library.sqrt(
        lightness_term**2 + chroma_term**2 + hue_term**2 + rotation * chroma_term * hue_term
    )


@compile_inline
def _compress_xyz(red: float, green: float, blue: float, row: int) -> float:
    value = RGB_TO_XYZ[row, 0] * red + RGB_TO_XYZ[row, 1] * green + RGB_TO_XYZ[row, 2] * blue
    return float(value ** (1 / 3)) if value > LAB_THRESHOLD else 7.787 * value + 16 / 116


@compile_inline
def _convert_pixel(pixel: IntensityArray, table: IntensityArray | None) -> tuple[float, ...]:
    if table is None:
        red, green, blue = pixel[0], pixel[1], pixel[2]
    else:
        red, green, blue = table[pixel[0]], table[pixel[1]], table[pixel[2]]
    x = _compress_xyz(red, green, blue, 0)
    return x, _compress_xyz(red, green, blue, 1), _compress_xyz(red, green, blue, 2)


@compile_kernel
def _sum_differences(
    prediction: IntensityArray, target: IntensityArray, table: IntensityArray | None
) -> float:
    """Sum over two N x 3 arrays of linear values, or of indices into `table` if it is given."""
    total = 0.0
    for index in range(len(prediction)):
        first = prediction[index]
        second = target[index]
        if first[0] != second[0] or first[1] != second[1] or first[2] != second[2]:
            total += compute_ciede2000(
                _convert_pixel(first, table), _convert_pixel(second, table), math
            )
    return total


def compute_delta_e(
    prediction: IntensityArray, target: IntensityArray, mask: Mask | None = None
) -> float:
    """Return the mean CIEDE2000 difference of two H x W x 3 images with values from 0 to 255."""
    first, second = (
        image.reshape(-1, 3) if mask is None else image[mask] for image in (prediction, target)
    )
    if first.dtype == np.uint8:
        return _sum_differences(first, second, _LINEAR_VALUES) / len(first)
    first, second = (decode_srgb(values.astype(np.float64), np) for values in (first, second))
    return _sum_differences(first, second, None) / len(first)
