"""The scores of Latent Intrinsics (Zhang et al., 2024), on values from -1 to 1."""

import math

import cv2
import numpy as np

from relightbench.io.images import IntensityArray
from relightbench.metrics.pixelwise import Mask, compute_rmse, convert_mask
from relightbench.metrics.ssim import compute_shifted_ssims, compute_ssim

SIGNED_ZERO = 127.5  # the value from 0 to 255 that is 0 on a scale from -1 to 1


def compute_signed_scores(
    prediction: IntensityArray, target: IntensityArray, mask: Mask | None = None
) -> dict[str, float]:
    """Return the signed and corrected RMSE and SSIM of two H x W x 3 images from 0 to 255.

    The corrected scores first subtract each channel's mean error from `prediction`, unclamped.
    """
    means = [cv2.mean(image, convert_mask(mask))[:3] for image in (prediction, target)]
    mean_errors = np.subtract(means[0], means[1])
    rmse = 2 * compute_rmse(prediction, target, mask)
    if mask is None:
        shift = np.full(3, -SIGNED_ZERO)
        shifts = np.array([[shift, shift], [shift - mean_errors, shift]])
        ssim, corrected_ssim = compute_shifted_ssims(prediction, target, shifts, None, "uniform")
    else:  # Zero outside the mask is zero after the shift, so the images themselves are shifted.
        signed_target = np.subtract(target, SIGNED_ZERO, dtype=np.float64)
        ssim, corrected_ssim = (
            compute_ssim(prediction - (SIGNED_ZERO + offset), signed_target, mask, "uniform")
            for offset in (np.zeros(3), mean_errors)
        )
    corrected_mse = rmse**2 - np.square(mean_errors / SIGNED_ZERO).mean()
    return {
        "signed_rmse": rmse,
        "signed_ssim": ssim,
        "corrected_rmse": math.sqrt(max(corrected_mse, 0)),
        "corrected_ssim": corrected_ssim,
    }
