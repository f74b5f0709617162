"""PSNR, RMSE and gain-aligned PSNR of two H x W x 3 images with values from 0 to 255."""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from relightbench.io.images import IntensityArray

Mask = NDArray[np.bool_]  # H x W, True where pixels are scored


def convert_mask(mask: Mask | None) -> Any:
    """Return `mask` as the uint8 array that OpenCV takes, or None."""
    return None if mask is None else mask.view(np.uint8)


def zero_outside_mask(image: IntensityArray, mask: Mask | None) -> IntensityArray:
    """Return `image` with black where `mask` is False."""
    return image if mask is None else cv2.copyTo(image, convert_mask(mask))


def compute_mse(
    prediction: IntensityArray, target: IntensityArray, mask: Mask | None = None
) -> float:
    """Return the mean squared error of two arrays of one shape and dtype, in their own units."""
    value_count = target.size if mask is None else 3 * int(np.count_nonzero(mask))
    return cv2.norm(prediction, target, cv2.NORM_L2SQR, convert_mask(mask)) / value_count


def convert_mse_to_psnr(mse: float, peak: float = 255) -> float:
    """Return 10 log10(peak^2 / mse) in decibels, which is infinite for an `mse` of 0."""
    if mse == math.inf:
        return -math.inf
    return 10 * math.log10(peak**2 / mse) if mse else math.inf


def compute_psnr(
    prediction: IntensityArray, target: IntensityArray, mask: Mask | None = None
) -> float:
    """Return the peak signal-to-noise ratio, from one mean squared error over all channels."""
    return convert_mse_to_psnr(compute_mse(prediction, target, mask))


def compute_rmse(
    prediction: IntensityArray, target: IntensityArray, mask: Mask | None = None
) -> float:
    """Return the root mean squared error on a scale from 0 to 1."""
    return math.sqrt(compute_mse(prediction, target, mask)) / 255


def compute_gain_psnr(
    prediction: IntensityArray, target: IntensityArray, mask: Mask | None = None
) -> float:
    """Return the PSNR after scaling each channel by its least-squares gain, and clipping.

    This is the alignment of Stanford-ORB (Kuang et al., 2023). A black channel stays black.
    """
    mse = 0.0
    for channel in range(3):
        predicted, expected = (
            (image[..., channel] if mask is None else image[..., channel][mask]).astype(np.float64)
            for image in (prediction, target)
        )
        energy = np.vdot(predicted, predicted)
        predicted *= np.vdot(predicted, expected) / energy if energy else 0
        mse += compute_mse(predicted.clip(0, 255, out=predicted), expected) / 3
    return convert_mse_to_psnr(mse)
