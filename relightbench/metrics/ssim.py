"""Structural similarity (Wang et al., 2004), equal to scikit-image's two usual forms."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from relightbench.io.images import IntensityArray
from relightbench.metrics.jit import allocate_aligned, compile_inline, compile_kernel, flatten_rows
from relightbench.metrics.pixelwise import Mask, zero_outside_mask

Doubles = NDArray[np.float64]
_BLOCK_WIDTH = 96  # values at a time, so that the rows under the window stay in the L1 cache


@dataclass(frozen=True)
class SsimWindow:
    """A separable window: its taps along one axis, and the factor applied to variances."""

    taps: tuple[float, ...]
    variance_correction: float  # N / (N - 1) for a sample covariance


def _build_gaussian_taps(radius: int, sigma: float) -> tuple[float, ...]:
    curve = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return tuple((curve / curve.sum()).tolist())


SSIM_WINDOWS = {
    "gaussian": SsimWindow(_build_gaussian_taps(5, 1.5), 1.0),
    "uniform": SsimWindow((1 / 7,) * 7, 49 / 48),
}


@compile_inline
def compute_local_ssim(
    total: Any,
    difference: Any,
    total_squared: Any,
    difference_squared: Any,
    variance_correction: float,
    total_shift: Any,
    difference_shift: Any,
) -> Any:
    """Evaluate equation 13 on a scale of 0 to 255, for numbers or tensors.

    The first four arguments are the local means of x + y, x - y and their squares, which hold the
    same information as the usual five. Variances are small differences of large means, so scores
    need float64. The shifts are added to x + y and x - y, which changes no variance.
    """
    shifted_total = total + total_shift
    shifted_difference = difference + difference_shift
    luminance = shifted_total * shifted_total + 2 * (0.01 * 255) ** 2
    contrast = variance_correction * (total_squared - total * total) + 2 * (0.03 * 255) ** 2
    luminance_error = shifted_difference * shifted_difference
    contrast_error = variance_correction * (difference_squared - difference * difference)
    numerator = (luminance - luminance_error) * (contrast - contrast_error)
    return numerator / ((luminance + luminance_error) * (contrast + contrast_error))


@compile_kernel
def _sum_local_ssim(
    prediction: IntensityArray,
    target: IntensityArray,
    weights: NDArray[np.uint8] | None,
    taps: tuple[float, ...],
    variance_correction: float,
    shifts: Doubles,
    sums: Doubles,
    buffers: tuple[Doubles, ...],
    ring: Doubles,
) -> None:
    """Add the SSIM of every whole window of two H x 3W images to each of `sums`.

    Args:
        weights: A weight for each whole window, or None for 1.
        shifts: len(sums) x 2 x _BLOCK_WIDTH: the shifts of x + y and x - y in each column.
        buffers: For a row's four moments, their means, the taps, and the rotated taps.
        ring: For horizontally filtered rows; image row r is stored at r % len(taps).
    """
    size = len(taps)  # A tuple's length is fixed at compile time, which unrolls the filters.
    margin = 3 * (size - 1)
    height, width = prediction.shape
    moments, means, row_taps, column_taps = buffers
    for block in range((width - margin + _BLOCK_WIDTH - 1) // _BLOCK_WIDTH):
        left = block * _BLOCK_WIDTH
        count = _BLOCK_WIDTH if left + _BLOCK_WIDTH + margin < width else width - margin - left
        for row in range(height):
            for x in range(count + margin):
                predicted = np.float64(prediction[row, np.uint64(left + x)])
                expected = np.float64(target[row, np.uint64(left + x)])
                total = predicted + expected
                difference = predicted - expected
                moments[0, x] = total
                moments[1, x] = difference
                moments[2, x] = total * total
                moments[3, x] = difference * difference
            for tap in range(size):
                row_taps[0, tap] = column_taps[0, (row + 1 + tap) % size] = taps[tap]
            for moment in range(4):
                for x in range(count):
                    mean = 0.0
                    for tap in range(size):
                        mean += row_taps[0, tap] * moments[moment, x + 3 * tap]
                    ring[moment, row % size, x] = mean
                for x in range(count):
                    mean = 0.0
                    for tap in range(size):
                        mean += column_taps[0, tap] * ring[moment, tap, x]
                    means[moment, x] = mean
            for index in range(len(sums) if row >= size - 1 else 0):
                row_sum = 0.0
                for x in range(count):
                    value = compute_local_ssim(
                        means[0, x],
                        means[1, x],
                        means[2, x],
                        means[3, x],
                        variance_correction,
                        shifts[index, 0, x],
                        shifts[index, 1, x],
                    )
                    if weights is not None:
                        value *= weights[row - size + 1, np.uint64(left + x)]
                    row_sum += value
                sums[index] += row_sum


def compute_ssim(
    prediction: IntensityArray,
    target: IntensityArray,
    mask: Mask | None = None,
    variant: str = "gaussian",
) -> float:
    """Return the mean SSIM of two H x W x 3 images with values from 0 to 255.

    Without `mask`, the mean is over whole windows. With it, both images are zeroed outside the
    mask and mirrored at their edges, and the mean is over the windows centred inside the mask.
    """
    return compute_shifted_ssims(prediction, target, np.zeros((1, 2, 3)), mask, variant)[0]


def compute_shifted_ssims(
    prediction: IntensityArray,
    target: IntensityArray,
    shifts: Doubles,
    mask: Mask | None,
    variant: str,
) -> list[float]:
    """Return one SSIM for each of the N x 2 x 3 `shifts`, added to the two images' channels."""
    window = SSIM_WINDOWS[variant]
    margin = len(window.taps) - 1
    if mask is None:
        weights = None
        window_count = (target.shape[0] - margin) * (target.shape[1] - margin)
    else:
        weights = np.repeat(mask, 3, axis=1).view(np.uint8)
        window_count = int(np.count_nonzero(mask))
        borders = (margin // 2, margin // 2, margin // 2, margin // 2)
        prediction, target = (
            cv2.copyMakeBorder(zero_outside_mask(image, mask), *borders, cv2.BORDER_REFLECT)
            for image in (prediction, target)
        )
    ring = allocate_aligned((4, margin + 1, _BLOCK_WIDTH), np.float64)
    ring.fill(0)
    sums = np.zeros(len(shifts))
    _sum_local_ssim(
        flatten_rows(prediction),
        flatten_rows(target),
        weights,
        window.taps,
        window.variance_correction,
        np.tile(np.array([[1, 1], [1, -1]]) @ shifts, _BLOCK_WIDTH // 3),
        sums,
        tuple(allocate_aligned((4, 4, _BLOCK_WIDTH + 32), np.float64)),
        ring,
    )
    return [float(total) / (3 * window_count) for total in sums]
