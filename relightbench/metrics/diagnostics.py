"""Measures of whether the light moved. They are this project's own, and affect no rank.

Each image is downsampled and given the target's histograms, which discounts colour and exposure.
The part that a linear combination of the input and its blurs explains is then subtracted. The
target's residual is the change that only relighting causes, and a prediction is scored on how well
its own residual matches that.
"""

from functools import lru_cache
from statistics import fmean
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from relightbench.io.images import Pixels, shrink_to_fit

Doubles = NDArray[np.float64]

_MAX_SIDE = 128
# Standard deviations, as fractions of the longer side.
_BLUR_FRACTIONS = (1 / 128, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)
# From this sigma and side on, every blur weight is small enough to be read from an 8-bit image.
_MIN_MATRIX_BLUR_PIXELS = 8
# A shadow is darker than the other image by both this ratio and this many 8-bit levels.
_SHADOW_RATIO = 0.5
_SHADOW_LEVELS = 16
_MIN_REGION_FRACTION = 0.002
# If the lights are unknown, a residual below this fraction of the target's contrast is no move.
_MIN_RESIDUAL_FRACTION = 0.1


@lru_cache(maxsize=64)
def _get_blur_matrix(side: int, sigma: float) -> Doubles:
    """Return OpenCV's 8-bit blur along one axis, whose weights are multiples of 1/256."""
    weights = cv2.GaussianBlur(np.eye(side, dtype=np.uint8) * 255, (1, 0), 1, sigmaY=sigma)
    return weights / 256


def _blur_image(image: NDArray[Any], fraction: float) -> NDArray[Any]:
    height, width = image.shape[:2]
    sigma = fraction * max(height, width)
    if image.dtype != np.uint8 or min(sigma, height, width) < _MIN_MATRIX_BLUR_PIXELS:
        return cv2.GaussianBlur(image, (0, 0), sigma)
    # Two matrix products give the same values as OpenCV's hundreds of taps for each pixel.
    vertical = _get_blur_matrix(height, sigma)
    horizontal = _get_blur_matrix(width, sigma)
    planes: Doubles = vertical @ image.transpose(2, 0, 1).astype(float) @ horizontal.T
    return (planes + 0.5).astype(np.uint8).transpose(1, 2, 0)


def _match_histograms(image: Pixels, target: Pixels) -> Doubles:
    """Return pixels x 3 values: each level becomes the mean of `target`'s values at its ranks."""
    channels = []
    for values, target_values in zip(image.reshape(-1, 3).T, target.reshape(-1, 3).T, strict=True):
        counts = np.bincount(values, minlength=256)
        sums = np.concatenate([[0], np.sort(target_values, kind="stable").cumsum(dtype=float)])
        ends = counts.cumsum()
        channels.append(((sums[ends] - sums[ends - counts]) / np.maximum(counts, 1))[values])
    return np.stack(channels, axis=-1)


def _find_shadow(dark: Doubles, bright: Doubles) -> NDArray[np.bool_]:
    return (dark < _SHADOW_RATIO * bright) & (bright - dark > _SHADOW_LEVELS)


class Diagnostics:
    """The diagnostics of one case, for any number of predictions.

    Args:
        source: The H x W x 3 uint8 input.
        target: Its ground truth, of the same shape.
        moved: Whether the light's direction changes, or None to decide from the pixels.
    """

    def __init__(self, source: Pixels, target: Pixels, moved: bool | None = None) -> None:
        self._target = shrink_to_fit(target, _MAX_SIDE)
        source = shrink_to_fit(source, _MAX_SIDE)
        matched_source = _match_histograms(source, self._target)
        source_brightness = matched_source.mean(axis=1)
        target_brightness = self._target.reshape(-1, 3).mean(axis=1)
        brightness_image = source_brightness.reshape(self._target.shape[:2])
        columns: list[NDArray[Any]] = [np.ones(len(matched_source)), matched_source]
        columns.append(source.reshape(-1, 3))
        for fraction in _BLUR_FRACTIONS:
            # Blurring before and after matching differ, and a prediction may do either.
            blurred = _match_histograms(_blur_image(source, fraction), self._target)
            columns += [_blur_image(brightness_image, fraction).ravel(), blurred.mean(axis=1)]
        vectors, singular_values, _ = np.linalg.svd(np.column_stack(columns), full_matrices=False)
        self._basis: Doubles = vectors[:, singular_values > 1e-8 * singular_values[0]]
        self._target_residual = self._compute_residual(target_brightness)
        residual_size = self._target_residual.std()
        if moved is None:
            moved = bool(residual_size > _MIN_RESIDUAL_FRACTION * target_brightness.std())
        self._has_moved = moved and residual_size > 1e-3
        self._regions = {
            "shadows_removed": _find_shadow(source_brightness, target_brightness),
            "shadows_cast": _find_shadow(target_brightness, source_brightness),
        }

    def __call__(self, prediction: Pixels) -> dict[str, float | None]:
        """Return each diagnostic of `prediction`, or None where it does not apply."""
        prediction = shrink_to_fit(prediction, _MAX_SIDE)
        brightness = _match_histograms(prediction, self._target).mean(axis=1)
        error = self._compute_residual(brightness) - self._target_residual
        shadow_scores = {
            name: self._score_region(error, region) for name, region in self._regions.items()
        }
        applicable_scores = [score for score in shadow_scores.values() if score is not None]
        return {
            "shading": self._score_region(error, np.ones(len(error), bool)),
            "shadows": fmean(applicable_scores) if applicable_scores else None,
            **shadow_scores,
            "colour_error": _compute_colour_error(prediction, self._target),
        }

    def _compute_residual(self, brightness: Doubles) -> Doubles:
        return brightness - self._basis @ (brightness @ self._basis)

    def _score_region(self, error: Doubles, region: NDArray[np.bool_]) -> float | None:
        if not self._has_moved or region.mean() < _MIN_REGION_FRACTION:
            return None
        target_norm = np.linalg.norm(self._target_residual[region])
        return float(1 - np.linalg.norm(error[region]) / target_norm)


def _compute_colour_error(prediction: Pixels, target: Pixels) -> float | None:
    """Return the mean angle in degrees between RGB vectors, weighted by the smaller norm."""
    predicted, expected = (image.reshape(-1, 3).astype(float) for image in (prediction, target))
    lengths = np.linalg.norm([predicted, expected], axis=2)
    cosines = (predicted * expected).sum(axis=1) / np.maximum(lengths.prod(axis=0), 1)
    weights = lengths.min(axis=0)
    angles = np.degrees(np.arccos(np.minimum(cosines, 1)))
    return float(np.average(angles, weights=weights)) if weights.any() else None
